// Any function from one byte to another: chains of TABLE, RESCALE and CLAMP.
#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {
namespace {

// Inputs: the activations, and the 256 results by the unsigned value of a byte. It has no parameters.

bool check(const Layer& layer) {
  return layer.output.count && layer.inputs[0].size() == layer.output.size() && layer.inputs[1].size() == 256;
}

Status run(const Layer& layer) {
  const uint8_t *input = layer.inputs[0].data, *table = layer.inputs[1].data;
  uint8_t* output = layer.output.data;
  uint32_t count = layer.output.size();
#if ARM_AOT_HELIUM
  asm volatile(R"(
    dlstp.8 lr, %[count]
1:  vldrb.8 q0, [%[input]], #16
    vldrb.u8 q1, [%[table], q0]
    vstrb.8 q1, [%[output]], #16
    letp lr, 1b
  )"
               : [input] "+&r"(input), [output] "+&r"(output)
               : [table] "r"(table), [count] "r"(count)
               : "lr", "q0", "q1", "memory");
#else
  for (; count >= 8; count -= 8, input += 8, output += 8) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) output[i] = table[input[i]];
  }
  while (count--) *output++ = table[*input++];
#endif
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_KERNEL(LayerKernel, arm_aot_cortex_m_table) = {{arm_aot_kernel::kLayer, id_of("table")}, 0, check, run};

}  // namespace arm_aot::cortex_m
