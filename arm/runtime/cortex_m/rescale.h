// TOSA's RESCALE in 64 bits, for what requantize.h leaves out: int16, int48, double rounding and any shift.
#pragma once

#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {

// Goes with a tensor of int32 pairs, multiplier and shift: one for each channel, one for all, or none, which
// stores sums as they are.
struct Rescale {
  int32_t output_zero_point, min, max, double_round;

  static bool fits(const Tensor& scales, uint32_t channels) {
    return scales.count == 0 || scales.is(Type::kInt32, 2) || scales.is(Type::kInt32, product(2, channels));
  }
  // Writes `count` sums, of the channels from `channel` on, to the output from `index` on.
  void store(const int64_t* sums, uint32_t count, const Tensor& scales, uint32_t channel, const Tensor& output,
             uint32_t index) const;

  // The same for all the channels of one pixel, with `sum(channel)` for each.
  template <typename Sum>
  [[gnu::always_inline]] void store_pixel(uint32_t channels, const Tensor& scales, const Tensor& output, uint32_t index,
                                          Sum sum) const {
    constexpr uint32_t kBatch = 16;
    int64_t sums[kBatch];
    for (uint32_t first = 0; first < channels; first += kBatch) {
      const uint32_t count = cortex_m::min(kBatch, channels - first);
      uint32_t i = 0;
      do sums[i] = sum(first + i);
      while (++i != count);
      store(sums, count, scales, first, output, index + first);
    }
  }
};

}  // namespace arm_aot::cortex_m
