/* Every operator and delegate, for firmware that must run models that it has not seen. */
#pragma once

#include "arm/runtime/arm_aot.h"

#ifdef __cplusplus
extern "C" {
#endif
extern const arm_aot_kernel* const arm_aot_all_kernels[];
#ifdef __cplusplus
}
#endif
