// Finds the state that a constant method "{state}.limit" bounds. Only a program with such a method links this.
#include "arm/runtime/program.h"
#include "arm/runtime/schema.h"

namespace arm_aot {
namespace {

// Every method that has the state must have it as one int32, and all at one place.
void find_count(arm_aot_model& model, Program& program, const char* limit_name) {
  for (uint32_t i = program.length(program.values); i--;) {
    if (program.value_type(i) != schema::kTensor) continue;
    const uint32_t extra = program.child(program.value(i, schema::kTensor), schema::Tensor::kExtra);
    const char* const parts[] = {program.text(program.child(extra, schema::TensorExtra::kName)), kLimitSuffix, nullptr};
    if (!extra || !spells(limit_name, parts)) continue;
    Tensor state;
    program.writable_tensor(i, state);
    program.require(state.dtype == ARM_AOT_INT32 && state.bytes == sizeof(int32_t), ARM_AOT_UNSUPPORTED);
    program.require(!model.internal.count || model.internal.count == state.data);
    model.internal.count = state.data;
  }
}

void prepare(arm_aot_model& model, Program& program, uint32_t plan) {
  program.require(!model.internal.count, ARM_AOT_UNSUPPORTED);  // The model has room for one limit.
  const uint32_t output = program.word_in(program.child(plan, schema::Plan::kOutputs), 0);
  const uint32_t value = program.table_in(plan, schema::Plan::kValues, output);
  program.require(program.byte_field(value, schema::Union::kType) == schema::kInt);
  model.internal.limit = program.integer(program.child(value, schema::Union::kValue));
  program.require(model.internal.limit <= kLargestSize);
  for (uint32_t method = 0; method < model.internal.method_count && !program.status; ++method) {
    program.open_method(method);
    find_count(model, program, program.text(program.child(plan, schema::Plan::kName)));
  }
  program.require(model.internal.count);
}

}  // namespace

ARM_AOT_KERNEL(Limit, arm_aot_limit) = {{arm_aot_kernel::kLimit, id_of(kLimitSuffix)}, prepare};

}  // namespace arm_aot
