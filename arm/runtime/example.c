/* Firmware for the model of `arm-aot ... --header model.h`. */
#include "arm/runtime/arm_aot.h"
#include "model.h"

static uint8_t arena[MODEL_ARENA_SIZE] __attribute__((aligned(MODEL_ARENA_ALIGNMENT)));
static const arm_aot_kernel* const kernels[] = MODEL_KERNELS;

int arm_aot_main(void) {
  const arm_aot_config config = {
      .file = model_pte, .file_size = MODEL_PTE_SIZE, .arena = arena, .arena_size = sizeof arena, .kernels = kernels};
  arm_aot_model model;
  arm_aot_tensor input, output;
  arm_aot_status status = arm_aot_load(&model, &config);
  if (status == ARM_AOT_OK) status = arm_aot_input(&model, 0, &input);
  if (status == ARM_AOT_OK) status = arm_aot_output(&model, 0, &output);
  if (status != ARM_AOT_OK) return status;

  MODEL_INPUT0_TYPE* samples = input.data;
  for (int i = 0; i < MODEL_INPUT0_ELEMENTS; ++i) samples[i] = 0; /* Your data, in the order of input.dim_order. */
  return arm_aot_run(&model);                                     /* The result is at output.data. */
}
