// The convolutions and MATMUL that the packed kernels leave out, with 64-bit sums and weights in TOSA's own order.
#include "arm/runtime/cortex_m/bytes.h"
#include "arm/runtime/cortex_m/rescale.h"
#include "arm/runtime/cortex_m/window.h"

namespace arm_aot::cortex_m {
namespace {

// Inputs: int8 or int16 activations and weights, the bias, and the scales.
struct Wide {
  Window window;
  uint32_t channels;
  int32_t input_zero_point, weight_zero_point;
  uint32_t weight_batches;  // 1, or for a MATMUL as many as the input has.
  Rescale rescale;
};

bool check_common(const Layer& layer, uint32_t weight_count) {
  const auto& wide = layer.as<Wide>();
  const Tensor &input = layer.inputs[0], &weights = layer.inputs[1], &bias = layer.inputs[2];
  return input.is_narrow() && weights.is_narrow() && wide.window.fits(input, layer.output, wide.channels) &&
         weights.count == weight_count && bias.type >= Type::kInt32 &&
         (bias.count == 1 || bias.count == wide.channels) && Rescale::fits(layer.inputs[3], wide.channels);
}

[[gnu::always_inline]] inline uint64_t bias_of(const Tensor& bias, uint32_t channel) {
  if (bias.count == 1) channel = 0;
  return bias.type == Type::kInt32 ? bias.as<int32_t>()[channel] : bias.as<int64_t>()[channel];
}

// Calls `pixel(batch, rows, columns)` in the output's order.
template <typename Pixel>
void for_each_window(const Window& window, Pixel pixel) {
  for (int32_t batch = 0; batch < window.batches; ++batch) {
    for (int32_t y = 0; y < window.y.output; ++y) {
      const Span rows = window.y.span(y);
      for (int32_t x = 0; x < window.x.output; ++x) pixel(batch, rows, window.x.span(x));
    }
  }
}

template <typename Weight>
[[gnu::always_inline]] inline int64_t dot(const int16_t* x, const Weight* weights, uint32_t count) {
  int64_t sum = 0;
#if ARM_AOT_HELIUM
  register uint32_t low asm("r4") = 0, high asm("r5") = 0;
  asm(R"(
    dlstp.16 lr, %[count]
1:  vldrh.16 q0, [%[x]], #16
    .if %c[size] == 1
    vldrb.s16 q1, [%[weights]], #8
    .else
    vldrh.16 q1, [%[weights]], #16
    .endif
    vmlaldava.s16 %[low], %[high], q0, q1
    letp lr, 1b
  )"
      : [x] "+&r"(x), [weights] "+&l"(weights), [low] "+&r"(low), [high] "+&r"(high)
      : [count] "r"(count), [size] "n"(sizeof(Weight))
      : "lr", "q0", "q1", "memory");
  sum = uint64_t(high) << 32 | low;
#else
  const int16_t* const end = x + count;
#if ARM_AOT_DSP
  if (const int16_t* const quads_end = end - count % 4; x != quads_end) {
    do {
      uint32_t first = load_word(weights), second;
      if constexpr (sizeof(Weight) == 1) {
        uint32_t even;
        asm("sxtb16 %2, %0\n sxtb16 %1, %0, ror #8\n pkhbt %0, %2, %1, lsl #16\n pkhtb %1, %1, %2, asr #16"
            : "+r"(first), "=r"(second), "=&r"(even));
      } else {
        second = load_word(weights + 2);
      }
      asm("smlald %Q0, %R0, %1, %2\n smlald %Q0, %R0, %3, %4"
          : "+&r"(sum)
          : "r"(load_word(x)), "r"(first), "r"(load_word(x + 2)), "r"(second));
      weights += 4;
    } while ((x += 4) != quads_end);
  }
#endif
  while (x != end) sum += *x++ * *weights++;
#endif
  return sum;
}

// In place, less the zero point, which only int8 has. Returns the sum.
uint32_t widen(int16_t* patch, uint32_t count, int8_t zero_point) {
  uint32_t sum = 0;
  do sum += patch[count - 1] = reinterpret_cast<const int8_t*>(patch)[count - 1] - zero_point;
  while (--count);
  return sum;
}

bool check_conv(const Layer& layer) {
  const auto& wide = layer.as<Wide>();
  const uint32_t depth = wide.window.patch_size();
  return check_common(layer, product(wide.weight_batches, wide.channels, depth)) && layer.work.size() >= 2 * depth &&
         (wide.weight_batches == 1 || wide.weight_batches == uint32_t(wide.window.batches));
}

Status run_conv(const Layer& layer) {
  const auto& wide = layer.as<Wide>();
  const Tensor &input = layer.inputs[0], &weights = layer.inputs[1];
  const Tensor bias = layer.inputs[2];
  const uint32_t depth = wide.window.patch_size(), size = input.element_size();
  int16_t* const patch = layer.work.as<int16_t>();
  uint32_t index = 0;
  for_each_window(wide.window, [&](int32_t batch, const Span& rows, const Span& columns) {
    gather_patches(wide.window, rows, columns, 1, input.data + batch * wide.window.image_size() * size, size,
                   wide.input_zero_point, layer.work.data);
    const int32_t correction = size == 1 ? widen(patch, depth, wide.input_zero_point) * wide.weight_zero_point : 0;
    const uint32_t first = wide.weight_batches > 1 ? batch * wide.channels * depth : 0;
    const auto multiply = [&](const auto* rows) {
      wide.rescale.store_pixel(wide.channels, layer.inputs[3], layer.output, index, [=](uint32_t c) {
        return dot(patch, rows + c * depth, depth) - correction + bias_of(bias, c);
      });
    };
    weights.type == Type::kInt8 ? multiply(weights.as<int8_t>() + first) : multiply(weights.as<int16_t>() + first);
    index += wide.channels;
  });
  return ARM_AOT_OK;
}

bool check_depthwise(const Layer& layer) {
  const auto& wide = layer.as<Wide>();
  return check_common(layer, wide.window.patch_size()) && wide.channels == uint32_t(wide.window.channels) &&
         layer.inputs[1].type == Type::kInt8;
}

template <typename T>
void run_depthwise_on(const Layer& layer) {
  const Window& window = layer.as<Wide>().window;
  const int32_t channels = window.channels, zero_point = int8_t(layer.as<Wide>().input_zero_point);
  const int32_t row_size = window.x.input * channels, step = window.x.dilation * channels;
  uint32_t index = 0;
  for_each_window(window, [&](int32_t batch, const Span& rows, const Span& columns) {
    const T* const image = layer.inputs[0].as<T>() + batch * window.image_size();
    layer.as<Wide>().rescale.store_pixel(channels, layer.inputs[3], layer.output, index, [&](int32_t c) {
      int64_t sum = 0;
      for (int32_t y = 0; y < rows.count && columns.count; ++y) {
        const T* x = image + (rows.start + y * window.y.dilation) * row_size + columns.start * channels + c;
        const int8_t* weights =
            layer.inputs[1].as<int8_t>() + ((rows.first + y) * window.x.kernel + columns.first) * channels + c;
        for (int32_t i = 0; i < columns.count; ++i) sum += (x[i * step] - zero_point) * weights[i * channels];
      }
      return sum + bias_of(layer.inputs[2], c);
    });
    index += channels;
  });
}

Status run_depthwise(const Layer& layer) {
  layer.inputs[0].type == Type::kInt8 ? run_depthwise_on<int8_t>(layer) : run_depthwise_on<int16_t>(layer);
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(wide_conv, Wide, check_conv, run_conv);
ARM_AOT_LAYER(wide_depthwise, Wide, check_depthwise, run_depthwise);

}  // namespace arm_aot::cortex_m
