#include "arm/runtime/rows.h"

namespace arm_aot::aten {

void Cursor::reset(const Array& to) {
  array = to;
  offset = 0;
  for (uint32_t axis = kMaxAxes, step = 1; axis--; step *= to[axis]) steps[axis] = step;
}

Rows::Rows(const Array& like) : rank(like.rank) {
  for (uint32_t axis = 0; axis < kMaxAxes; ++axis) shape[axis] = like[axis], position_[axis] = 0;
}

Cursor& Rows::add(const Array& array) {
  cursors[cursor_count].reset(array);
  return cursors[cursor_count++];
}

Cursor& Rows::broadcast(const Array& array) {
  Cursor& cursor = cursors[cursor_count++];
  cursor.array = array;
  cursor.offset = 0;
  for (uint32_t axis = rank, step = 1; axis--;) {
    const uint32_t extent = array[axis + array.rank - rank];
    cursor.steps[axis] = extent == 1 ? 0 : step;
    step *= extent;
  }
  return cursor;
}

bool Rows::is_sound() const {
  for (const Cursor* cursor = cursors; cursor != cursors + cursor_count; ++cursor) {
    int64_t low = cursor->offset, high = low;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      const int32_t step = cursor->steps[axis];
      (step < 0 ? low : high) += int64_t(step) * (shape[axis] - 1);
    }
    if (low < 0 || high >= cursor->array.count()) return false;
  }
  return true;
}

void Rows::start() {
  Cursor* const end = cursors + cursor_count;
  const auto swap = [](uint32_t& a, uint32_t& b) {
    const uint32_t was = a;
    a = b, b = was;
  };
  for (uint32_t axis = 0; axis < rank / 2; ++axis) {
    swap(shape[axis], shape[rank - 1 - axis]);
    for (Cursor* cursor = cursors; cursor != end; ++cursor) swap(cursor->steps[axis], cursor->steps[rank - 1 - axis]);
  }
  uint32_t kept = 0;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    bool continues = kept;
    for (Cursor* cursor = cursors; cursor != end; ++cursor) {
      continues = continues && cursor->steps[axis] == cursor->steps[kept - 1] * shape[kept - 1];
      cursor->steps[kept] = cursor->steps[axis];
    }
    continues ? shape[kept - 1] *= shape[axis] : shape[kept++] = shape[axis];
  }
  rank = kept;
  for (Cursor* cursor = cursors; cursor != end && !kept; ++cursor) cursor->steps[0] = 1;
}

bool Rows::next() {
  for (uint32_t axis = 1; axis < rank; ++axis) {
    const bool wraps = ++position_[axis] == shape[axis];
    const uint32_t moves = wraps ? 1 - shape[axis] : 1;
    for (uint32_t i = 0; i < cursor_count; ++i) cursors[i].offset += moves * cursors[i].steps[axis];
    if (!wraps) return true;
    position_[axis] = 0;
  }
  return false;
}

Status copy(const Call& call, Rows& rows) {
  const Cursor &to = rows.cursors[0], &from = rows.cursors[1];
  if (call.is_trial) return verdict(rows.is_sound() && to.array.dtype == from.array.dtype);
  const uint32_t size = element_size(to.array.dtype);
  rows.start();
  const uint32_t to_step = to.steps[0] * size, from_step = from.steps[0] * size;
  uint8_t *const output = to.array.at(0), *const input = from.array.at(0);
  do {
    uint32_t left = rows.length(), written = to.offset * size, read = from.offset * size;
    if (size == 4) {
      do store(output + written, load<uint32_t>(input + read));
      while (written += to_step, read += from_step, --left);
    } else {
      do __builtin_memmove(output + written, input + read, size);
      while (written += to_step, read += from_step, --left);
    }
  } while (rows.next());
  return ARM_AOT_OK;
}

namespace {

constexpr uint32_t kBlock = 64;

bool is_direct(const Cursor& cursor) { return cursor.array.dtype == ARM_AOT_FLOAT32 && cursor.steps[0] == 1; }

// Some of a row as floats: in place if it can be, or else in `block`. One that stands still is put there only once.
const float* floats_of(const Cursor& cursor, uint32_t first, uint32_t count, float* block) {
  if (is_direct(cursor)) return cursor.array.floats() + cursor.at(first);
  if (cursor.steps[0]) {
    for (uint32_t i = 0; i < count; ++i) block[i] = cursor.array.real(cursor.at(first + i));
  } else if (!first) {
    const float value = cursor.array.real(cursor.offset);
    for (uint32_t i = 0; i < count; ++i) block[i] = value;
  }
  return block;
}

void apply_to_reals(const Rows& rows, Reals* function) {
  float blocks[4][kBlock], *const result = blocks[0];
  const Cursor& to = rows.cursors[0];
  bool needs_blocks = false;
  for (uint32_t i = 0; i < rows.cursor_count; ++i) needs_blocks |= !is_direct(rows.cursors[i]);
  for (uint32_t first = 0, count; first < rows.length(); first += count) {
    count = rows.length() - first;
    if (needs_blocks && count > kBlock) count = kBlock;
    const float* operands[4];
    for (uint32_t i = 1; i < 4; ++i) {
      operands[i] = i < rows.cursor_count ? floats_of(rows.cursors[i], first, count, blocks[i]) : operands[i - 1];
    }
    function(is_direct(to) ? to.array.floats() + to.at(first) : result, operands[1], operands[2], operands[3], count);
    for (uint32_t i = 0; i < count && !is_direct(to); ++i) to.array.set_real(to.at(first + i), result[i]);
  }
}

// Block by block and then by halves, which also keeps the error of a long sum small.
void fold_reals(const Rows& rows, Reals* function) {
  float block[kBlock], totals[kBlock];
  const Cursor &to = rows.cursors[0], &from = rows.cursors[2];
  uint32_t width = rows.length() < kBlock ? rows.length() : kBlock;
  const float* const head = floats_of(from, 0, width, block);
  for (uint32_t i = 0; i < width; ++i) totals[i] = head[i];
  for (uint32_t first = width, count; first < rows.length(); first += count) {
    count = rows.length() - first < kBlock ? rows.length() - first : kBlock;
    function(totals, totals, floats_of(from, first, count, block), totals, count);
  }
  for (; width > 1; width -= width / 2) function(totals, totals, totals + (width - width / 2), totals, width / 2);
  block[0] = to.array.real(to.offset);
  function(totals, totals, block, totals, 1);
  to.array.set_real(to.offset, totals[0]);
}

void apply_to_integers(const Rows& rows, Integers* function) {
  for (uint32_t column = 0; column < rows.length(); ++column) {
    int64_t operands[4] = {};
    for (uint32_t i = 1; i < rows.cursor_count; ++i) {
      operands[i] = rows.cursors[i].array.integer(rows.cursors[i].at(column));
    }
    rows.cursors[0].array.set_integer(rows.cursors[0].at(column), function(operands[1], operands[2], operands[3]));
  }
}

}  // namespace

Status apply(const Call& call, Rows& rows, Reals* reals, Integers* integers) {
  if (call.is_trial) return verdict(rows.is_sound());
  bool in_floats = !integers;
  for (uint32_t i = 1; i < rows.cursor_count; ++i) in_floats |= reals && rows.cursors[i].array.is_real();
  rows.start();
  do {
    if (!in_floats) {
      apply_to_integers(rows, integers);
    } else if (rows.cursors[0].steps[0]) {
      apply_to_reals(rows, reals);
    } else {
      fold_reals(rows, reals);
    }
  } while (rows.next());
  return ARM_AOT_OK;
}

}  // namespace arm_aot::aten
