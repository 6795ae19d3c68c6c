// Reads an untrusted FlatBuffer in place. The library's verifier alone is larger than this whole runtime.
#pragma once

#include "arm/runtime/kernel.h"

namespace arm_aot {

// Tables and vectors are positions in the buffer, and 0 is an absent one. Every read is checked. The first failure
// sticks in `status` and reads as 0, so a caller may go on and look at `status` before it trusts what it has read.
class FlatBuffer {
 public:
  FlatBuffer(const uint8_t* data, uint32_t size) : data_(data), size_(size) {}

  Status status = ARM_AOT_OK;
  bool require(bool condition, Status otherwise);  // Whether all is still well.
  bool require(bool condition);                    // Or else CORRUPT. A default argument takes flash at each call.

  const uint8_t* span(uint32_t at, uint32_t size, uint32_t alignment = 1);  // Null if it fails.
  uint32_t word(uint32_t at);
  uint32_t root() { return word(0); }
  bool has_identifier(const char (&identifier)[5]) const;

  uint32_t field(uint32_t table, uint32_t index);  // Where its value is.
  uint32_t byte_field(uint32_t table, uint32_t index);
  uint32_t word_field(uint32_t table, uint32_t index);
  uint32_t size_at(uint32_t at);                   // A 64-bit size or offset, which must be under 2 GiB.
  uint32_t child(uint32_t table, uint32_t index);  // A table, vector or string.

  uint32_t length(uint32_t vector);
  uint32_t element(uint32_t vector, uint32_t index, uint32_t element_size);  // Where it is.
  uint32_t word_in(uint32_t vector, uint32_t index);
  uint32_t table_in(uint32_t vector, uint32_t index);
  Buffer bytes(uint32_t vector, uint32_t alignment = 1);
  const char* text(uint32_t string);  // "" if it is absent or fails.

  // The same, for the vector that is a table's field. One call takes less flash than two.
  uint32_t length(uint32_t table, uint32_t field);
  uint32_t table_in(uint32_t table, uint32_t field, uint32_t index);

 private:
  const uint8_t* data_;
  uint32_t size_;
};

// Reads a T from aligned memory that may have been written as another type.
template <typename T>
inline T load(const void* from) {
  using Aliasing [[gnu::may_alias]] = T;
  return *static_cast<const Aliasing*>(from);
}

template <typename T>
inline void store(void* to, T value) {
  using Aliasing [[gnu::may_alias]] = T;
  *static_cast<Aliasing*>(to) = value;
}

constexpr uint32_t kLargestSize = 0x7FFFFFFF;  // So that the sum of two sizes never wraps.

constexpr uint32_t align_up(uint32_t size, uint32_t alignment) { return (size + alignment - 1) & -alignment; }

}  // namespace arm_aot
