// The NPU is the simulator at the other end of the link.
#include "arm/runtime/boards/board.h"
#include "arm/runtime/runner/link.h"
#include "ethosu_driver.h"

namespace {

namespace link = arm_aot::link;

uint32_t config() {
  if (!link::is_open()) {
    arm_aot_board_print("This firmware has the driver for tests, whose NPU is there only under arm-run.\n");
    return 0;
  }
  link::send_word(link::kNpuConfig);
  return link::receive_word();
}

int invoke(const void* commands, int command_bytes, const uint64_t* addresses, const size_t* sizes, int count) {
  link::send_word(link::kNpuInvoke);
  link::send_block(commands, command_bytes);
  link::send_word(count);
  for (int i = 0; i < count; ++i) link::send_block(reinterpret_cast<const void*>(uintptr_t(addresses[i])), sizes[i]);
  if (link::receive_word() != 0) return -1;
  for (int i = 1; i < count; ++i) link::receive_block(reinterpret_cast<void*>(uintptr_t(addresses[i])), sizes[i]);
  return 0;
}

}  // namespace

arm_aot_simulated_npu arm_aot_npu = {config, invoke};
