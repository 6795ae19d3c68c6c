// The instruction counter of QEMU's MPS2 and MPS3 boards, under `-icount shift=7`: 128 ns an instruction.
#include "arm/runtime/boards/board.h"

// Addresses and plain numbers from the board's linker script.
extern "C" const volatile uint32_t __fpgaio[];
extern "C" const char __nanoseconds_per_tick[], __ticks_per_centisecond[];

uint64_t arm_aot_board_ticks() {
  // The fine counter wraps within two billion instructions; the 100 Hz one says how often it has.
  const uint64_t coarse = uint64_t(__fpgaio[5]) * uintptr_t(__ticks_per_centisecond);
  const uint64_t ticks = coarse + int32_t(__fpgaio[6] - uint32_t(coarse));
  return (ticks * uintptr_t(__nanoseconds_per_tick) + 127) / 128;
}
