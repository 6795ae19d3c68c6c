// A whole expression of elementwise operators, run by a stack machine one block at a time, so that no intermediate
// tensor is stored.
#include "arm/runtime/cortex_m/block.h"

namespace arm_aot::cortex_m {
namespace {

constexpr uint32_t kMaxRank = 6;

// The instructions follow. The stack is the work area.
struct Elementwise {
  uint32_t rank, shape[kMaxRank];  // Innermost first.

  const Instruction* begin() const { return reinterpret_cast<const Instruction*>(this + 1); }

  uint32_t count(uint32_t broadcast_axes) const {
    uint32_t count = 1;
    for (uint32_t axis = 0; axis < rank; ++axis) count = product(count, broadcast_axes >> axis & 1 ? 1 : shape[axis]);
    return count;
  }
};

uint32_t length_of(const Layer& layer) { return (layer.parameter_size - sizeof(Elementwise)) / sizeof(Instruction); }

uint32_t operand_count(Op op) { return op < Op::kDuplicate ? 0 : op < Op::kAdd ? 1 : op < Op::kSelect ? 2 : 3; }

bool has_sound_arguments(const Layer& layer, const Instruction& instruction) {
  const Tensor input = uint32_t(instruction.a) < kMaxInputs ? layer.inputs[instruction.a] : Tensor{};
  switch (instruction.op) {
    case Op::kLoad: return fits_block(input) && input.count == layer.as<Elementwise>().count(instruction.b);
    case Op::kLookUp8: return input.is(Type::kInt8, 256);
    case Op::kLookUp16: return input.is(Type::kInt16, 513);
    case Op::kScale: return instruction.c > 0 && instruction.c < 64;
    case Op::kMultiply: return instruction.a >= 0 && instruction.a < 64;
    default: return instruction.op <= Op::kSelect;
  }
}

bool check(const Layer& layer) {
  const auto& expression = layer.as<Elementwise>();
  if (expression.rank - 1 >= kMaxRank || !fits_block(layer.output) || layer.output.count != expression.count(0)) {
    return false;
  }
  uint32_t depth = 0;
  for (uint32_t i = 0; i < length_of(layer); ++i) {
    const Instruction& instruction = expression.begin()[i];
    if (!has_sound_arguments(layer, instruction) || depth < operand_count(instruction.op)) return false;
    depth += instruction.op == Op::kDuplicate ? 1 : 1 - operand_count(instruction.op);
    if (depth * kBlock > layer.work.count) return false;
  }
  return depth == 1;
}

void load(const Tensor& input, const Elementwise& expression, uint32_t broadcast_axes, const uint32_t* position,
          uint32_t count, int32_t* block) {
  uint32_t first = 0;
  for (uint32_t axis = expression.rank; axis--;) {
    if (!(broadcast_axes >> axis & 1)) first = first * expression.shape[axis] + position[axis];
  }
  broadcast_axes & 1 ? fill_block(input.get(first), count, block) : load_block(input, first, count, block);
}

Status run(const Layer& layer) {
  const auto& expression = layer.as<Elementwise>();
  const Instruction* const end = expression.begin() + length_of(layer);
  int32_t* const stack = layer.work.as<int32_t>();
  uint32_t position[kMaxRank] = {};
  for (uint32_t done = 0, count; done < layer.output.count; done += count) {
    count = min(kBlock, expression.shape[0] - position[0]);
    int32_t* free = stack;
    for (const Instruction* instruction = expression.begin(); instruction != end; ++instruction, free += kBlock) {
      if (instruction->op > Op::kDuplicate) {
        free -= operand_count(instruction->op) * kBlock;
        apply(*instruction, layer.inputs, count, free);
      } else if (instruction->op == Op::kLoad) {
        load(layer.inputs[instruction->a], expression, instruction->b, position, count, free);
      } else if (instruction->op == Op::kConstant) {
        fill_block(instruction->a, count, free);
      } else {
        load_block(layer.work, free - kBlock - stack, count, free);
      }
    }
    store_block(layer.output, done, count, stack);
    position[0] += count;
    for (uint32_t axis = 0; axis + 1 < expression.rank && position[axis] == expression.shape[axis]; ++axis) {
      position[axis] = 0, ++position[axis + 1];
    }
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(elementwise, Elementwise, check, run);

}  // namespace arm_aot::cortex_m
