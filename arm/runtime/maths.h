// Functions of one float, to within a few units in the last place. The runtime links no maths library.
#pragma once

#include <stdint.h>

namespace arm_aot::maths {

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");

float to_float(int64_t value);
int64_t to_integer(float value);  // Towards zero. What does not fit gives the least integer.

float trunc(float x);
float floor(float x);
float fmod(float x, float y);
float sqrt(float x);
float exp(float x);
float log(float x);
float pow(float x, float y);
float tanh(float x);
float erf(float x);
float sin(float x);
float cos(float x);

}  // namespace arm_aot::maths
