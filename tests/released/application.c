/* A C99 application that was written against version 0.1.0 of the C API and of the model's header. */
#include <string.h>

#include "arm/runtime/arm_aot.h"
#include "arm/runtime/runner/all_kernels.h"
#include "testdata/m55_int8.h"

#define TRY(call)                            \
  do {                                       \
    const arm_aot_status status = (call);    \
    if (status != ARM_AOT_OK) return status; \
  } while (0)

static arm_aot_model model;
static arm_aot_tensor input, output;

static arm_aot_status load(const arm_aot_config* config) {
  TRY(arm_aot_load(&model, config));
  if (model.input_count != 1 || model.output_count != 1) return ARM_AOT_BAD_ARGUMENT;
  TRY(arm_aot_input(&model, 0, &input));
  return arm_aot_output(&model, 0, &output);
}

arm_aot_status load_from_header(void) {
  static uint8_t arena[M55_INT8_ARENA_SIZE] __attribute__((aligned(M55_INT8_ARENA_ALIGNMENT)));
  static const arm_aot_kernel* const kernels[] = M55_INT8_KERNELS;
  const arm_aot_config config = {.file = m55_int8_pte,
                                 .file_size = M55_INT8_PTE_SIZE,
                                 .arena = arena,
                                 .arena_size = sizeof arena,
                                 .kernels = kernels};
  TRY(load(&config));
  const int agrees = input.dtype == ARM_AOT_INT8 && input.bytes == M55_INT8_INPUT0_SIZE &&
                     input.rank == M55_INT8_INPUT0_RANK && input.shape[2] == 6 && input.dim_order[2] == 2 &&
                     output.scale == M55_INT8_OUTPUT0_SCALE && output.zero_point == M55_INT8_OUTPUT0_ZERO_POINT;
  return agrees ? ARM_AOT_OK : ARM_AOT_CORRUPT;
}

arm_aot_status load_file(const char* bytes, int size) {
  static uint8_t file[1 << 16] __attribute__((aligned(ARM_AOT_FILE_ALIGNMENT)));
  static uint8_t arena[1 << 16] __attribute__((aligned(ARM_AOT_ARENA_ALIGNMENT)));
  static uint8_t fast_scratch[1 << 19] __attribute__((aligned(ARM_AOT_ARENA_ALIGNMENT)));
  const arm_aot_config config = {.file = memcpy(file, bytes, size),
                                 .file_size = size,
                                 .arena = arena,
                                 .arena_size = sizeof arena,
                                 .kernels = arm_aot_all_kernels,
                                 .fast_scratch = fast_scratch,
                                 .fast_scratch_size = sizeof fast_scratch};
  return load(&config);
}

/* Runs from the first state. The inputs of the calls lie one after the other, and so do their outputs. */
arm_aot_status run(int calls, const char* inputs, char* outputs) {
  for (int call = 0; call < calls; ++call) {
    memcpy(input.data, inputs + call * input.bytes, input.bytes);
    TRY(arm_aot_run(&model));
    memcpy(outputs + call * output.bytes, output.data, output.bytes);
  }
  return arm_aot_reset(&model);
}

arm_aot_status self_test(void) { return model.test_count == 1 ? arm_aot_self_test(&model, 0, 0) : ARM_AOT_BAD_ARGUMENT; }
