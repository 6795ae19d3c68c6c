// The geometry that convolutions and pools share. Tensors are NHWC.
#pragma once

#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {

// The taps of one window that fall inside the input.
struct Span {
  int32_t first, count;
  int32_t start;  // The first one's position in the input.
};

struct Axis {
  int32_t input, output, kernel, stride, dilation;
  int32_t pad;  // Negative if the first window starts inside the input.

  int32_t extent() const { return (kernel - 1) * dilation + 1; }

  [[gnu::always_inline]] Span span(int32_t position) const {
    Span span{0, kernel, position * stride - pad};
    for (; span.start < 0 && span.count; span.start += dilation) ++span.first, --span.count;
    while (span.count && span.start + (span.count - 1) * dilation >= input) --span.count;
    return span;
  }
};

struct Window {
  int32_t batches;
  Axis y, x;
  int32_t channels;

  // Whether it describes these tensors, and positions in it fit an int32.
  bool fits(const Tensor& input, const Tensor& output, uint32_t output_channels) const;
  uint32_t patch_size() const { return product(y.kernel, x.kernel, channels); }
  int32_t image_size() const { return y.input * x.input * channels; }
};

// Copies the elements of `count` neighbouring windows to `patches`, with each byte of the padding set to `padding`.
// There may be several only if none reaches past the left or right edge.
void gather_patches(const Window& window, const Span& rows, const Span& columns, int32_t count, const uint8_t* image,
                    int32_t element_size, uint8_t padding, uint8_t* patches);

}  // namespace arm_aot::cortex_m
