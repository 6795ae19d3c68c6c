// Goes through several arrays at once, each with steps of its own: broadcasting, views and reductions are all this.
#pragma once

#include "arm/runtime/call.h"

namespace arm_aot::aten {

// In elements. The arithmetic wraps, so a step may be negative.
struct Cursor {
  Array array;
  uint32_t offset, steps[kMaxAxes];

  void reset(const Array& to);  // To its own row-major order.
  uint32_t at(uint32_t column) const { return offset + column * steps[0]; }
};

struct Rows {
  uint32_t rank, shape[kMaxAxes], cursor_count = 0;
  Cursor cursors[4];

  explicit Rows(const Array& like);  // For its shape.
  Cursor& add(const Array& array);
  Cursor& broadcast(const Array& array);
  bool is_sound() const;  // Whether each cursor stays inside its array.

  // After `start`, axis 0 is the row: as long as all cursors allow. `next` moves them to the following one.
  void start();
  bool next();
  uint32_t length() const { return shape[0]; }

 private:
  uint32_t position_[kMaxAxes];
};

// From the second cursor to the first.
Status copy(const Call& call, Rows& rows);

// An elementwise function of up to three operands. Without `reals` it works in integers, and the reverse.
using Reals = void(float* out, const float* a, const float* b, const float* c, uint32_t count);
using Integers = int64_t(int64_t a, int64_t b, int64_t c);

// To the first cursor from the others, in floats if any of those is one. If the first stands still along a row, the
// second must be its equal, and the third is folded into it.
Status apply(const Call& call, Rows& rows, Reals* reals, Integers* integers);

}  // namespace arm_aot::aten
