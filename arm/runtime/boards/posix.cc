// The host as a board.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "arm/runtime/boards/board.h"
#include "arm/runtime/boards/host_files.h"

static const char* first_argument = "";

int main(int count, char** arguments) {
  if (count > 1) first_argument = arguments[1];
  if (const char* caller = getenv("BUILD_WORKING_DIRECTORY"); caller && chdir(caller) != 0) return 2;
  return arm_aot_main();
}

uint64_t arm_aot_board_ticks() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * uint64_t{1000000000} + now.tv_nsec;
}

void arm_aot_board_print(const char* text) {
  fputs(text, stdout);
  fflush(stdout);  // The host reads this while the runner lives.
}

void arm_aot_board_exit(int status) { exit(status); }

namespace arm_aot::host {

int open(const char* path, bool for_writing) {
  return ::open(path, for_writing ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY, 0666);
}

size_t read(int file, void* data, size_t size) {
  size_t done = 0;
  for (ssize_t step; done < size && (step = ::read(file, static_cast<char*>(data) + done, size - done)) > 0;) {
    done += step;
  }
  return done;
}

bool write(int file, const void* data, size_t size) {
  size_t done = 0;
  for (ssize_t step; done < size && (step = ::write(file, static_cast<const char*>(data) + done, size - done)) > 0;) {
    done += step;
  }
  return done == size;
}

const char* argument() { return first_argument; }

uint8_t* free_memory(size_t& size) {
  alignas(32) static uint8_t memory[1 << 30];  // Pages that nothing touches cost nothing.
  size = sizeof memory;
  return memory;
}

}  // namespace arm_aot::host
