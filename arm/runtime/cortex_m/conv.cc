// CONV2D with its RESCALE and CLAMP. A fully connected layer is one with a 1x1 kernel.
#include "arm/runtime/cortex_m/gemm.h"
#include "arm/runtime/cortex_m/window.h"

namespace arm_aot::cortex_m {
namespace {

// Inputs: the activations, and the weights and constants that gemm.h describes.
struct Conv {
  Window window;
  uint32_t channels;
  int32_t input_zero_point;  // For the padding only: the bias accounts for the rest.
  OutputRange range;
  uint32_t batch;   // How many pixels go to one `gemm`.
  uint32_t direct;  // The input's pixels are the rows, so no patches are gathered.
};

bool check(const Layer& layer) {
  const auto& conv = layer.as<Conv>();
  const Tensor& input = layer.inputs[0];
  if (!input.is_narrow() || !layer.output.is_narrow() || !conv.range.is_sound() ||
      !conv.window.fits(input, layer.output, conv.channels)) {
    return false;
  }
  const Isa isa = layer.isa();
  const uint32_t depth = conv.window.patch_size(), size = input.element_size();
  const uint32_t padded = round_up(depth, depth_step(isa, size));
  const uint32_t slack = isa == Isa::kHelium ? 0 : padded - depth, batch_size = product(conv.batch, depth, size);
  const uint32_t channels = round_up(conv.channels, group_channels(isa));
  if (!layer.inputs[1].is(Type::kInt32, product(channels, padded / 4)) ||
      !layer.inputs[2].is(Type::kInt32, product(channels / 2, 5)) || batch_size == kTooMany) {
    return false;
  }
  if (conv.direct && (slack || input.count != product(layer.output.count / conv.channels, depth))) return false;
  const uint32_t patch_words = conv.direct ? 0 : (batch_size + slack * size + 3) / 4;
  return layer.work.count >= gemm_work_words(isa, depth, conv.batch) + patch_words;
}

bool check_int8(const Layer& layer) {
  return layer.inputs[0].type == Type::kInt8 && layer.output.type == Type::kInt8 && check(layer);
}

template <bool kTwice>
Status run(const Layer& layer) {
  const auto& conv = layer.as<Conv>();
  const Window& window = conv.window;
  const uint32_t depth = window.patch_size(), size = layer.inputs[0].element_size(), row_size = depth * size;
  const int32_t *weights = layer.inputs[1].as<int32_t>(), *constants = layer.inputs[2].as<int32_t>();
  const uint32_t output_size = layer.output.element_size();
  const Gemm plan{weights, depth, conv.channels, conv.range, layer.work.as<int32_t>(), constants, size, output_size};
  auto* const patches = reinterpret_cast<uint8_t*>(plan.work + gemm_work_words(layer.isa(), depth, conv.batch));
  const uint8_t* input = layer.inputs[0].data;
  uint8_t* output = layer.output.data;
  // From here on, a row's windows reach past its right edge.
  const int32_t inner_end =
      min(window.x.output, (window.x.input + window.x.pad - window.x.extent()) / window.x.stride + 1);
  int32_t y = 0, x = 0;
  Span rows = window.y.span(0);
  for (uint32_t left = window.batches * window.y.output * window.x.output, count; left; left -= count) {
    count = min(left, conv.batch);
    const uint8_t* source = conv.direct ? input : patches;
    if (conv.direct) {
      input += count * row_size;
    } else {
      for (int32_t done = 0, run; done < int32_t(count); done += run) {
        const Span columns = window.x.span(x);
        run = columns.count == window.x.kernel ? min<int32_t>(count - done, inner_end - x) : 1;
        gather_patches(window, rows, columns, run, input, size, conv.input_zero_point, patches + done * row_size);
        if ((x += run) < window.x.output) continue;
        if (x = 0; ++y == window.y.output) y = 0, input += window.image_size() * size;
        rows = window.y.span(y);
      }
    }
    gemm<kTwice>(layer.isa(), plan, source, count, output);
    output += count * conv.channels * output_size;
  }
  conv.range.finish(layer.output);
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(conv, Conv, check, run<false>);
ARM_AOT_LAYER(conv_twice, Conv, check_int8, run<true>);

}  // namespace arm_aot::cortex_m
