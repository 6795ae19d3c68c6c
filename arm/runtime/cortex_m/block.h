// Arithmetic on short runs of int32, so that each operator is written once for all types.
#pragma once

#include "arm/runtime/cortex_m/layer.h"

namespace arm_aot::cortex_m {

constexpr uint32_t kBlock = 128;

// arm/formats/cortex_m_payload.py has the same list. The comments name an Instruction's arguments.
enum class Op : uint32_t {
  // These push a block.
  kLoad,      // input, a mask of the axes along which it is broadcast
  kConstant,  // value
  kDuplicate,
  // These change the top one.
  kAbs,
  kCountLeadingZeros,
  kWrap,      // how many high bits to drop
  kAffine,    // factor, offset
  kClamp,     // min, max
  kScale,     // input zero point, multiplier, shift, output zero point
  kLookUp8,   // input
  kLookUp16,  // input
  // These make one of two.
  kAdd,
  kSubtract,
  kMultiply,  // shift
  kDivide,
  kMinimum,
  kMaximum,
  kAnd,
  kOr,
  kXor,
  kShiftLeft,
  kShiftRightLogical,  // a mask of the type's bits
  kShiftRight,         // round
  kEqual,
  kGreater,
  kGreaterEqual,
  // And this, one of three.
  kSelect,
};

struct Instruction {
  Op op;
  int32_t a, b, c, d;
};

inline bool fits_block(const Tensor& tensor) { return tensor.type <= Type::kInt32; }

// `count` is from 1 to kBlock.
void load_block(const Tensor& tensor, uint32_t first, uint32_t count, int32_t* block);
void store_block(const Tensor& tensor, uint32_t first, uint32_t count, const int32_t* block);
void fill_block(int32_t value, uint32_t count, int32_t* block);

// Runs one of the instructions from kAbs on. Its operands are the blocks from `x` on, and the result replaces `x`.
void apply(const Instruction& instruction, const Tensor* inputs, uint32_t count, int32_t* x);

}  // namespace arm_aot::cortex_m
