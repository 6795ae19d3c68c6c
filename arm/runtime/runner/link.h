// The pipes between a runner and arm/engines/link.py, as two files in the host's working directory.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace arm_aot::link {

// What a runner says, and [what it is answered]. A block is its size as a word, then its bytes.
enum Message : uint32_t {
  kReady = 1,      // [0 to stop, 1 to run, 2 to run and profile; then a block for each input]
  kLayer = 2,      // step, layer, a block with the ticks
  kOutputs = 3,    // a block with the ticks, the number of outputs, a block for each
  kNpuConfig = 4,  // [the CONFIG register]
  kNpuInvoke = 5,  // the commands, the number of regions, a block for each [0 if it ran; then each but the weights]
};

bool is_open();  // False if the runner was started by hand.

// These end the program if the other side has gone, or answers with a block of another size.
void send_word(uint32_t word);
void send_block(const void* data, size_t size);
uint32_t receive_word();
void receive_block(void* data, size_t size);

}  // namespace arm_aot::link
