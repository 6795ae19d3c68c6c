// The operators of a counted loop. Of all that a file could do with integers, they take only this:
//
//         add(first, 0) -> i
//   top:  narrow_copy(sequence, 0, i, 1) -> part, for each sequence
//         ...
//         et_copy_index(collected, part, i), for each result
//         add(i, step) -> i
//         eq(i, end) -> done
//         jump to top unless done
//
// The number of trips is then known at load, so the jump counts them itself and every run ends.
#include "arm/runtime/operators.h"
#include "arm/runtime/program.h"
#include "arm/runtime/schema.h"

namespace arm_aot {
namespace {

int32_t constant(Program& program, uint32_t index) {
  program.require(!program.end_loop || index != program.loop.index, ARM_AOT_UNSUPPORTED);
  return program.integer(program.value(index, schema::kInt));
}

// Null, and the load has failed, unless this is the counter of an open loop.
int32_t* counter(Program& program, uint32_t index) {
  const bool is_counter = program.end_loop && index == program.loop.index && !program.loop.trips;
  return program.require(is_counter, ARM_AOT_UNSUPPORTED) ? program.loop.counter : nullptr;
}

// It goes back no further than its own loop's start, and so never into another loop.
void end_loop(Program& program, uint32_t condition, uint32_t destination, Operands& jump) {
  const auto& loop = program.loop;
  program.require(loop.trips && condition == loop.done && loop.start < destination && destination < program.step,
                  ARM_AOT_UNSUPPORTED);
  jump.trips = loop.trips;
  program.end_loop = nullptr;
}

// (first, 0) -> i, or (i, step) -> i
void prepare_count(Program& program, uint32_t arguments, Operands& operands) {
  auto& loop = program.loop;
  auto& count = operands.count;
  const uint32_t source = program.word_in(arguments, 0), result = program.word_in(arguments, 2);
  const int32_t step = constant(program, program.word_in(arguments, 1));
  if (source == result) {
    if (!(count.counter = counter(program, result))) return;
    program.require(!loop.step && (step == 1 || step == -1), ARM_AOT_UNSUPPORTED);
    count.step = loop.step = step;
  } else {
    program.require(!program.end_loop && !step, ARM_AOT_UNSUPPORTED);
    loop = {};
    count.first = loop.first = constant(program, source);
    count.counter = loop.counter = &count.value;
    loop.start = program.step;
    loop.index = result;
    program.end_loop = end_loop;
  }
}

Status count(const Operands& operands) {
  const auto& count = operands.count;
  *count.counter = count.step ? uint32_t(*count.counter) + count.step : count.first;
  return ARM_AOT_OK;
}

// (i, end) -> done
void prepare_compare(Program& program, uint32_t arguments, Operands&) {
  auto& loop = program.loop;
  if (!counter(program, program.word_in(arguments, 0))) return;
  const int64_t distance = int64_t(constant(program, program.word_in(arguments, 1))) - loop.first;
  program.require(loop.step && loop.rows && (loop.step < 0 ? -distance : distance) == loop.rows, ARM_AOT_UNSUPPORTED);
  loop.trips = loop.rows;
  loop.done = program.word_in(arguments, 2);
}

Status compare(const Operands&) { return ARM_AOT_OK; }

void require_rows(Program& program, const Tensor& whole, const Tensor& part) {
  if (!program.require(whole.rank && whole.bytes && whole.dtype == part.dtype)) return;
  program.require(uint32_t(whole.bytes) / whole.shape[0] == part.bytes);
  for (uint32_t axis = 0; axis < whole.rank; ++axis)
    program.require(whole.dim_order[axis] == axis, ARM_AOT_UNSUPPORTED);
  for (uint32_t axis = 0; axis < part.rank; ++axis) program.require(part.dim_order[axis] == axis, ARM_AOT_UNSUPPORTED);
  program.loop.rows = whole.shape[0];
}

// (sequence, 0, i, 1) -> part
void prepare_take_part(Program& program, uint32_t arguments, Operands& operands) {
  program.tensor(program.word_in(arguments, 0), operands.from);
  program.require(!constant(program, program.word_in(arguments, 1)), ARM_AOT_UNSUPPORTED);
  program.require(constant(program, program.word_in(arguments, 3)) == 1, ARM_AOT_UNSUPPORTED);
  operands.count.counter = counter(program, program.word_in(arguments, 2));
  program.writable_tensor(program.word_in(arguments, 4), operands.to);
  require_rows(program, operands.from, operands.to);
}

Status take_part(const Operands& operands) {
  const Tensor &whole = operands.from, &part = operands.to;
  const uint32_t row = *operands.count.counter;
  if (row >= uint32_t(whole.shape[0])) return ARM_AOT_CORRUPT;
  __builtin_memmove(part.data, static_cast<const uint8_t*>(whole.data) + row * part.bytes, part.bytes);
  return ARM_AOT_OK;
}

// (collected, part, i)
void prepare_put_part(Program& program, uint32_t arguments, Operands& operands) {
  program.writable_tensor(program.word_in(arguments, 0), operands.to);
  program.tensor(program.word_in(arguments, 1), operands.from);
  operands.count.counter = counter(program, program.word_in(arguments, 2));
  require_rows(program, operands.to, operands.from);
}

Status put_part(const Operands& operands) {
  const Tensor &whole = operands.to, &part = operands.from;
  const uint32_t row = *operands.count.counter;
  if (row >= uint32_t(whole.shape[0])) return ARM_AOT_CORRUPT;
  __builtin_memmove(static_cast<uint8_t*>(whole.data) + row * part.bytes, part.data, part.bytes);
  return ARM_AOT_OK;
}

}  // namespace

#define DEFINE(symbol, name, kind, run) \
  ARM_AOT_KERNEL(Operator, symbol) = {{arm_aot_kernel::kOperator, id_of(name)}, prepare_##kind, run};
ARM_AOT_LOOP_OPERATORS(DEFINE)

}  // namespace arm_aot
