// The pipes between a runner and arm/engines/link.py, as two files in the host's working directory.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace arm_aot::link {

// What a runner says, and [what it is answered]. A block is its size as a word, then its bytes.
enum Message : uint32_t {
  kReady = 1,      // [a Request; to run: the method's index, the number of inputs, a block for each]
  kLayer = 2,      // step, layer, the ticks in two words
  kOutputs = 3,    // the ticks in two words, the number of outputs, a block for each
  kNpuConfig = 4,  // [the CONFIG register]
  kNpuInvoke = 5,  // the commands, the number of regions, a block for each [0 if it ran; then each but the weights]
  kMethod = 6,     // a block with its name. Each method is announced in order, before the first kReady
  kCacheFull = 7,  // the limit. It takes the place of kOutputs
};

enum Request : uint32_t { kReset, kRun, kProfile };

bool is_open();  // False if the runner was started by hand.

// These end the program if the other side has gone, or answers with a block of another size.
void require(bool condition);
void send_word(uint32_t word);
void send_ticks(uint64_t ticks);
void send_block(const void* data, size_t size);
uint32_t receive_word();
void receive_block(void* data, size_t size);

}  // namespace arm_aot::link
