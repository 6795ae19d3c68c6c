// Lets the stock ExecuTorch runtime call our delegates.
#pragma once

#include <executorch/runtime/core/error.h>

#include "arm/runtime/arm_aot.h"

namespace arm_aot {

// Registers those of ArmAotCortexM, EthosUBackend and cortex_m::(de)quantize_per_tensor that `kernels` lists and the
// runtime does not have yet. Scratch comes from the method's temporary allocator. The arguments must stay alive.
executorch::runtime::Error register_with_executorch(const arm_aot_kernel* const* kernels, void* fast_scratch = nullptr,
                                                    size_t fast_scratch_size = 0);

}  // namespace arm_aot
