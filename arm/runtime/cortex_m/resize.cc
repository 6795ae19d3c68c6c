// RESIZE, and after a bilinear one its RESCALE.
#include "arm/runtime/cortex_m/bytes.h"
#include "arm/runtime/cortex_m/requantize.h"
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
  int32_t multiplier, left, right;  // Unless the multiplier is 0, the same from int8 to int8 as in requantize.h.
};

bool check(const Layer& layer) {
  const auto& p = layer.as<Resize>();
  const Tensor& input = layer.inputs[0];
  return input.count == product(p.batches, p.y.input, p.x.input, p.channels) && input.is_narrow() &&
         layer.output.count == product(p.batches, p.y.output, p.x.output, p.channels) && p.y.is_sound() &&
         p.x.is_sound() && ((p.bilinear && !p.multiplier) || input.type == layer.output.type) &&
         Rescale::fits(layer.inputs[1], p.channels) &&
         p.rescale.output_zero_point == int8_t(p.rescale.output_zero_point);
}

template <typename T>
void blend(const Layer& layer, const T* top, const T* bottom, const Neighbours& rows, const Neighbours& columns,
           uint32_t to) {
  const auto& p = layer.as<Resize>();
  const uint32_t next = (columns.high - columns.low) * p.channels;
  const int32_t above = p.y.numerator - rows.weight, before = p.x.numerator - columns.weight;
  const int32_t a = above * before, b = above * columns.weight, c = rows.weight * before,
                d = rows.weight * columns.weight;
  if (sizeof(T) == 1 && p.multiplier) {
    const OutputRange range{p.rescale.output_zero_point, p.rescale.min, p.rescale.max};
    const int32_t multiplier = p.multiplier, left = p.left, right = p.right;
    int8_t *output = layer.output.as<int8_t>() + to, *const end = output + p.channels;
    do {
      *output =
          requantize(a * top[0] + b * top[next] + c * bottom[0] + d * bottom[next], multiplier, left, right, range);
    } while (++top, ++bottom, ++output != end);
    return;
  }
  p.rescale.store_pixel(p.channels, layer.inputs[1], layer.output, to, [=](uint32_t i) {
    return int64_t(a) * top[i] + int64_t(b) * top[i + next] + int64_t(c) * bottom[i] + int64_t(d) * bottom[i + next];
  });
}

template <typename T>
void run_on(const Layer& layer) {
  const auto& p = layer.as<Resize>();
  for (uint32_t batch = 0, to = 0; batch < p.batches; ++batch) {
    const auto pixel = [&](uint32_t row, uint32_t column) {
      return layer.inputs[0].as<T>() + ((batch * p.y.input + row) * p.x.input + column) * p.channels;
    };
    for (int32_t i = 0; i < p.y.output; ++i) {
      const Neighbours rows = p.y.at(i);
      for (int32_t j = 0; j < p.x.output; ++j, to += p.channels) {
        const Neighbours columns = p.x.at(j);
        if (p.bilinear) {
          blend(layer, pixel(rows.low, columns.low), pixel(rows.high, columns.low), rows, columns, to);
        } else {
          copy_rows(layer.output.as<T>() + to, pixel(p.y.nearest(rows), p.x.nearest(columns)), p.channels * sizeof(T));
        }
      }
    }
  }
}

Status run(const Layer& layer) {
  layer.inputs[0].type == Type::kInt8 ? run_on<int8_t>(layer) : run_on<int16_t>(layer);
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(resize, Resize, check, run);

}  // namespace arm_aot::cortex_m
