// Operators that only move elements. The output's own shape stands for the sizes and ends among their arguments.
#include "arm/runtime/rows.h"

namespace arm_aot::aten {
namespace {

// Goes through the output in order. The input's cursor is for the kernel to set.
struct View : Rows {
  explicit View(const Call& call) : Rows(call.last()) {
    add(call.last());
    add(call[0]);
  }
  Cursor& from() { return cursors[1]; }
};

uint32_t from_end(int32_t index, uint32_t extent) { return index < 0 ? index + extent : index; }

// Between the places that the first two cursors give, of which one also moves by `step` for each index of the third.
Status move_by_index(const Call& call, Rows& rows, uint32_t indexed, uint32_t axis, bool adds = false) {
  if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
  Cursor &to = rows.cursors[0], &from = rows.cursors[1], &indices = rows.cursors[2], &table = rows.cursors[indexed];
  const uint32_t extent = table.array[axis], step = table.steps[axis], size = element_size(to.array.dtype);
  table.steps[axis] = 0;
  if (call.is_trial) {
    table.offset = (extent - 1) * step;  // No step is negative, so the last index goes furthest.
    return verdict(rows.is_sound() && to.array.dtype == from.array.dtype);
  }
  rows.start();
  do {
    for (uint32_t column = 0; column < rows.length(); ++column) {
      const uint64_t index = indices.array.integer(indices.at(column));
      if (index >= extent) return ARM_AOT_BAD_INPUT;
      uint32_t places[] = {to.at(column), from.at(column)};
      places[indexed] += index * step;
      if (adds) {
        to.array.floats()[places[0]] += from.array.floats()[places[1]];
      } else {
        __builtin_memmove(to.array.at(places[0]), from.array.at(places[1]), size);
      }
    }
  } while (rows.next());
  return ARM_AOT_OK;
}

// (self, axis, indices, source)
Status scatter_or_add(const Call& call, bool adds) {
  View whole(call);
  if (const Status status = copy(call, whole)) return status;
  Rows rows(call[1]);
  rows.add(call.last());
  rows.add(call[2]);
  rows.add(call[1]);
  return move_by_index(call, rows, 0, call.last().axis(call.numbers[0]), adds);
}

}  // namespace

Status permute(const Call& call) {
  View view(call);
  const Cursor source = view.from();
  for (uint32_t i = 0; i < view.rank; ++i) {
    const uint32_t axis = source.array.axis(call.numbers[i]);
    if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
    view.from().steps[i] = source.steps[axis];
  }
  return copy(call, view);
}

// (axis, start, step)
Status slice(const Call& call) {
  View view(call);
  const uint32_t axis = call[0].axis(call.numbers[0]);
  if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
  const int32_t start = from_end(call.numbers[1], call[0][axis]);
  view.from().offset = start > 0 ? start * view.from().steps[axis] : 0;
  view.from().steps[axis] *= call.numbers[2];
  return copy(call, view);
}

// (axis, index)
Status select(const Call& call) {
  View view(call);
  uint32_t axis = call[0].axis(call.numbers[0]), *const steps = view.from().steps;
  if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
  view.from().offset = from_end(call.numbers[1], call[0][axis]) * steps[axis];
  for (; axis + 1 < kMaxAxes; ++axis) steps[axis] = steps[axis + 1];
  return copy(call, view);
}

// (axis, step)
Status unfold(const Call& call) {
  View view(call);
  const uint32_t axis = call[0].axis(call.numbers[0]);
  if (axis == kMaxAxes || !view.rank) return ARM_AOT_CORRUPT;
  view.from().steps[view.rank - 1] = view.from().steps[axis];
  view.from().steps[axis] *= call.numbers[1];
  return copy(call, view);
}

// (steps, offset)
Status as_strided(const Call& call) {
  View view(call);
  for (uint32_t axis = 0; axis < kMaxAxes; ++axis) view.from().steps[axis] = call.numbers[axis];
  view.from().offset = call.numbers[kMaxAxes + 1] == kNone ? 0 : call.numbers[kMaxAxes + 1];
  return copy(call, view);
}

Status expand(const Call& call) {
  Rows rows(call.last());
  rows.add(call.last());
  rows.broadcast(call[0]);
  return copy(call, rows);
}

Status flip(const Call& call) {
  View view(call);
  for (int32_t i = 0; i < call.numbers[kMaxAxes]; ++i) {
    const uint32_t axis = call[0].axis(call.numbers[i]);
    if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
    view.from().offset += (view.shape[axis] - 1) * view.from().steps[axis];
    view.from().steps[axis] *= -1;
  }
  return copy(call, view);
}

Status concatenate(const Call& call) {
  const uint32_t axis = call.last().axis(call.numbers[0]);
  if (axis == kMaxAxes) return ARM_AOT_CORRUPT;
  for (uint32_t i = 0, start = 0; i + 1 < call.array_count; start += call[i++][axis]) {
    Rows rows(call[i]);
    rows.add(call.last()).offset = start * call.last().count(axis + 1);
    rows.add(call[i]);
    if (const Status status = copy(call, rows)) return status;
  }
  return ARM_AOT_OK;
}

// (input, amounts before and after from the last axis back, value)
Status pad(const Call& call) {
  const Array value = call[1], output = call.last();
  Rows rows(call[0]);
  Cursor& inside = rows.add(output);
  rows.add(call[0]);
  for (uint32_t i = 0; int32_t(2 * i) < call.numbers[kMaxAxes] && i < rows.rank; ++i) {
    inside.offset += call.numbers[2 * i] * inside.steps[rows.rank - 1 - i];
  }
  const bool is_real = value.is_real() || output.is_real();
  const float real = value.real(0);
  for (uint32_t i = call.is_trial ? 0 : output.count(); i--;) {
    is_real ? output.set_real(i, real) : output.set_integer(i, value.integer(0));
  }
  return copy(call, rows);
}

// (table, axis, indices)
Status gather(const Call& call) {
  View view(call);
  view.add(call[1]);
  return move_by_index(call, view, 1, call[0].axis(call.numbers[0]));
}

Status index_select(const Call& call) {
  View view(call);
  const uint32_t axis = call[0].axis(call.numbers[0]);
  Cursor& indices = view.add(call[1]);
  for (uint32_t other = 0; other < kMaxAxes; ++other) indices.steps[other] = other == axis;
  return move_by_index(call, view, 1, axis);
}

Status scatter(const Call& call) { return scatter_or_add(call, false); }

Status scatter_add(const Call& call) { return scatter_or_add(call, true); }

}  // namespace arm_aot::aten
