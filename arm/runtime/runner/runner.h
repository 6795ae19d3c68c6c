/* Where the runner gets its model: from C that arm/engines/embed.py writes, or from from_file.cc. */
#pragma once

#include "arm/runtime/arm_aot.h"

#ifdef __cplusplus
extern "C"
#endif
    void arm_aot_runner_configure(arm_aot_config* config);
