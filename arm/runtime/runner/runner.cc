// Loads one model. Under arm-run it serves inferences; by hand it runs a .bpte's tests, or one inference on zeros.
#include "arm/runtime/runner/runner.h"

#include "arm/runtime/boards/board.h"
#include "arm/runtime/runner/link.h"

// A .bpte expects what its quantized program gives, so these only allow for a float's last bits.
#ifndef ARM_AOT_RTOL
#define ARM_AOT_RTOL 1e-5f
#endif
#ifndef ARM_AOT_ATOL
#define ARM_AOT_ATOL 1e-7f
#endif

namespace {

namespace link = arm_aot::link;

void print(const char* before, uint64_t number, const char* after) {
  char digits[21], *first = digits + 20;
  *first = 0;
  do *--first = '0' + number % 10;
  while (number /= 10);
  arm_aot_board_print(before);
  arm_aot_board_print(first);
  arm_aot_board_print(after);
}

void send_layer(void* user, uint32_t step, uint32_t layer) {
  auto& start = *static_cast<uint64_t*>(user);
  const uint64_t ticks = arm_aot_board_ticks() - start;
  link::send_word(link::kLayer);
  link::send_word(step);
  link::send_word(layer);
  link::send_ticks(ticks);
  start = arm_aot_board_ticks();
}

arm_aot_status timed_run(arm_aot_model& model, bool profile, uint64_t& ticks) {
  model.config.profiler = profile ? send_layer : nullptr;
  model.config.profiler_user = &ticks;
  ticks = arm_aot_board_ticks();
  const arm_aot_status status = arm_aot_run(&model);
  ticks = arm_aot_board_ticks() - ticks;
  return status;
}

void send_methods(const arm_aot_model& model) {
  for (uint32_t i = 0; const char* name = arm_aot_method_name(&model, i); ++i) {
    size_t length = 0;
    while (name[length]) ++length;
    link::send_word(link::kMethod);
    link::send_block(name, length);
  }
}

// Until an inference fails for another cause than a full cache, or the host ends the program.
arm_aot_status serve(arm_aot_model& model) {
  send_methods(model);
  for (;;) {
    link::send_word(link::kReady);
    const uint32_t request = link::receive_word();
    if (request == link::kReset) {
      arm_aot_reset(&model);
      continue;
    }
    link::require(!arm_aot_select_method(&model, arm_aot_method_name(&model, link::receive_word())));
    link::require(link::receive_word() == model.input_count);
    arm_aot_tensor tensor;
    for (uint32_t i = 0; !arm_aot_input(&model, i, &tensor); ++i) link::receive_block(tensor.data, tensor.bytes);
    uint64_t ticks;
    const arm_aot_status status = timed_run(model, request == link::kProfile, ticks);
    if (status == ARM_AOT_CACHE_FULL) {  // The state is kept, since a method may empty the cache.
      link::send_word(link::kCacheFull);
      link::send_word(model.internal.limit);
      continue;
    }
    if (status) return status;
    link::send_word(link::kOutputs);
    link::send_ticks(request == link::kProfile ? 0 : ticks);
    link::send_word(model.output_count);
    for (uint32_t i = 0; !arm_aot_output(&model, i, &tensor); ++i) link::send_block(tensor.data, tensor.bytes);
  }
}

arm_aot_status run(arm_aot_model& model) {
  print("Arena: ", model.arena_needed, " bytes\n");
  if (model.test_count) {
    if (const arm_aot_status status = arm_aot_self_test(&model, ARM_AOT_RTOL, ARM_AOT_ATOL)) return status;
    print("Self-test: ", model.test_count, " passed\n");
  }
  if (link::is_open()) return serve(model);
  uint64_t ticks;
  const arm_aot_status status = timed_run(model, false, ticks);
  if (!status) print("Inference: ", ticks, " ticks\n");
  return status;
}

}  // namespace

int arm_aot_main() {
  arm_aot_config config = {};
  arm_aot_runner_configure(&config);
  arm_aot_model model;
  const arm_aot_status loaded = arm_aot_load(&model, &config), status = loaded ? loaded : run(model);
  if (!status) return 0;
  print("Error ", status, ": ");
  arm_aot_board_print(arm_aot_status_text(status));
  if (status == ARM_AOT_MISSING_KERNEL) arm_aot_board_print(": "), arm_aot_board_print(model.missing);
  if (status == ARM_AOT_ARENA_TOO_SMALL) print(": it needs ", model.arena_needed, " bytes");
  arm_aot_board_print("\n");
  return loaded ? 2 : 1;
}
