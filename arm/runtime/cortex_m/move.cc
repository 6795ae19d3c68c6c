// What only moves data: a strided copy, which serves every layout operator, and GATHER and SCATTER.
#include "arm/runtime/cortex_m/bytes.h"

namespace arm_aot::cortex_m {
namespace {

constexpr uint32_t kMaxRank = 6;

// In bytes. A step may be zero or negative.
struct View {
  int32_t offset, steps[kMaxRank];
};

struct Copy {
  uint32_t run;              // The bytes that lie together on both sides.
  uint32_t shape[kMaxRank];  // Of the runs, innermost first.
  View to, from;
};

bool is_inside(const Copy& copy, const View& view, const Tensor& tensor) {
  int64_t low = view.offset, high = low + copy.run;
  for (uint32_t axis = 0; axis < kMaxRank; ++axis) {
    (view.steps[axis] < 0 ? low : high) += int64_t(view.steps[axis]) * (copy.shape[axis] - 1);
  }
  return low >= 0 && high <= tensor.size();
}

bool check_copy(const Layer& layer) {
  const auto& copy = layer.as<Copy>();
  uint32_t size = copy.run;
  for (uint32_t length : copy.shape) size = product(size, length);
  return size <= layer.output.size() && is_inside(copy, copy.to, layer.output) &&
         is_inside(copy, copy.from, layer.inputs[0]);
}

void gather_bytes(uint8_t* to, const uint8_t* from, uint32_t count, int32_t step) {
#if ARM_AOT_HELIUM
  uint32_t zero = 0;
  asm volatile(R"(
    vidup.u32 q1, %[zero], #1
    vmul.i32 q1, q1, %[step]
    dlstp.32 lr, %[count]
1:  vldrb.u32 q0, [%[from], q1]
    add %[from], %[from], %[step], lsl #2
    vstrb.32 q0, [%[to]], #4
    letp lr, 1b
  )"
               : [to] "+&l"(to), [from] "+&r"(from), [zero] "+&Te"(zero)
               : [step] "r"(step), [count] "r"(count)
               : "lr", "q0", "q1", "memory");
#else
  for (uint8_t* const last = to + count - 1; *to = *from, to != last; ++to) from += step;
#endif
}

void copy_axis(const Copy& copy, uint32_t axis, uint8_t* to, const uint8_t* from) {
  const int32_t to_step = copy.to.steps[axis], from_step = copy.from.steps[axis], length = copy.shape[axis];
  if (axis > 0) {
    for (int32_t i = 0; i < length; ++i) copy_axis(copy, axis - 1, to + i * to_step, from + i * from_step);
  } else if (copy.run == 1 && to_step == 1) {  // Most transposes of int8.
    gather_bytes(to, from, length, from_step);
  } else {
    copy_rows(to, from, copy.run, length, to_step, from_step);
  }
}

Status run_copy(const Layer& layer) {
  const auto& copy = layer.as<Copy>();
  copy_axis(copy, kMaxRank - 1, layer.output.data + copy.to.offset, layer.inputs[0].data + copy.from.offset);
  return ARM_AOT_OK;
}

// Inputs: the rows to read, and the indices. For a SCATTER, an earlier layer has filled the output.
struct Indexed {
  uint32_t batches, table_rows, indices, row_size;
};

template <bool kScatter>
bool check_indexed(const Layer& layer) {
  const auto& [batches, table_rows, indices, row_size] = layer.as<Indexed>();
  const Tensor &table = kScatter ? layer.output : layer.inputs[0], &rows = kScatter ? layer.inputs[0] : layer.output;
  return table.size() == product(batches, table_rows, row_size) && rows.size() == product(batches, indices, row_size) &&
         layer.inputs[1].is(Type::kInt32, product(batches, indices));
}

template <bool kScatter>
Status run_indexed(const Layer& layer) {
  const auto& [batches, table_rows, indices, row_size] = layer.as<Indexed>();
  for (uint32_t i = 0; i < batches * indices; ++i) {
    const uint32_t index = layer.inputs[1].as<uint32_t>()[i];
    if (index >= table_rows) return ARM_AOT_BAD_INPUT;
    const uint32_t entry = i / indices * table_rows + index;
    copy_rows(layer.output.data + (kScatter ? entry : i) * row_size,
              layer.inputs[0].data + (kScatter ? i : entry) * row_size, row_size);
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(copy, Copy, check_copy, run_copy);
ARM_AOT_LAYER(gather, Indexed, check_indexed<false>, run_indexed<false>);
ARM_AOT_LAYER(scatter, Indexed, check_indexed<true>, run_indexed<true>);

}  // namespace arm_aot::cortex_m
