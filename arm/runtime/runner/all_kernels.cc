#include "arm/runtime/runner/all_kernels.h"

#include "arm/runtime/cortex_m/all_kernels.h"
#include "arm/runtime/kernel.h"
#include "arm/runtime/operators.h"

#define ALL(X)        \
  X(arm_aot_limit)    \
  X(arm_aot_ethos_u)  \
  X(arm_aot_cortex_m) \
  ARM_AOT_CORTEX_M_KERNELS(X) ARM_AOT_OPERATORS(X) ARM_AOT_LOOP_OPERATORS(X) ARM_AOT_ATEN_OPERATORS(X)
#define DECLARE(symbol, ...) extern "C" const arm_aot_kernel symbol;
#define ADDRESS(symbol, ...) &symbol,

ALL(DECLARE)
const arm_aot_kernel* const arm_aot_all_kernels[] = {ALL(ADDRESS) nullptr};
