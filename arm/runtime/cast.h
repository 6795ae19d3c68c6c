// Casts between any two types. strided.h has those that most programs make do with, in less code.
#pragma once

#include "arm/runtime/program.h"

namespace arm_aot {

Status cast(const Operands& operands);  // Of tensors of one shape. Floats go by way of float32.

}  // namespace arm_aot
