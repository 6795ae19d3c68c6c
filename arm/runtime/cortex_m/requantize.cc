#include "arm/runtime/cortex_m/requantize.h"

#include "arm/runtime/cortex_m/bytes.h"

namespace arm_aot::cortex_m {

#if ARM_AOT_DSP

void OutputRange::finish(const Tensor& output) const {
  const bool is_int8 = output.type == Type::kInt8;
  const int32_t type_max = is_int8 ? 127 : 32767;
  if (max == type_max && min == ~type_max) return;
  const uint32_t mask = 2 * type_max + 1, spread = is_int8 ? 0x01010101 : 0x00010001;
  const uint32_t low = (min & mask) * spread, high = (max & mask) * spread;
  uint8_t* const end = output.data + output.size() / 4 * 4;
#define ARM_AOT_CLAMP_WORDS(subtract)                                                     \
  for (uint8_t* at = output.data; at != end; at += 4) {                                   \
    uint32_t word = load_word(at), unused;                                                \
    asm(subtract " %1, %0, %2\n sel %0, %0, %2\n" subtract " %1, %0, %3\n sel %0, %3, %0" \
        : "+&r"(word), "=&r"(unused)                                                      \
        : "r"(low), "r"(high)                                                             \
        : "cc");                                                                          \
    store_word(at, word);                                                                 \
  }
  if (is_int8) {
    ARM_AOT_CLAMP_WORDS("ssub8")
  } else {
    ARM_AOT_CLAMP_WORDS("ssub16")
  }
  for (uint32_t i = output.count & (is_int8 ? ~3 : ~1); i < output.count; ++i) {
    output.set(i, clamp<int32_t>(output.get(i), min, max));
  }
}

#endif

}  // namespace arm_aot::cortex_m
