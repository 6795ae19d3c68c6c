// RESIZE, and after a bilinear one its RESCALE.
#include "arm/runtime/cortex_m/bytes.h"
#include "arm/runtime/cortex_m/rescale.h"

namespace arm_aot::cortex_m {
namespace {

struct Neighbours {
  uint32_t low, high;
  int32_t weight;  // Of `high`, out of the numerator.
};

struct Scale {
  int32_t input, output, numerator, denominator, offset;

  bool is_sound() const {
    return product(numerator, 1) <= 2048 && product(output, denominator) < kTooMany && offset >= -numerator &&
           offset < 16 * numerator;
  }

  Neighbours at(int32_t position) const {
    const uint32_t shifted = position * denominator + offset + numerator;  // So that division rounds down.
    const int32_t next = shifted / numerator;
    return {uint32_t(clamp<int32_t>(next - 1, 0, input - 1)), uint32_t(min(next, input - 1)),
            int32_t(shifted % numerator)};
  }

  uint32_t nearest(const Neighbours& pair) const { return 2 * pair.weight >= numerator ? pair.high : pair.low; }
};

// Inputs: the activations and the scales.
struct Resize {
  uint32_t batches;
  Scale y, x;
  uint32_t channels, bilinear;
  Rescale rescale;
};

bool check(const Layer& layer) {
  const auto& [batches, y, x, channels, bilinear, rescale] = layer.as<Resize>();
  const Tensor& input = layer.inputs[0];
  return input.count == product(batches, y.input, x.input, channels) &&
         layer.output.count == product(batches, y.output, x.output, channels) && y.is_sound() && x.is_sound() &&
         (bilinear ? input.type <= Type::kInt16 : input.type == layer.output.type) &&
         Rescale::fits(layer.inputs[1], channels);
}

Status run(const Layer& layer) {
  const auto& [batches, y, x, channels, bilinear, rescale] = layer.as<Resize>();
  const Tensor& input = layer.inputs[0];
  const uint32_t size = input.element_size();
  for (uint32_t batch = 0, to = 0; batch < batches; ++batch) {
    for (int32_t i = 0; i < y.output; ++i) {
      const Neighbours rows = y.at(i);
      for (int32_t j = 0; j < x.output; ++j, to += channels) {
        const Neighbours columns = x.at(j);
        const auto pixel = [&, &y = y, &x = x, &channels = channels](uint32_t row, uint32_t column) {
          return ((batch * y.input + row) * x.input + column) * channels;
        };
        if (!bilinear) {
          const uint32_t from = pixel(y.nearest(rows), x.nearest(columns));
          copy_rows(layer.output.data + to * size, input.data + from * size, channels * size);
          continue;
        }
        const uint32_t top = pixel(rows.low, columns.low), bottom = pixel(rows.high, columns.low);
        const uint32_t right = (columns.high - columns.low) * channels;
        const int32_t left_weight = x.numerator - columns.weight;
        const int32_t top_weight = y.numerator - rows.weight;
        rescale.store_pixel(channels, layer.inputs[1], layer.output, to, [&](uint32_t c) {
          const auto blend = [&](uint32_t left) -> int64_t {
            return int32_t(input.get(left + c)) * left_weight + int32_t(input.get(left + right + c)) * columns.weight;
          };
          return blend(top) * top_weight + blend(bottom) * rows.weight;
        });
      }
    }
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(resize, Resize, check, run);

}  // namespace arm_aot::cortex_m
