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

void gather_patch(const Window& window, const Span& rows, const Span& columns, const uint8_t* image,
                  int32_t element_size, uint8_t padding, uint8_t* patch) {
  const int32_t pixel = window.channels * element_size;
  const int32_t patch_row = window.x.kernel * pixel, image_row = window.x.input * pixel;
  if (rows.count != window.y.kernel || columns.count != window.x.kernel) {
    fill(patch, padding, window.y.kernel * patch_row);
    if (!rows.count || !columns.count) return;
    patch += rows.first * patch_row + columns.first * pixel;
  }
  image += rows.start * image_row + columns.start * pixel;
  const int32_t image_step = image_row * window.y.dilation;
  if (window.x.dilation == 1) return copy_rows(patch, image, columns.count * pixel, rows.count, patch_row, image_step);
  for (int32_t i = 0; i < columns.count; ++i) {
    copy_rows(patch + i * pixel, image + i * pixel * window.x.dilation, pixel, rows.count, patch_row, image_step);
  }
}

}  // namespace arm_aot::cortex_m
