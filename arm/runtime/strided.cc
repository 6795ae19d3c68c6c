#include "arm/runtime/strided.h"

namespace arm_aot {
namespace {

bool is_integer(uint32_t dtype) { return dtype <= ARM_AOT_INT64 || dtype == ARM_AOT_BOOL; }

}  // namespace

Walk::Walk(const Tensor& source, const Tensor& destination)
    : data_(static_cast<const uint8_t*>(source.data)), rank_(source.rank) {
  for (uint32_t i = 0; i < rank_; ++i) {
    const uint32_t axis = destination.dim_order[rank_ - 1 - i], extent = source.shape[axis];
    uint32_t stride = element_size(source.dtype);
    for (uint32_t j = rank_ - 1; source.dim_order[j] != axis; --j) stride *= source.shape[source.dim_order[j]];
    axes_[i] = {extent, stride, extent};
  }
}

const uint8_t* Walk::next() {
  const uint8_t* current = data_ + offset_;
  for (Axis* axis = axes_; axis != axes_ + rank_; ++axis) {
    offset_ += axis->stride;
    if (--axis->left) break;
    axis->left = axis->extent;
    offset_ -= axis->stride * axis->extent;
  }
  return current;
}

bool same_shape(const Tensor& left, const Tensor& right) {
  return left.rank == right.rank && (!left.rank || !__builtin_memcmp(left.shape, right.shape, 4 * left.rank));
}

bool can_convert(uint32_t from, uint32_t to) {
  return from == to || (is_integer(from) && (is_integer(to) || (to == ARM_AOT_FLOAT32 && from != ARM_AOT_INT64)));
}

void convert(const Tensor& from, const Tensor& to) {
  if (from.dtype == to.dtype && (!to.rank || !__builtin_memcmp(from.dim_order, to.dim_order, to.rank))) {
    __builtin_memmove(to.data, from.data, to.bytes);
    return;
  }
  Walk walk(from, to);
  const uint32_t size = element_size(to.dtype);
  for (uint8_t *at = static_cast<uint8_t*>(to.data), *end = at + to.bytes; at != end; at += size) {
    const uint8_t* source = walk.next();
    if (from.dtype == to.dtype) {
      for (uint32_t i = 0; i < size; ++i) at[i] = source[i];
    } else if (const int64_t value = read_integer(source, from.dtype); to.dtype == ARM_AOT_FLOAT32) {
      store<float>(at, int32_t(value));
    } else {
      write_integer(at, to.dtype, value);
    }
  }
}

int64_t read_integer(const void* from, uint32_t dtype) {
  if (dtype == ARM_AOT_INT8) return load<int8_t>(from);
  if (dtype == ARM_AOT_INT16) return load<int16_t>(from);
  if (dtype == ARM_AOT_INT32) return load<int32_t>(from);
  if (dtype == ARM_AOT_INT64) return load<int64_t>(from);
  return load<uint8_t>(from);
}

void write_integer(void* to, uint32_t dtype, int64_t value) {
  if (dtype <= ARM_AOT_INT8) return store<uint8_t>(to, value);
  if (dtype == ARM_AOT_INT16) return store<uint16_t>(to, value);
  if (dtype == ARM_AOT_INT32) return store<uint32_t>(to, value);
  if (dtype == ARM_AOT_INT64) return store<int64_t>(to, value);
  store<uint8_t>(to, value != 0);
}

}  // namespace arm_aot
