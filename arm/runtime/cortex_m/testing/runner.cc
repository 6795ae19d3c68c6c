// Runs the payloads that arm/testing/cortex_m_runner.py lists, each in buffers of just the size that it asks for.
#include "arm/runtime/boards/board.h"
#include "arm/runtime/boards/host_files.h"
#include "arm/runtime/cortex_m/all_kernels.h"
#include "arm/runtime/kernel.h"
#include "arm/runtime/runner/link.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

#define DECLARE(symbol) extern "C" const arm_aot_kernel symbol;
#define ADDRESS(symbol) &symbol,
ARM_AOT_CORTEX_M_KERNELS(DECLARE)
extern "C" const arm_aot::Delegate arm_aot_cortex_m;

namespace {

using namespace arm_aot;

constexpr uint32_t kGuard = 64, kMaxBuffers = 128, kMaxScratch = 1 << 22, kOverran = 100;
constexpr uint8_t kPattern = 0xA5;

// Sanitizers do not see into assembly, so each buffer also has a pattern on both sides.
struct Buffers {
  uint8_t* free;
  Buffer all[kMaxBuffers];
  uint32_t count = 0;

  Buffer add(uint32_t size, uint32_t offset = 0) {
    const uint32_t taken = (size + 2 * kGuard + 31) / 16 * 16;
    __builtin_memset(free, kPattern, taken);
    ASAN_POISON_MEMORY_REGION(free, taken);
    const Buffer buffer = all[count++] = {free + kGuard + offset, size};
    ASAN_UNPOISON_MEMORY_REGION(buffer.data, size);
    free += taken;
    return buffer;
  }

  Buffer receive() {
    const uint32_t size = link::receive_word();
    const Buffer buffer = add(size, link::receive_word());
    link::receive_block(buffer.data, size);
    return buffer;
  }

  bool are_guards_whole() const {
    for (const Buffer* buffer = all; buffer != all + count; ++buffer) {
      const uint8_t *before = buffer->data - kGuard, *after = buffer->data + buffer->size;
      for (uint32_t i = 0; i < kGuard; ++i) {
        if (before[i] != kPattern || after[i] != kPattern) return false;
      }
    }
    return true;
  }
};

void run_one(uint8_t* memory) {
  static const arm_aot_kernel* const kernels[] = {ARM_AOT_CORTEX_M_KERNELS(ADDRESS) nullptr};
  arm_aot_config config = {};
  config.kernels = kernels;
  Buffers buffers{memory, {}};
  const Buffer payload = buffers.receive();
  const uint32_t count = link::receive_word();
  for (uint32_t i = 0; i < count; ++i) buffers.receive();

  DelegateCall call{payload.data, payload.size, buffers.all + 1, count, 0, nullptr, &config};
  DelegateNeeds needs;
  Status status = arm_aot_cortex_m.check(call, needs);
  if (!status && needs.scratch_size > kMaxScratch) status = ARM_AOT_ARENA_TOO_SMALL;
  if (!status) {
    call.scratch = buffers.add(needs.scratch_size).data;
    status = arm_aot_cortex_m.run(call);
  }
  ASAN_UNPOISON_MEMORY_REGION(memory, buffers.free - memory);
  link::send_word(buffers.are_guards_whole() ? uint32_t(status) : kOverran);
  for (uint32_t i = 0; i <= count; ++i) link::send_block(buffers.all[i].data, buffers.all[i].size);
}

}  // namespace

int arm_aot_main() {
  size_t size;
  uint8_t* const memory = host::free_memory(size);
  if (!link::is_open()) return 2;
  for (uint32_t left = link::receive_word(); left; --left) run_one(memory);
  return 0;
}
