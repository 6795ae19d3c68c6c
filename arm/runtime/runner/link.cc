#include "arm/runtime/runner/link.h"

#include "arm/runtime/boards/board.h"
#include "arm/runtime/boards/host_files.h"

namespace arm_aot::link {
namespace {

bool tried;
int from_host = -1, to_host = -1;

}  // namespace

void require(bool condition) {
  if (condition) return;
  arm_aot_board_print("The link to the host broke.\n");
  arm_aot_board_exit(3);
}

bool is_open() {
  if (!tried) {
    tried = true;
    from_host = host::open("arm_aot.link.in", false);
    if (from_host >= 0) to_host = host::open("arm_aot.link.out", true);
  }
  return to_host >= 0;
}

void send_word(uint32_t word) { require(host::write(to_host, &word, sizeof word)); }

void send_ticks(uint64_t ticks) { require(host::write(to_host, &ticks, sizeof ticks)); }

void send_block(const void* data, size_t size) {
  send_word(size);
  require(host::write(to_host, data, size));
}

uint32_t receive_word() {
  uint32_t word;
  require(host::read(from_host, &word, sizeof word) == sizeof word);
  return word;
}

void receive_block(void* data, size_t size) {
  require(receive_word() == size && host::read(from_host, data, size) == size);
}

}  // namespace arm_aot::link
