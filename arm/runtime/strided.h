// Copies between tensors that differ in dim order or in type.
#pragma once

#include "arm/runtime/program.h"

namespace arm_aot {

// Visits the elements of `source` in the order in which `destination`, of the same shape, stores them.
class Walk {
 public:
  Walk(const Tensor& source, const Tensor& destination);
  const uint8_t* next();

 private:
  struct Axis {
    uint32_t extent, stride, left;
  } axes_[kMaxRank];  // The innermost first.
  const uint8_t* data_;
  uint32_t rank_, offset_ = 0;
};

bool same_shape(const Tensor& left, const Tensor& right);
bool can_convert(uint32_t from_dtype, uint32_t to_dtype);
void convert(const Tensor& from, const Tensor& to);  // Needs the two above to hold.

int64_t read_integer(const void* from, uint32_t dtype);
void write_integer(void* to, uint32_t dtype, int64_t value);  // Wraps, as a cast does.

}  // namespace arm_aot
