#include "arm/runtime/cortex_m/window.h"

#include "arm/runtime/cortex_m/bytes.h"

namespace arm_aot::cortex_m {
namespace {

constexpr uint32_t kLevel = 8192;  // TOSA's limit on kernels, strides and padding.

bool is_sound(const Axis& axis, uint32_t bytes_per_position) {
  return product(axis.kernel, axis.dilation) <= kLevel && product(axis.stride, 1) <= kLevel &&
         axis.pad + kLevel <= 2 * kLevel && product(axis.output, axis.stride) <= axis.input + 3 * kLevel &&
         product(bytes_per_position, axis.dilation) < kTooMany;
}

}  // namespace

bool Window::fits(const Tensor& input, const Tensor& output, uint32_t output_channels) const {
  if (input.count != product(batches, y.input, x.input, channels)) return false;
  const uint32_t pixel_size = channels * input.element_size();
  return output.count == product(batches, y.output, x.output, output_channels) && is_sound(x, pixel_size) &&
         is_sound(y, x.input * pixel_size);
}

void gather_patches(const Window& window, const Span& rows, const Span& columns, int32_t count, const uint8_t* image,
                    int32_t element_size, uint8_t padding, uint8_t* patches) {
  const int32_t pixel = window.channels * element_size, image_row = window.x.input * pixel;
  const int32_t patch_row = window.x.kernel * pixel, patch_size = window.y.kernel * patch_row;
  if (rows.count != window.y.kernel || columns.count != window.x.kernel) {
    fill(patches, padding, count * patch_size);
    if (!rows.count || !columns.count) return;
    patches += rows.first * patch_row + columns.first * pixel;
  }
  image += rows.start * image_row + columns.start * pixel;
  const int32_t row_step = image_row * window.y.dilation, patch_step = count > 1 ? pixel * window.x.stride : 0;
  const int32_t runs = window.x.dilation == 1 ? 1 : columns.count, size = columns.count * pixel / runs;
  for (int32_t run = 0; run < runs; ++run) {
    uint8_t* const to = patches + run * pixel;
    const uint8_t* const from = image + run * pixel * window.x.dilation;
    if (count <= rows.count) {  // The longer loop goes inside.
      for (int32_t i = 0; i < count; ++i) {
        copy_rows(to + i * patch_size, from + i * patch_step, size, rows.count, patch_row, row_step);
      }
    } else {
      for (int32_t i = 0; i < rows.count; ++i) {
        copy_rows(to + i * patch_row, from + i * row_step, size, count, patch_size, patch_step);
      }
    }
  }
}

}  // namespace arm_aot::cortex_m
