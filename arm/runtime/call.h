// What an ATen kernel sees of its instruction. operators.h lists the kernels, and says how their arguments are read.
#pragma once

#include "arm/runtime/operators.h"
#include "arm/runtime/program.h"

namespace arm_aot::aten {

constexpr uint32_t kMaxAxes = 8, kMaxArrays = 6;
constexpr int32_t kNone = INT32_MIN;

// A row-major tensor with at least one element, or a scalar. An absent one has no data.
struct Array {
  void* data;
  const int32_t* shape;
  uint32_t rank, dtype;

  uint32_t operator[](uint32_t axis) const { return axis < rank ? shape[axis] : 1; }
  uint32_t count(uint32_t first_axis = 0, uint32_t end_axis = kMaxAxes) const;
  uint32_t axis(int32_t dim) const;  // kMaxAxes if there is no such axis. A scalar counts as a vector.
  bool is_real() const { return dtype == ARM_AOT_FLOAT32 || dtype == ARM_AOT_FLOAT64; }
  float* floats() const { return static_cast<float*>(data); }
  uint8_t* at(uint32_t index) const { return static_cast<uint8_t*>(data) + index * element_size(dtype); }

  float real(uint32_t index) const;
  int64_t integer(uint32_t index) const;
  void set_real(uint32_t index, float value) const;  // These convert as a cast does.
  void set_integer(uint32_t index, int64_t value) const;
};

// It takes the place of the step's Operands.
struct [[gnu::may_alias]] Call {
  void* data[kMaxArrays];
  const int32_t* shapes[kMaxArrays];
  struct {
    uint8_t dtype : 4, rank : 4;
  } types[kMaxArrays];
  uint8_t array_count;
  bool is_trial;  // At load. A kernel then only says whether it would stay inside its arrays, whatever they hold.
  int32_t numbers[10];

  Array operator[](uint32_t index) const { return {data[index], shapes[index], types[index].rank, types[index].dtype}; }
  Array last() const { return (*this)[array_count - 1]; }
};
static_assert(sizeof(Call) == sizeof(Operands));

inline Status verdict(bool is_sound) { return is_sound ? ARM_AOT_OK : ARM_AOT_CORRUPT; }

#define ARM_AOT_DECLARE(symbol, name, signature, kernel) Status kernel(const Call& call);
ARM_AOT_ATEN_OPERATORS(ARM_AOT_DECLARE)
#undef ARM_AOT_DECLARE

}  // namespace arm_aot::aten
