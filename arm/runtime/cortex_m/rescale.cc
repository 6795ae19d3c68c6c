#include "arm/runtime/cortex_m/rescale.h"

namespace arm_aot::cortex_m {

int64_t Rescale::apply(int64_t value, const Tensor& scales, uint32_t channel) const {
  if (!scales.count) return value;
  const int32_t* scale = scales.as<int32_t>() + (scales.count > 2 ? 2 * channel : 0);
  value = uint64_t(value) - input_zero_point;
  uint64_t scaled = uint64_t(value) * uint32_t(scale[0]);
  if (double_round && scale[1] > 31) scaled += value < 0 ? -(1 << 30) : 1 << 30;
  const int64_t doubled = int64_t(scaled) >> ((scale[1] - 1u) & 63);
  return clamp<int64_t>((doubled >> 1) + (doubled & 1) + output_zero_point, min, max);
}

namespace {

// Inputs: the activations and the scales.
struct Parameters {
  Rescale rescale;
  uint32_t channels;
};

bool check(const Layer& layer) {
  const uint32_t channels = layer.as<Parameters>().channels;
  return channels && layer.inputs[0].count == layer.output.count && Rescale::fits(layer.inputs[1], channels);
}

Status run(const Layer& layer) {
  const auto& [rescale, channels] = layer.as<Parameters>();
  for (uint32_t i = 0, channel = 0; i < layer.output.count; ++i) {
    layer.output.set(i, rescale.apply(layer.inputs[0].get(i), layer.inputs[1], channel));
    if (++channel == channels) channel = 0;
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(rescale, Parameters, check, run);

}  // namespace arm_aot::cortex_m
