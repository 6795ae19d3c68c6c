// TOSA's RESCALE in 64 bits, for what requantize.h leaves out: int16, int48, double rounding and any shift.
#pragma once

#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {

// Goes with a tensor of int32 pairs, multiplier and shift: one for each channel, one for all, or none, which
// stores sums as they are.
struct Rescale {
  int32_t input_zero_point, output_zero_point, min, max, double_round;

  static bool fits(const Tensor& scales, uint32_t channels) {
    return scales.count == 0 || scales.is(Type::kInt32, 2) || scales.is(Type::kInt32, product(2, channels));
  }
  int64_t apply(int64_t value, const Tensor& scales, uint32_t channel) const;
};

}  // namespace arm_aot::cortex_m
