// What the runner needs from a board. docs/porting.md shows how to write one.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Instructions on QEMU, nanoseconds on the host, cycles on a board of yours. Only differences mean something.
uint64_t arm_aot_board_ticks(void);
void arm_aot_board_print(const char* text);
__attribute__((noreturn)) void arm_aot_board_exit(int status);

// The program. The board calls it after reset, and exits with its result.
int arm_aot_main(void);

#ifdef __cplusplus
}
#endif
