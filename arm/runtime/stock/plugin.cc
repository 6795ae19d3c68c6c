// The entry of the shared library that arm/engines/host_library.py loads beside ExecuTorch's Python bindings.
#include "arm/runtime/runner/all_kernels.h"
#include "arm/runtime/stock/adapter.h"

extern "C" int arm_aot_register_all() {
  alignas(ARM_AOT_ARENA_ALIGNMENT) static uint8_t fast_scratch[16 << 20];
  return int(arm_aot::register_with_executorch(arm_aot_all_kernels, fast_scratch, sizeof fast_scratch));
}
