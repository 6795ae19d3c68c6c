#include "arm/runtime/cortex_m/gemm.h"

namespace arm_aot::cortex_m {

#if ARM_AOT_HELIUM

// One group of channels at a time over all the rows, so that its weights stay in the cache and its scales in q2-q4.
[[gnu::naked]] void gemm(Isa, const Gemm&, const int8_t*, uint32_t, int8_t*) {
  asm(R"(
    push {r4-r11, lr}
    vpush {d8-d13}
    ldr r4, [sp, #84]
    ldm r1, {r7-r12}              @ r7 group, r8 depth, r9 channels, r10 zero point
    vdup.32 q5, r11
    vdup.32 q6, r12
    mov r6, r9
    push {r2, r3, r4, r6}         @ rows, row count, the group's output, channels left
    rsb r11, r8, #0
    and r11, #15                  @ r11 how far a row's last load runs past it
1:  add r0, r8, r11
    add r0, r7, r0, lsl #2
    vldrw.32 q2, [r0, #16]
    vldrb.s32 q3, [r0, #32]
    vldrb.s32 q4, [r0, #36]
    vctp.32 r6
    mov r1, r2                    @ r1 activations
    mov r12, r3                   @ r12 rows left
    mov r3, r4                    @ r3 output
2:  mov r5, r7                    @ r5 weights
    ldm r5!, {r0, r2, r4, r6}
    dlstp.8 lr, r8
3:  vldrb.8 q0, [r1], #16
    .irp sum, r0, r2, r4, r6
    vldrb.8 q1, [r5], #16
    vmladava.s8 \sum, q0, q1
    .endr
    letp lr, 3b
    vmov q0[2], q0[0], r0, r4
    vmov q0[3], q0[1], r2, r6
    vshl.s32 q0, q0, q3
    vmulh.s32 q0, q0, q2
    vrshl.s32 q0, q0, q4
    vadd.i32 q0, q0, r10
    vmax.s32 q0, q0, q5
    vmin.s32 q0, q0, q6
    vpst
    vstrbt.32 q0, [r3]
    add r3, r9
    sub r1, r11
    subs r12, #1
    bne 2b
    add r7, r5, #24
    ldm sp, {r2, r3, r4, r6}
    adds r4, #4
    subs r6, #4
    strd r4, r6, [sp, #8]
    bgt 1b
    add sp, #16
    vpop {d8-d13}
    pop {r4-r11, pc}
  )");
}

#elif ARM_AOT_DSP

namespace {

// To pairs of int16: depths 0 and 2 of each row, then 1 and 3 of each, and so on.
[[gnu::naked]] void widen_three(const int8_t* /* rows */, uint32_t /* depth */, int32_t* /* to */, int32_t* /* end */) {
  asm(R"(
    push {r4-r9}
1:  .rept 2
    ldr r8, [r0, r1]
    ldr r9, [r0, r1, lsl #1]
    ldr r7, [r0], #4
    sxtb16 r4, r7
    sxtb16 r5, r8
    sxtb16 r6, r9
    sxtb16 r7, r7, ror #8
    sxtb16 r8, r8, ror #8
    sxtb16 r9, r9, ror #8
    stm r2!, {r4-r9}
    .endr
    cmp r2, r3
    bne 1b
    pop {r4-r9}
    bx lr
  )");
}

[[gnu::naked]] void widen_one(const int8_t* /* row */, int32_t* /* to */, int32_t* /* end */) {
  asm(R"(
    push {r4-r6}
1:  ldr r4, [r0], #4
    ldr r6, [r0], #4
    sxtb16 r3, r4
    sxtb16 r4, r4, ror #8
    sxtb16 r5, r6
    sxtb16 r6, r6, ror #8
    stm r1!, {r3-r6}
    cmp r1, r2
    bne 1b
    pop {r4-r6}
    bx lr
  )");
}

// Three rows by two channels fills every register: six sums, three activations, two weights and three addresses.
[[gnu::naked]] void multiply_three(const Gemm&, int8_t* /* output */, int32_t* /* end */) {
  asm(R"(
    .macro tile c0r0, c1r0, c0r1, c1r1, c0r2, c1r2
    ldr r9, [r12], #4
    ldm r11!, {r6-r8}
    sxtb16 r10, r9, ror #8
    sxtb16 r9, r9
    smlad r4, r8, r9, \c0r2
    smlad r5, r8, r10, \c1r2
    smlad r2, r7, r9, \c0r1
    smlad r3, r7, r10, \c1r1
    smlad r0, r6, r9, \c0r0
    smlad r1, r6, r10, \c1r0
    .endm
    .macro finish multiplier, row0, row1, row2
    .irp sum, \row0, \row1, \row2
    lsl \sum, r8
    smmul \sum, \sum, \multiplier
    .endr
    lsr \multiplier, r8, #16
    .irp sum, \row0, \row1, \row2
    asr \sum, \multiplier
    add \sum, r11
    ssat \sum, #8, \sum, asr #1
    .endr
    strb \row2, [r9, r10, lsl #1]
    strb \row1, [r9, r10]
    strb \row0, [r9], #1
    .endm

    push {r4-r11, lr}
    mov lr, r2
    ldr r12, [r0]                 @ r12 weights
    ldrd r2, r3, [r0, #8]
    ldr r11, [r0, #24]            @ r11 activations
    add r3, r3
    adds r3, #1
    adds r4, r1, r2
    push {r1-r4, r11}             @ output, channels, 2 * zero point + 1, the first row's end, activations
1:  ldrd r0, r1, [r12], #8
    tile r0, r1, r0, r1, r0, r1
    b 3f
2:  tile r0, r1, r2, r3, r4, r5
3:  .rept 3
    tile r0, r1, r2, r3, r4, r5
    .endr
    cmp r11, lr
    bne 2b
    ldm r12!, {r6-r8}
    ldm sp, {r9-r11}
    finish r6, r0, r2, r4
    ldrd r0, r2, [sp, #12]
    cmp r9, r0
    beq 4f
    lsr r8, #8
    finish r7, r1, r3, r5
    str r9, [sp]
    mov r11, r2
    cmp r9, r0
    bne 1b
4:  add sp, #20
    pop {r4-r11, pc}
    .purgem tile
    .purgem finish
  )");
}

[[gnu::naked]] void multiply_one(const Gemm&, int8_t* /* output */, int32_t* /* end */) {
  asm(R"(
    .macro tile activations, weights
    sxtb16 r10, \weights
    smlad r0, \activations, r10, r0
    sxtb16 r10, \weights, ror #8
    smlad r1, \activations, r10, r1
    .endm
    .macro finish multiplier, sum
    lsl \sum, r8
    smmul \sum, \sum, \multiplier
    lsr \multiplier, r8, #16
    asr \sum, \multiplier
    add \sum, r3
    ssat \sum, #8, \sum, asr #1
    strb \sum, [r2], #1
    cmp r2, r4
    .endm

    push {r4-r11, lr}
    mov lr, r2
    ldr r12, [r0]                 @ r12 weights
    ldrd r2, r3, [r0, #8]
    ldr r11, [r0, #24]            @ r11 activations
    add r3, r3
    adds r3, #1
    adds r4, r1, r2
    push {r1, r3, r4, r11}        @ output, 2 * zero point + 1, its end, activations
1:  ldrd r0, r1, [r12], #8
2:  ldm r11!, {r2-r5}
    ldm r12!, {r6-r9}
    tile r2, r6
    tile r3, r7
    tile r4, r8
    tile r5, r9
    cmp r11, lr
    bne 2b
    ldm r12!, {r6-r8}
    ldm sp, {r2, r3, r4, r11}
    finish r6, r0
    beq 3f
    lsr r8, #8
    finish r7, r1
    str r2, [sp]
    bne 1b
3:  add sp, #16
    pop {r4-r11, pc}
    .purgem finish
    .purgem tile
  )");
}

}  // namespace

void gemm(Isa, const Gemm& plan, const int8_t* rows, uint32_t row_count, int8_t* output) {
  const uint32_t words = padded_depth(Isa::kDsp, plan.depth) / 2;
  for (; row_count >= 3; row_count -= 3, rows += 3 * plan.depth, output += 3 * plan.channels) {
    widen_three(rows, plan.depth, plan.work, plan.work + 3 * words);
    multiply_three(plan, output, plan.work + 3 * words);
  }
  for (; row_count; --row_count, rows += plan.depth, output += plan.channels) {
    widen_one(rows, plan.work, plan.work + words);
    multiply_one(plan, output, plan.work + words);
  }
}

#else

namespace {

template <Isa kIsa>
constexpr uint32_t weight_index(uint32_t depth, uint32_t channel) {
  if (kIsa == Isa::kHelium) return channel * 16 + depth;
  return (kIsa == Isa::kDsp ? depth % 2 * 2 + depth / 2 : depth) * 2 + channel;
}

template <Isa kIsa>
void multiply(const Gemm& plan, const int8_t* row, int8_t* output) {
  constexpr uint32_t kChannels = group_channels(kIsa), kStep = kIsa == Isa::kHelium ? 16 : 4;
  const int8_t* const end = row + padded_depth(kIsa, plan.depth);
  const int32_t* group = plan.weights;
  for (uint32_t first = 0; first < plan.channels; first += kChannels) {
    uint32_t sums[kChannels];
#pragma GCC unroll 4
    for (uint32_t c = 0; c < kChannels; ++c) sums[c] = group[c];
    const auto* weights = reinterpret_cast<const int8_t*>(group + kChannels);
    const int8_t* x = row;
    do {
#pragma GCC unroll 4
      for (uint32_t k = 0; k < kStep; ++k) {
        if (kIsa == Isa::kHelium && x + k == row + plan.depth) break;
#pragma GCC unroll 4
        for (uint32_t c = 0; c < kChannels; ++c) sums[c] += x[k] * weights[weight_index<kIsa>(k, c)];
      }
      weights += kStep * kChannels;
    } while ((x += kStep) != end);
    const auto* scales = reinterpret_cast<const Scales<kChannels>*>(weights);
#pragma GCC unroll 4
    for (uint32_t c = 0; c < kChannels; ++c) {
      if (first + c == plan.channels) break;
      const uint32_t right = kIsa == Isa::kHelium ? ~scales->right[c] : scales->right[c];
      *output++ = requantize(sums[c], scales->multiplier[c], scales->left[c], right, plan.range);
    }
    group = reinterpret_cast<const int32_t*>(scales + 1);
  }
}

}  // namespace

void gemm([[maybe_unused]] Isa isa, const Gemm& plan, const int8_t* rows, uint32_t row_count, int8_t* output) {
  auto* multiply_row = multiply<Isa::kPortable>;
#if ARM_AOT_HOST
  if (isa != Isa::kPortable) multiply_row = isa == Isa::kDsp ? multiply<Isa::kDsp> : multiply<Isa::kHelium>;
#endif
  for (; row_count; --row_count, rows += plan.depth, output += plan.channels) multiply_row(plan, rows, output);
}

#endif

}  // namespace arm_aot::cortex_m
