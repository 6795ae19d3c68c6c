// The reductions and ARGMAX, along the middle of three axes. REDUCE_ALL is a minimum and REDUCE_ANY a maximum.
#include "arm/runtime/cortex_m/block.h"

namespace arm_aot::cortex_m {
namespace {

enum class Kind : uint32_t { kSum, kMinimum, kMaximum, kArgmax };

// The work area holds two blocks.
struct Reduce {
  Kind kind;
  uint32_t outer, length, inner;
  int32_t initial;  // A sum of narrow values starts at minus their zero points.
};

bool check(const Layer& layer) {
  const auto& reduce = layer.as<Reduce>();
  return reduce.kind <= Kind::kArgmax && fits_block(layer.inputs[0]) && fits_block(layer.output) &&
         layer.inputs[0].count == product(reduce.outer, reduce.length, reduce.inner) &&
         layer.output.count == product(reduce.outer, reduce.inner) && layer.work.count >= 2 * kBlock;
}

int32_t fold(Kind kind, int32_t result, const int32_t* block, uint32_t count) {
#if ARM_AOT_HELIUM
#define ARM_AOT_FOLD(instruction, scalar)                                                \
  asm("dlstp.32 lr, %2\n1: vldrw.32 q0, [%1], #16\n" instruction " %0, q0\n letp lr, 1b" \
      : "+&r"(even), "+&r"(block)                                                        \
      : "r"(count)                                                                       \
      : "lr", "q0", "memory")
  register int32_t even asm("r4") = result;
#else
#define ARM_AOT_FOLD(instruction, scalar) \
  do even = scalar;                       \
  while (++block != end)
  int32_t even = result;
  const int32_t* const end = block + count;
#endif
  if (kind == Kind::kSum) {
    ARM_AOT_FOLD("vaddva.s32", uint32_t(even) + *block);
  } else if (kind == Kind::kMinimum) {
    ARM_AOT_FOLD("vminv.s32", min(even, *block));
  } else {
    ARM_AOT_FOLD("vmaxv.s32", max(even, *block));
  }
  return even;
}

uint32_t argmax(const Tensor& input, uint32_t first, const Reduce& reduce) {
  uint32_t index = 0;
  int32_t best = input.get(first);
  for (uint32_t i = 1; i < reduce.length; ++i) {
    if (const int32_t value = input.get(first + i * reduce.inner); value > best) best = value, index = i;
  }
  return index;
}

Status run(const Layer& layer) {
  const auto& reduce = layer.as<Reduce>();
  const Tensor& input = layer.inputs[0];
  const Op op = reduce.kind == Kind::kSum ? Op::kAdd : reduce.kind == Kind::kMinimum ? Op::kMinimum : Op::kMaximum;
  const Instruction combine{op, 0, 0, 0, 0};
  int32_t* const block = layer.work.as<int32_t>();
  for (uint32_t outer = 0; outer < reduce.outer; ++outer) {
    const uint32_t from = outer * reduce.length * reduce.inner, to = outer * reduce.inner;
    if (reduce.kind == Kind::kArgmax) {
      for (uint32_t i = 0; i < reduce.inner; ++i) layer.output.set(to + i, argmax(input, from + i, reduce));
    } else if (reduce.inner == 1) {
      int32_t result = reduce.initial;
      for (uint32_t i = 0, count; i < reduce.length; i += count) {
        load_block(input, from + i, count = min(kBlock, reduce.length - i), block);
        result = fold(reduce.kind, result, block, count);
      }
      layer.output.set(to, result);
    } else {
      for (uint32_t i = 0, count; i < reduce.inner; i += count) {
        fill_block(reduce.initial, count = min(kBlock, reduce.inner - i), block);
        for (uint32_t row = 0; row < reduce.length; ++row) {
          load_block(input, from + row * reduce.inner + i, count, block + kBlock);
          apply(combine, nullptr, count, block);
        }
        store_block(layer.output, to + i, count, block);
      }
    }
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(reduce, Reduce, check, run);

}  // namespace arm_aot::cortex_m
