#include "arm/runtime/arm_aot.h"
#include "arm/runtime/boards/board.h"
#include "trend_m4.h"

static uint8_t arena[TREND_M4_ARENA_SIZE] __attribute__((aligned(TREND_M4_ARENA_ALIGNMENT)));
static const arm_aot_kernel* const kernels[] = TREND_M4_KERNELS;

int arm_aot_main(void) {
  const arm_aot_config config = {.file = trend_m4_pte,
                                 .file_size = TREND_M4_PTE_SIZE,
                                 .arena = arena,
                                 .arena_size = sizeof arena,
                                 .kernels = kernels};
  arm_aot_model model;
  arm_aot_tensor input, output;
  if (arm_aot_load(&model, &config) || arm_aot_input(&model, 0, &input) || arm_aot_output(&model, 0, &output)) return 1;
  for (int slope = -8; slope <= 8; slope += 16) {
    for (int i = 0; i < TREND_M4_INPUT0_ELEMENTS; ++i) ((int8_t*)input.data)[i] = slope * (i - 8);
    if (arm_aot_run(&model)) return 1;
    const int8_t* scores = output.data;
    arm_aot_board_print(scores[1] > scores[0] ? "rising\n" : "falling\n");
  }
  return 0;
}
