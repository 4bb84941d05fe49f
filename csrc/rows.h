// Reads and writes rows of any dtype as float vectors, so that each kernel is written for floats alone.
#pragma once

#include "simd.h"

namespace owinca {
namespace {

using Shorts = Lanes<uint16_t>::type;

// GCC 12 converts half a vector at a time.
ALWAYS_INLINE Bits widen(Shorts x) {
#if defined(__AVX512F__) && OWINCA_LANES == 16
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

ALWAYS_INLINE Shorts narrow(Bits x) {
#if defined(__AVX512F__) && OWINCA_LANES == 16
  return (Shorts)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)x);
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

ALWAYS_INLINE Vec from_float16(Bits half) {
  const Bits shifted = (half & 0x7fff) << 13, exponent = shifted & 0x0f800000;
  const Bits normal = shifted + (112u << 23), special = shifted + (224u << 23);
  const Bits subnormal = (Bits)((Vec)(shifted + (113u << 23)) - 0x1p-14f);
  return (Vec)((exponent == 0 ? subnormal : exponent == 0x0f800000 ? special : normal) | (half & 0x8000) << 16);
}

// Both narrowings round to nearest, ties to even.
ALWAYS_INLINE Bits to_float16(Vec x) {
  const Vec size = abs(x);
  const Bits bits = (Bits)size, infinite = Bits{} + 0x7c00;
  const Bits normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)(size + 0.5f) - (126u << 23);
  const Bits finite = size < 0x1p-14f ? subnormal : normal;
  return (size < 65536.f ? finite : x != x ? infinite | 0x200 : infinite) | ((Bits)x >> 16 & 0x8000);
}

ALWAYS_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return x != x ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Packed>
ALWAYS_INLINE Packed read_lanes(const char* from, Index count) {
  Packed lanes{};
  if (count >= LANES) memcpy(&lanes, from, sizeof lanes);
#if defined(__AVX512F__) && OWINCA_LANES == 16
  else if constexpr (sizeof lanes == 32) lanes = (Packed)_mm256_maskz_loadu_epi16((1 << count) - 1, from);
#endif
  else memcpy(&lanes, from, count * (sizeof lanes / LANES));
  return lanes;
}

template <class Packed>
ALWAYS_INLINE void write_lanes(char* to, Packed lanes, Index count) {
  if (count >= LANES) memcpy(to, &lanes, sizeof lanes);
#if defined(__AVX512F__) && OWINCA_LANES == 16
  else if constexpr (sizeof lanes == 32) _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)lanes);
  else if constexpr (sizeof lanes == 64) _mm512_mask_storeu_ps(to, (1 << count) - 1, (__m512)lanes);
#endif
  else memcpy(to, &lanes, count * (sizeof lanes / LANES));
}

// Elements that follow each other in memory.
struct Row {
  char* data;
  Dtype dtype;

  ALWAYS_INLINE Row operator+(Index offset) const {
    return {data + offset * (dtype == Dtype::float32 ? 4 : dtype == Dtype::int8 ? 1 : 2), dtype};
  }
  ALWAYS_INLINE float* floats() const { return reinterpret_cast<float*>(data); }

  // Up to `count` elements from `at`. The other lanes are zero, and no memory past them is touched.
  ALWAYS_INLINE Vec get(Index at, Index count) const {
    if (__builtin_expect(dtype == Dtype::float32 && count >= LANES, 1)) return load(floats() + at);
    if (dtype == Dtype::bfloat16 && count >= LANES) return (Vec)(widen(read_lanes<Shorts>(data + 2 * at, LANES)) << 16);
    return count > 0 ? convert_in(*this + at, count) : Vec{};
  }
  ALWAYS_INLINE void put(Index at, Vec x, Index count) const {
    if (__builtin_expect(dtype == Dtype::float32 && count >= LANES, 1)) store(floats() + at, x);
    else if (dtype == Dtype::bfloat16 && count >= LANES) write_lanes(data + 2 * at, narrow(to_bfloat16(x)), LANES);
    else if (count > 0) convert_out(*this + at, x, count);
  }

  // Whole vectors: `to` is padded with zeros.
  ALWAYS_INLINE void read(Index count, float* to) const {
    for (Index i = 0; i < count; i += LANES) store(to + i, get(i, count - i));
  }
  ALWAYS_INLINE void write(Index count, const float* from) const {
    for (Index i = 0; i < count; i += LANES) put(i, load(from + i), count - i);
  }

  static __attribute__((noinline)) Vec convert_in(Row from, Index count) {
    if (from.dtype == Dtype::float32) {
#if defined(__AVX512F__) && OWINCA_LANES == 16
      return _mm512_maskz_loadu_ps((1 << count) - 1, from.data);
#elif defined(__AVX2__) && OWINCA_LANES == 8
      return _mm256_maskload_ps(from.floats(), (__m256i)first_lanes(count));
#else
      return read_lanes<Vec>(from.data, count);
#endif
    }
    const Bits half = widen(read_lanes<Shorts>(from.data, count));
    return from.dtype == Dtype::bfloat16 ? (Vec)(half << 16) : from_float16(half);
  }
  static __attribute__((noinline)) void convert_out(Row to, Vec x, Index count) {
    if (to.dtype == Dtype::float32) return write_lanes(to.data, x, count);
    const Bits half = to.dtype == Dtype::bfloat16 ? to_bfloat16(x) : to_float16(x);
    write_lanes(to.data, narrow(half), count);
  }
};

ALWAYS_INLINE Row row(const Array& a, Index i, Index j = 0, Index k = 0) {
  return Row{a.data, a.dtype} + (i * a.stride[0] + j * a.stride[1] + k * a.stride[2]);
}

ALWAYS_INLINE void prefetch(Row at) { __builtin_prefetch(at.data); }

// to[i] = from[last - i] for i < count. It may write a vector's worth of other values past them.
ALWAYS_INLINE void read_backwards(Row from, Index last, Index count, float* to) {
  Index i = 0;
  for (; i < count && last - i >= LANES - 1; i += LANES) store(to + i, reverse(from.get(last - i - LANES + 1, LANES)));
  if (i >= count) return;
  const Vec first = from.get(0, last - i + 1);
  for (; i < count; ++i) to[i] = first[last - i];
}

// Hands out consecutive pieces of a thread's scratch.
struct Scratch {
  float* next;
  float* take(Index floats) {
    next += floats;
    return next - floats;
  }
};

}  // namespace
}  // namespace owinca
