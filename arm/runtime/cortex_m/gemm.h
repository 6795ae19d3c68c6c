// The inner loops of int8 convolution: rows of activations times packed weights, requantized.
//
// Weights come in groups of output channels: an int32 bias for each, their weights, and their Scales. A group's
// weights are padded with zeros to a multiple of `depth_step`, and lie in this order:
//   Helium    16 of channel 0, 16 of channel 1, ... of channel 3, and again
//   DSP       channels 0 and 1 side by side, at depths 0, 2, 1, 3, 4, 6, 5, 7, ...
//   portable  channels 0 and 1 side by side, at depths 0, 1, 2, ...
#pragma once

#include "arm/runtime/cortex_m/requantize.h"

namespace arm_aot::cortex_m {

struct Gemm {  // The assembly knows this order.
  const int32_t* weights;
  uint32_t depth, channels;
  OutputRange range;
  int32_t* work;
};

constexpr uint32_t group_channels(Isa isa) { return isa == Isa::kHelium ? 4 : 2; }

constexpr uint32_t padded_depth(Isa isa, uint32_t depth) {
  return round_up(depth, isa == Isa::kHelium ? 16 : isa == Isa::kDsp ? 8 : 4);
}

// The DSP kernel widens up to three rows at a time to int16.
constexpr uint32_t gemm_work_words(Isa isa, uint32_t depth, uint32_t rows) {
  return isa == Isa::kDsp ? padded_depth(isa, depth) / 2 * (rows < 3 ? 1 : 3) : 0;
}

// Rows are `depth` bytes apart. Only Helium stops reading the last one there; the others read its padded depth.
void gemm(Isa isa, const Gemm& plan, const int8_t* rows, uint32_t row_count, int8_t* output);

}  // namespace arm_aot::cortex_m
