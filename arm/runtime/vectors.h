// The loops over floats that have Helium code. No count may be 0.
#pragma once

#include "arm/runtime/rows.h"

namespace arm_aot::vectors {

// Of `a` and `b`, or of `a` alone. `out` may be an operand. An extreme of a NaN is a NaN.
aten::Reals add, subtract, multiply, maximum, minimum, exp;

// Adds the product of a row of `depth` elements and a matrix, whose rows are `step` apart, to a row of `columns`.
void multiply_add(float* out, const float* row, const float* matrix, uint32_t depth, uint32_t columns, uint32_t step);

}  // namespace arm_aot::vectors
