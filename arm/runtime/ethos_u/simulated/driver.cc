// A driver for tests. It refuses what the real one refuses, and hands the rest to `arm_aot_npu`.
#include "ethosu_driver.h"

struct ethosu_driver {
  bool reserved;
};

static ethosu_driver only_driver;

ethosu_driver* ethosu_reserve_driver() {
  if (only_driver.reserved) __builtin_trap();  // The real one would wait for ever.
  only_driver.reserved = arm_aot_npu.config() != 0;
  return only_driver.reserved ? &only_driver : nullptr;
}

void ethosu_release_driver(ethosu_driver* driver) {
  if (driver) driver->reserved = false;
}

void ethosu_get_hw_info(ethosu_driver*, ethosu_hw_info* info) {
  const uint32_t config = arm_aot_npu.config(), product = config >> 28;
  info->version.product_major = product ? product + 5 : 4;
  info->cfg.macs_per_cc = config & 0xF;
}

int ethosu_invoke_v3(ethosu_driver* driver, const void* commands, int command_bytes, uint64_t* addresses,
                     const size_t* sizes, int region_count, void*) {
  if (!driver || !driver->reserved || command_bytes % 4 || uintptr_t(commands) % 16) return -1;
  for (int i = 0; i < region_count; ++i) {
    if (addresses[i] % 16) return -1;
  }
  return arm_aot_npu.invoke(commands, command_bytes, addresses, sizes, region_count);
}
