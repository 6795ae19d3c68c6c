// Output, exit and files through the debugger or QEMU.
#include "arm/runtime/boards/board.h"
#include "arm/runtime/boards/host_files.h"

extern "C" uint8_t __free_start[], __free_end[];

namespace {

enum Request { kOpen = 0x01, kPrint = 0x04, kWrite = 0x05, kRead = 0x06, kCommandLine = 0x15, kExit = 0x20 };

int32_t request(Request kind, const void* arguments) {
  register int32_t r0 asm("r0") = kind;
  register const void* r1 asm("r1") = arguments;
  asm volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

// Each request answers with the bytes that it left undone, and a pipe may take several.
size_t transfer(Request kind, int file, const void* data, size_t size) {
  size_t done = 0;
  while (done < size) {
    const uintptr_t arguments[] = {uintptr_t(file), uintptr_t(data) + done, size - done};
    const size_t left = request(kind, arguments);
    if (left >= size - done) break;
    done = size - left;
  }
  return done;
}

}  // namespace

void arm_aot_board_print(const char* text) { request(kPrint, text); }

void arm_aot_board_exit(int status) {
  constexpr int kApplicationExit = 0x20026;
  const int arguments[] = {kApplicationExit, status};
  for (;;) request(kExit, arguments);
}

namespace arm_aot::host {

int open(const char* path, bool for_writing) {
  size_t length = 0;
  while (path[length]) ++length;
  constexpr uintptr_t kReadBinary = 1, kWriteBinary = 5;
  const uintptr_t arguments[] = {uintptr_t(path), for_writing ? kWriteBinary : kReadBinary, length};
  return request(kOpen, arguments);
}

size_t read(int file, void* data, size_t size) { return transfer(kRead, file, data, size); }

bool write(int file, const void* data, size_t size) { return transfer(kWrite, file, data, size) == size; }

const char* argument() {
  static char line[1024];
  uintptr_t arguments[] = {uintptr_t(line), sizeof line};
  const char* at = line;
  if (request(kCommandLine, arguments) == 0) {
    while (*at && *at++ != ' ') {
    }
  }
  return at;
}

uint8_t* free_memory(size_t& size) {
  size = __free_end - __free_start;
  return __free_start;
}

}  // namespace arm_aot::host
