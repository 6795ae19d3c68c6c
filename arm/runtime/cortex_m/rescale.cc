#include "arm/runtime/cortex_m/rescale.h"

namespace arm_aot::cortex_m {

void Rescale::store(const int64_t* sums, uint32_t count, const Tensor& scales, uint32_t channel, const Tensor& output,
                    uint32_t index) const {
  if (!scales.count) {
    for (uint32_t i = 0; i < count; ++i) output.set(index + i, sums[i]);
    return;
  }
  const uint32_t step = scales.count > 2 ? 2 : 0, size = output.element_size();
  const int32_t* scale = scales.as<int32_t>() + step * channel;
  uint8_t* to = output.data + index * size;
  const int64_t* const end = sums + count;
  do {
    const uint32_t shift = scale[1];
    uint64_t scaled = uint64_t(*sums) * uint32_t(scale[0]);
    if (double_round && shift > 31) scaled += *sums < 0 ? -(1 << 30) : 1 << 30;
    const int64_t rounded = int64_t(uint64_t(int64_t(scaled) >> ((shift - 1) & 63)) + 1) >> 1;
    const int32_t result = clamp<int64_t>(rounded + output_zero_point, min, max);
    if (size == 1) {
      *to = result;
    } else if (size == 2) {
      *reinterpret_cast<int16_t*>(to) = result;
    } else {
      *reinterpret_cast<int32_t*>(to) = result;
    }
    to += size, scale += step;
  } while (++sums != end);
}

namespace {

// Inputs: the activations and the scales.
struct Parameters {
  int32_t input_zero_point;
  Rescale rescale;
  uint32_t channels;
};

bool check(const Layer& layer) {
  const uint32_t channels = layer.as<Parameters>().channels, count = layer.output.count;
  return channels && count % channels == 0 && layer.inputs[0].count == count &&
         Rescale::fits(layer.inputs[1], channels);
}

Status run(const Layer& layer) {
  const auto& p = layer.as<Parameters>();
  for (uint32_t i = 0; i < layer.output.count; i += p.channels) {
    p.rescale.store_pixel(p.channels, layer.inputs[1], layer.output, i,
                          [&](uint32_t c) { return uint64_t(layer.inputs[0].get(i + c)) - p.input_zero_point; });
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(rescale, Parameters, check, run);

}  // namespace arm_aot::cortex_m
