// What the runner needs from a board. docs/porting.md shows how to write one.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Instructions on QEMU, cycles on silicon, nanoseconds on the host. Only differences mean something.
uint64_t arm_aot_board_ticks(void);
void arm_aot_board_print(const char* text);

#ifdef __cplusplus
}
#endif
