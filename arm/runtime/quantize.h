// quantize_per_tensor and dequantize_per_tensor, memory to memory, with the stock runtime's rounding.
#pragma once

#include "arm/runtime/program.h"

namespace arm_aot {

// Whether `real` is float32 and `integers` is as many integers of up to 32 bits.
bool can_quantize(const Tensor& real, const Tensor& integers);

// The scale and the zero point are those of the tensor of integers.
Status quantize(const Operands& operands);
Status dequantize(const Operands& operands);

}  // namespace arm_aot
