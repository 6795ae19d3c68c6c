// The files and arguments of the computer that runs or debugs the board: semihosting, or POSIX on the host itself.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace arm_aot::host {

int open(const char* path, bool for_writing);    // Negative if it fails.
size_t read(int file, void* data, size_t size);  // Less than `size` only at the end of the file.
bool write(int file, const void* data, size_t size);
const char* argument();              // The command line after the program's name.
uint8_t* free_memory(size_t& size);  // What the program itself does not use, aligned to 32 bytes.

}  // namespace arm_aot::host
