/* Continues a prompt with the language model of `arm-aot ... --header model.h`, and prints the ids of the tokens. */
#include "arm/runtime/arm_aot.h"
#include "arm/runtime/boards/board.h"
#include "model.h"

#ifndef PROMPT
#define PROMPT 3, 4, 5 /* Ids from the model's tokenizer. Leave out its start token: a fresh program has seen it. */
#endif
#ifndef END_TOKEN
#define END_TOKEN 2
#endif
#ifndef MAX_TOKENS
#define MAX_TOKENS 16
#endif

static uint8_t arena[MODEL_ARENA_SIZE] __attribute__((aligned(MODEL_ARENA_ALIGNMENT)));
static const arm_aot_kernel* const kernels[] = MODEL_KERNELS;
static arm_aot_model model;

static arm_aot_status load(void) {
  arm_aot_config config = {
      .file = model_pte, .file_size = MODEL_PTE_SIZE, .arena = arena, .arena_size = sizeof arena, .kernels = kernels};
#if MODEL_FAST_SCRATCH_SIZE /* On a board, put this in the NPU's dedicated SRAM. */
  static uint8_t fast_scratch[MODEL_FAST_SCRATCH_SIZE] __attribute__((aligned(MODEL_ARENA_ALIGNMENT)));
  config.fast_scratch = fast_scratch;
  config.fast_scratch_size = sizeof fast_scratch;
#endif
  return arm_aot_load(&model, &config);
}

/* Runs the selected method, and gives the likeliest token to come next. */
static arm_aot_status predict(int* next) {
  arm_aot_tensor output;
  arm_aot_status status = arm_aot_run(&model);
  if (status == ARM_AOT_OK) status = arm_aot_output(&model, 0, &output);
  if (status != ARM_AOT_OK) return status;

  const MODEL_DECODE_OUTPUT0_TYPE* logits = (const MODEL_DECODE_OUTPUT0_TYPE*)output.data;
  *next = 0;
  for (int i = 1; i < MODEL_DECODE_OUTPUT0_ELEMENTS; ++i) {
    if (logits[i] > logits[*next]) *next = i;
  }
  return ARM_AOT_OK;
}

/* Adds tokens to the cache, a chunk at a time. A short chunk is padded with its last token. */
static arm_aot_status prefill(const int* tokens, int length, int* next) {
  const int size = MODEL_PREFILL_INPUT0_ELEMENTS;
  arm_aot_tensor chunk, count;
  arm_aot_status status = arm_aot_select_method(&model, "prefill");
  if (status == ARM_AOT_OK) status = arm_aot_input(&model, 0, &chunk);
  if (status == ARM_AOT_OK) status = arm_aot_input(&model, 1, &count);
  for (int start = 0; start < length && status == ARM_AOT_OK; start += size) {
    const int used = length - start < size ? length - start : size;
    for (int i = 0; i < size; ++i) ((int64_t*)chunk.data)[i] = tokens[start + (i < used ? i : used - 1)];
    *(int64_t*)count.data = used;
    status = predict(next);
  }
  return status;
}

/* Adds one token to the cache. */
static arm_aot_status decode(int token, int* next) {
  arm_aot_tensor input;
  arm_aot_status status = arm_aot_select_method(&model, "decode");
  if (status == ARM_AOT_OK) status = arm_aot_input(&model, 0, &input);
  if (status != ARM_AOT_OK) return status;

  *(int64_t*)input.data = token;
  return predict(next);
}

static void print_token(int token) {
  char text[12] = {0}, *first = text + 10;
  *first = '\n';
  do *--first = (char)('0' + token % 10);
  while (token /= 10);
  arm_aot_board_print(first);
}

int arm_aot_main(void) {
  static const int prompt[] = {PROMPT};
  int token = 0;
  arm_aot_status status = load();
  if (status == ARM_AOT_OK) status = prefill(prompt, sizeof prompt / sizeof *prompt, &token);
  for (int made = 1; status == ARM_AOT_OK && token != END_TOKEN; ++made) {
    print_token(token);
    if (made >= MAX_TOKENS) break;
    status = decode(token, &token);
  }
  if (status != ARM_AOT_OK) { /* ARM_AOT_CACHE_FULL after MODEL_CONTEXT tokens. arm_aot_reset starts a new text. */
    arm_aot_board_print(arm_aot_status_text(status));
    arm_aot_board_print("\n");
  }
  return status;
}
