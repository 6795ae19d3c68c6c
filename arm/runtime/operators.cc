// The CPU operators that sit at a delegate's edge. arm/formats/needs.py knows them by their lines in operators.h.
#include "arm/runtime/operators.h"

#include "arm/runtime/cast.h"
#include "arm/runtime/quantize.h"
#include "arm/runtime/schema.h"
#include "arm/runtime/strided.h"

namespace arm_aot {
namespace {

void read(Program& program, uint32_t arguments, Operands& operands, uint32_t source = 0) {
  program.tensor(program.word_in(arguments, source), operands.from);
  program.writable_tensor(program.word_in(arguments, program.length(arguments) - 1), operands.to);
}

int32_t integer(Program& program, uint32_t arguments, uint32_t position) {
  return program.integer(program.value(program.word_in(arguments, position), schema::kInt));
}

// (input, scale, zero_point, min, max, dtype, ...) -> out
void read_quantization(Program& program, uint32_t arguments, Operands& operands, Tensor& real, Tensor& integers) {
  read(program, arguments, operands);
  integers.scale = program.real(program.value(program.word_in(arguments, 1), schema::kDouble));
  integers.zero_point = integer(program, arguments, 2);
  operands.limits = {integer(program, arguments, 3), integer(program, arguments, 4)};
  program.require(can_quantize(real, integers), ARM_AOT_UNSUPPORTED);
}

void prepare_quantize(Program& program, uint32_t arguments, Operands& operands) {
  read_quantization(program, arguments, operands, operands.from, operands.to);
}

void prepare_dequantize(Program& program, uint32_t arguments, Operands& operands) {
  read_quantization(program, arguments, operands, operands.to, operands.from);
}

void prepare_conversion(Program& program, uint32_t arguments, Operands& operands, uint32_t source) {
  read(program, arguments, operands, source);
  const Tensor &from = operands.from, &to = operands.to;
  program.require(same_shape(from, to) && can_convert(from.dtype, to.dtype), ARM_AOT_UNSUPPORTED);
}

// (input, ...) -> out, whose own type and dim order say what to do.
void prepare_clone(Program& program, uint32_t arguments, Operands& operands) {
  prepare_conversion(program, arguments, operands, 0);
}

void prepare_cast(Program& program, uint32_t arguments, Operands& operands) {
  read(program, arguments, operands);
  program.require(same_shape(operands.from, operands.to), ARM_AOT_UNSUPPORTED);
}

// (self, source, non_blocking) -> self or out
void prepare_copy(Program& program, uint32_t arguments, Operands& operands) {
  prepare_conversion(program, arguments, operands, 1);
}

Status copy_elements(const Operands& operands) {
  convert(operands.from, operands.to);
  return ARM_AOT_OK;
}

void require_contiguous(Program& program, const Tensor& tensor) {
  for (uint32_t axis = 0; axis < tensor.rank; ++axis)
    program.require(tensor.dim_order[axis] == axis, ARM_AOT_UNSUPPORTED);
}

void read_contiguous(Program& program, uint32_t arguments, Operands& operands) {
  read(program, arguments, operands);
  require_contiguous(program, operands.from);
  require_contiguous(program, operands.to);
  program.require(operands.from.dtype == operands.to.dtype);
}

// (input, shape) -> out
void prepare_view(Program& program, uint32_t arguments, Operands& operands) {
  read_contiguous(program, arguments, operands);
  program.require(operands.from.bytes == operands.to.bytes);
}

// (table, indices, ...) -> out
void prepare_embedding(Program& program, uint32_t arguments, Operands& operands) {
  const Tensor &table = operands.from, &indices = operands.indices;
  read_contiguous(program, arguments, operands);
  program.tensor(program.word_in(arguments, 1), operands.indices);
  require_contiguous(program, indices);
  program.require(indices.dtype == ARM_AOT_INT32 || indices.dtype == ARM_AOT_INT64, ARM_AOT_UNSUPPORTED);
  if (!program.require(table.rank == 2 && table.bytes)) return;
  const uint64_t row_bytes = uint32_t(table.bytes) / table.shape[0];
  program.require(indices.bytes / element_size(indices.dtype) * row_bytes == operands.to.bytes);
}

Status embedding(const Operands& operands) {
  const Tensor &table = operands.from, &indices = operands.indices;
  const uint32_t rows = table.shape[0], row_bytes = table.bytes / rows;
  auto* index = static_cast<const uint8_t*>(indices.data);
  for (size_t at = 0; at < operands.to.bytes; at += row_bytes, index += element_size(indices.dtype)) {
    const uint64_t row = read_integer(index, indices.dtype);
    if (row >= rows) return ARM_AOT_BAD_INPUT;
    __builtin_memmove(static_cast<uint8_t*>(operands.to.data) + at,
                      static_cast<const uint8_t*>(table.data) + row * row_bytes, row_bytes);
  }
  return ARM_AOT_OK;
}

}  // namespace

#define DEFINE(symbol, name, kind, run) \
  ARM_AOT_KERNEL(Operator, symbol) = {{arm_aot_kernel::kOperator, id_of(name)}, prepare_##kind, run};
ARM_AOT_OPERATORS(DEFINE)

}  // namespace arm_aot
