// AVG_POOL2D and MAX_POOL2D, on int8 and int16.
#include "arm/runtime/cortex_m/bytes.h"
#include "arm/runtime/cortex_m/window.h"

namespace arm_aot::cortex_m {
namespace {

struct Pool {
  Window window;
  int32_t input_zero_point, output_zero_point;
};

// The part of one window that lies in the input. Steps are in elements.
struct Area {
  int32_t rows, columns, row_step, channels;
};

// TOSA divides by multiplying with this.
struct Reciprocal {
  uint32_t count = 0, multiplier = 0, shift = 0;

  void set(uint32_t divisor) {
    if (divisor == count) return;
    count = divisor;
    for (shift = 30; 1u << (shift - 30) < count;) ++shift;
    // ((2^30 + 1) << (shift - 30)) / count by long division, which spares linking a 64-bit one.
    uint32_t remainder = (1u << 30 | 1) % count;
    multiplier = (1u << 30 | 1) / count;
    for (uint32_t bit = 30; bit < shift; ++bit) {
      multiplier *= 2, remainder *= 2;
      if (remainder >= count) remainder -= count, ++multiplier;
    }
  }
};

struct Average {
  Reciprocal reciprocal;
  uint32_t offset;  // What the input's zero points add up to, negated.
  int32_t zero_point;

  void start(const Pool& pool, const Area& area) {
    reciprocal.set(area.rows * area.columns);
    offset = -reciprocal.count * pool.input_zero_point, zero_point = pool.output_zero_point;
  }

  template <typename T>
  T finish(uint32_t sum) const {
    constexpr int32_t kMax = (1 << (8 * sizeof(T) - 1)) - 1;
    const int64_t scaled = int64_t(int32_t(sum + offset)) * int32_t(reciprocal.multiplier);
    const int32_t doubled = scaled >> (reciprocal.shift - 1);
    return clamp<int32_t>((doubled >> 1) + (doubled & 1) + zero_point, ~kMax, kMax);
  }

  template <typename T>
  T one_channel(const T* input, const Area& area) const {
    uint32_t sum = 0;
    for (int32_t y = 0; y < area.rows; ++y) {
      for (int32_t x = 0; x < area.columns; ++x) sum += input[y * area.row_step + x * area.channels];
    }
    return finish<T>(sum);
  }

  // Returns how many channels it did.
  int32_t many_channels(const int8_t* input, const Area& area, int8_t* output) const;
};

struct Maximum {
  void start(const Pool&, const Area&) {}

  template <typename T>
  T one_channel(const T* input, const Area& area) const {
    T best = *input;
    for (int32_t y = 0; y < area.rows; ++y) {
      for (int32_t x = 0; x < area.columns; ++x) best = max(best, input[y * area.row_step + x * area.channels]);
    }
    return best;
  }

