// An NPU that the program fills in when it starts. Until then there is none.
#include "ethosu_driver.h"

arm_aot_simulated_npu arm_aot_npu = {[] { return uint32_t{0}; }, nullptr};
