// Reset and faults, for any Cortex-M.
#include "arm/runtime/boards/board.h"

extern "C" {

extern uint32_t __data_load[], __data_start[], __data_end[], __bss_start[], __bss_end[], __stack_top[];

static void fault() {
  arm_aot_board_print("The processor faulted.\n");
  arm_aot_board_exit(3);
}

void arm_aot_board_reset() {
  [[maybe_unused]] auto& ccr = *reinterpret_cast<volatile uint32_t*>(0xE000ED14);
  [[maybe_unused]] auto& cpacr = *reinterpret_cast<volatile uint32_t*>(0xE000ED88);
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
  cpacr |= 0xFu << 20;  // CP10 and CP11: floating point and Helium.
#endif
#if defined(__ARM_FEATURE_MVE)
  ccr |= 1u << 19;  // The cache that low-overhead loops need.
#elif !defined(__ARM_FEATURE_UNALIGNED)
  ccr |= 1u << 3;  // Code for an M0 or M23 faults on an unaligned access, also when a larger core stands in.
#endif
  asm volatile("dsb\n isb" ::: "memory");
  __builtin_memcpy(__data_start, __data_load, (__data_end - __data_start) * sizeof(uint32_t));
  __builtin_memset(__bss_start, 0, (__bss_end - __bss_start) * sizeof(uint32_t));
  arm_aot_board_exit(arm_aot_main());
}

struct Vectors {
  uint32_t* stack;
  void (*handlers[7])();
};
[[gnu::section(".vectors"), gnu::used]] extern const Vectors arm_aot_board_vectors = {
    __stack_top, {arm_aot_board_reset, fault, fault, fault, fault, fault, fault}};
}