  int32_t many_channels(const int8_t* input, const Area& area, int8_t* output) const;
};

#if ARM_AOT_HELIUM

// Runs `tap` at each position of the area, for `lanes` channels at a time. r0 points to the position.
#define ARM_AOT_POOL(bits, lanes, first, tap, last, ...)                                                      \
  for (int32_t c = 0; c < area.channels; c += lanes) {                                                        \
    const int8_t* row = input + c;                                                                            \
    int32_t rows = area.rows;                                                                                 \
    asm volatile("vctp." #bits " %[left]\n" first "\n1: mov r0, %[row]\n dls lr, %[columns]\n2: vpst\n" tap   \
                 "\n add r0, %[channels]\n le lr, 2b\n add %[row], %[step]\n subs %[rows], #1\n bne 1b\n"     \
                 "mov r0, %[output]\n" last                                                                   \
                 : [row] "+&r"(row), [rows] "+&r"(rows)                                                       \
                 : [left] "r"(area.channels - c), [columns] "r"(area.columns), [channels] "r"(area.channels), \
                   [step] "r"(area.row_step), [output] "r"(output + c), ##__VA_ARGS__                         \
                 : "r0", "lr", "q0", "q1", "cc", "memory");                                                   \
  }

int32_t Average::many_channels(const int8_t* input, const Area& area, int8_t* output) const {
  if (reciprocal.count >= 1 << 20) return 0;  // The sum must have room for three more bits, as in requantize.h.
  const int32_t constants[] = {int32_t(offset), int32_t(reciprocal.multiplier), 29 - int32_t(reciprocal.shift),
                               zero_point};
  ARM_AOT_POOL(32, 4, "ldr r0, [%[constants]]\n vdup.32 q0, r0", "vldrbt.s32 q1, [r0]\n vadd.i32 q0, q0, q1", R"(
    vshl.s32 q0, q0, #3
    ldr lr, [%[constants], #4]
    vdup.32 q1, lr
    vmulh.s32 q0, q0, q1
    ldr lr, [%[constants], #8]
    vrshl.s32 q0, lr
    ldr lr, [%[constants], #12]
    vadd.i32 q0, q0, lr
    vqmovnb.s16 q0, q0
    vpst
    vstrbt.32 q0, [r0]
  )",
               [constants] "r"(constants))
  return area.channels;
}

int32_t Maximum::many_channels(const int8_t* input, const Area& area, int8_t* output) const {
  ARM_AOT_POOL(8, 16, "vmov.i8 q0, #0x80", "vldrbt.8 q1, [r0]\n vmax.s8 q0, q0, q1", "vpst\n vstrbt.8 q0, [r0]")
  return area.channels;
}

#elif ARM_AOT_DSP

template <typename Tap>
[[gnu::always_inline]] inline void for_each_word(const int8_t* input, const Area& area, Tap tap) {
  const int32_t channels = area.channels, row_size = area.columns * channels;
  int32_t rows = area.rows;
  do {
    int32_t i = 0;
    do tap(load_word(input + i));
    while ((i += channels) != row_size);
  } while (--rows && (input += area.row_step));
}

int32_t Average::many_channels(const int8_t* input, const Area& area, int8_t* output) const {
  if (reciprocal.count > 256) return 0;  // Each sum has 16 bits.
  int32_t c = 0;
  for (; c + 4 <= area.channels; c += 4) {
    int32_t even = 0, odd = 0;
    for_each_word(input + c, area, [&](uint32_t word) {
      asm("sxtab16 %0, %0, %2\n sxtab16 %1, %1, %2, ror #8" : "+&r"(even), "+r"(odd) : "r"(word));
    });
    output[c] = finish<int8_t>(int16_t(even)), output[c + 1] = finish<int8_t>(int16_t(odd));
    output[c + 2] = finish<int8_t>(even >> 16), output[c + 3] = finish<int8_t>(odd >> 16);
  }
  return c;
}

int32_t Maximum::many_channels(const int8_t* input, const Area& area, int8_t* output) const {
  int32_t c = 0;
  for (; c + 4 <= area.channels; c += 4) {
    uint32_t best = 0x80808080, unused;
    for_each_word(input + c, area, [&](uint32_t word) {
      asm("ssub8 %1, %0, %2\n sel %0, %0, %2" : "+r"(best), "=&r"(unused) : "r"(word) : "cc");
    });
    store_word(output + c, best);
  }
  return c;
}

#else

int32_t Average::many_channels(const int8_t*, const Area&, int8_t*) const { return 0; }
int32_t Maximum::many_channels(const int8_t*, const Area&, int8_t*) const { return 0; }

#endif

// Whether every window holds some of the input.
bool is_never_empty(const Axis& axis) {
  return axis.dilation == 1 && axis.pad >= 0 && axis.pad < axis.kernel &&
         (axis.output - 1) * axis.stride - axis.pad < axis.input;
}

bool check(const Layer& layer) {
  const auto& pool = layer.as<Pool>();
  const Type type = layer.output.type;
  return (type == Type::kInt8 || type == Type::kInt16) && layer.inputs[0].type == type &&
         pool.window.fits(layer.inputs[0], layer.output, pool.window.channels) && is_never_empty(pool.window.y) &&
         is_never_empty(pool.window.x) && pool.output_zero_point == int8_t(pool.output_zero_point);
}

template <typename Operation>
Status run(const Layer& layer) {
  const auto& pool = layer.as<Pool>();
  const Window& window = pool.window;
  const int32_t channels = window.channels;
  Operation operation{};
  for (int32_t batch = 0, to = 0; batch < window.batches; ++batch) {
    for (int32_t y = 0; y < window.y.output; ++y) {
      const Span rows = window.y.span(y);
      for (int32_t x = 0; x < window.x.output; ++x, to += channels) {
        const Span columns = window.x.span(x);
        const Area area{rows.count, columns.count, window.x.input * channels, channels};
        const int32_t from = batch * window.image_size() + rows.start * area.row_step + columns.start * channels;
        operation.start(pool, area);
        if (layer.output.type == Type::kInt8) {
          int8_t *input = layer.inputs[0].as<int8_t>() + from, *output = layer.output.as<int8_t>() + to;
          int32_t c = operation.many_channels(input, area, output);
          for (; c < channels; ++c) output[c] = operation.one_channel(input + c, area);
        } else {
          int16_t *input = layer.inputs[0].as<int16_t>() + from, *output = layer.output.as<int16_t>() + to;
          for (int32_t c = 0; c < channels; ++c) output[c] = operation.one_channel(input + c, area);
        }
      }
    }
  }
  return ARM_AOT_OK;
}

}  // namespace

ARM_AOT_LAYER(avg_pool, Pool, check, run<Average>);
ARM_AOT_LAYER(max_pool, Pool, check, run<Maximum>);

}  // namespace arm_aot::cortex_m
