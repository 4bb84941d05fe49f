// Float vectors as wide as the instruction set, on the vector extensions of GCC and Clang.
#pragma once

#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// Defining OWINCA_LANES runs one instruction set's geometry on another's hardware, for tests.
#ifndef OWINCA_LANES
#if defined(__AVX512F__)
#define OWINCA_LANES 16
#elif defined(__AVX2__)
#define OWINCA_LANES 8
#else
#define OWINCA_LANES 4
#endif
#endif

namespace owinca {
namespace {

constexpr int LANES = OWINCA_LANES;

template <class T>
struct Lanes {
  typedef T type __attribute__((vector_size(LANES * sizeof(T))));
};
using Vec = Lanes<float>::type;
using Ints = Lanes<int32_t>::type;
using Bits = Lanes<uint32_t>::type;

ALWAYS_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
ALWAYS_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
ALWAYS_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
ALWAYS_INLINE Index round_up(Index a, Index unit = LANES) { return ceil_div(a, unit) * unit; }

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

// b where either is NaN. GCC does not find the one instruction for this by itself.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);  // the unmasked form draws false warnings from GCC 12
#elif defined(__AVX2__) && OWINCA_LANES == 8
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

ALWAYS_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

ALWAYS_INLINE Ints first_lanes(Index count) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
  return lanes < int32_t(min(count, LANES));
}

ALWAYS_INLINE Vec load(const float* from) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  return *reinterpret_cast<const Unaligned*>(from);
}

ALWAYS_INLINE void store(float* to, Vec x) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// Otherwise GCC repeats the load in every multiplication that uses the value.
ALWAYS_INLINE Vec in_register(Vec x) {
#if (defined(__AVX2__) && OWINCA_LANES == 8) || defined(__AVX512F__)
  asm("" : "+v"(x));
#endif
  return x;
}

ALWAYS_INLINE Vec sqrt(Vec x) {
  Vec root;
  for (int lane = 0; lane < LANES; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return root;
}

// Lane i of the result is lane Pattern::at(i) of a followed by b.
template <class Pattern, int... I>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::at(I)...});
#endif
}

template <class Pattern>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int MASK>
struct Xor {
  static constexpr int at(int i) { return i ^ MASK; }
};
template <int FIRST>
struct EveryOther {
  static constexpr int at(int i) { return 2 * i + FIRST; }
};
template <int HALF>
struct Interleave {
  static constexpr int at(int i) { return HALF * LANES / 2 + i / 2 + i % 2 * LANES; }
};
template <int STEP, int HALF>
struct Butterfly {
  static constexpr int at(int i) { return (i & STEP ? LANES + i - STEP : i) + HALF * STEP; }
};

ALWAYS_INLINE Vec reverse(Vec x) { return shuffle<Xor<LANES - 1>>(x, x); }

template <int STEP = LANES / 2>
ALWAYS_INLINE float sum(Vec x) {
  if constexpr (STEP == 0) return x[0];
  else return sum<STEP / 2>(x + shuffle<Xor<STEP>>(x, x));
}

template <int STEP = LANES / 2>
ALWAYS_INLINE void transpose_square(Vec (&rows)[LANES]) {
  UNROLL for (int i = 0; i < LANES; ++i) {
    if (i & STEP) continue;
    const Vec a = rows[i], b = rows[i | STEP];
    rows[i] = shuffle<Butterfly<STEP, 0>>(a, b);
    rows[i | STEP] = shuffle<Butterfly<STEP, 1>>(a, b);
  }
  if constexpr (STEP > 1) transpose_square<STEP / 2>(rows);
}

constexpr float LOG2_E = 1.44269504f;

// 2^x in place for x <= 0, to 2e-7. It gives zero below -126.5, and keeps NaN. Several vectors advance in
// step, because one's chain of operations is too long for the processor to overlap with the next.
template <int N>
ALWAYS_INLINE void exp2(Vec (&x)[N]) {
  constexpr float ROUNDER = 12582912.f + 127;  // adding it leaves the biased exponent in the low bits
  constexpr float TERMS[] = {0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
  Vec rounded[N], power[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = max(splat(-127), x[i]), rounded[i] = x[i] + ROUNDER;
  UNROLL for (int i = 0; i < N; ++i) x[i] -= rounded[i] - ROUNDER, power[i] = splat(0.00132647274f);
  UNROLL for (float term : TERMS)
    UNROLL for (int i = 0; i < N; ++i) power[i] = in_register(power[i] * x[i] + term);
  UNROLL for (int i = 0; i < N; ++i) x[i] = power[i] * (Vec)((Bits)rounded[i] << 23);
}

ALWAYS_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2(one);
  return one[0];
}

// In place, on N vectors.
template <int N>
ALWAYS_INLINE void sigmoid(float* values) {
  Vec decay[N];
  UNROLL for (int i = 0; i < N; ++i) decay[i] = abs(load(values + i * LANES)) * -LOG2_E;
  exp2(decay);
  UNROLL for (int i = 0; i < N; ++i, values += LANES)
      store(values, (load(values) < 0 ? decay[i] : splat(1)) / (1 + decay[i]));
}

// GELU(x) * x and its derivative. The normal tail is Abramowitz and Stegun's 26.2.17, good to 8e-8.
struct GeluGate {
  Vec value, slope;
  ALWAYS_INLINE explicit GeluGate(Vec x) {
    const Vec density = 0.39894228f * exp2(x * x * (-0.5f * LOG2_E)), t = 1 / (1 + 0.2316419f * abs(x));
    const Vec tail =
        density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const Vec gelu = x * (x < 0 ? tail : 1 - tail);
    value = gelu * x;
    slope = 2 * gelu + x * (x * density);
  }
};

template <class Task>
void parallel(int threads, Index count, Index scratch_floats, const Task& task) {
  const auto call = [](const void* context, Index index, float* scratch) {
    (*static_cast<const Task*>(context))(index, scratch);
  };
  run_tasks(threads, count, scratch_floats, call, &task);
}

}  // namespace
}  // namespace owinca
