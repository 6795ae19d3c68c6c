// TOSA's RESCALE to int8 with single rounding, in 32-bit steps.
//
// With left = max(33 - shift, 0) and right = shift + left - 33, the rounding constant lies in the product's high
// word, so the low word cannot change the result. The compiler proves that `sum << left` fits.
#pragma once

#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {

struct OutputRange {
  int32_t zero_point, min, max;  // The DSP kernels saturate to int8 only, so the compiler gives them no other range.

  bool is_sound() const { return zero_point == int8_t(zero_point); }
};

// Follows the weights of `kChannels` output channels. For Helium, which shifts right by negative counts and rounds
// as it does so, `right` is stored as ~right.
template <int kChannels>
struct Scales {
  int32_t multiplier[kChannels];
  uint8_t left[kChannels], right[kChannels];
};

[[gnu::always_inline]] inline int32_t multiply_high(int32_t a, int32_t b) { return int64_t(a) * b >> 32; }

[[gnu::always_inline]] inline int8_t requantize(uint32_t sum, int32_t multiplier, uint32_t left, uint32_t right,
                                                const OutputRange& range) {
  const int32_t doubled = multiply_high(sum << (left & 31), multiplier) >> (right & 31);
#if ARM_AOT_DSP
  int32_t result;
  asm("ssat %0, #8, %1, asr #1" : "=r"(result) : "r"(doubled + (2 * range.zero_point + 1)));
  return result;
#else
  return clamp<int32_t>((doubled + (2 * range.zero_point + 1)) >> 1, range.min, range.max);
#endif
}

}  // namespace arm_aot::cortex_m
