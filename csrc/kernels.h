// The interface between the binding and the kernels, which are compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <type_traits>

namespace owinca {

using Index = int64_t;

// Long axes are staged in cache this many elements at a time.
constexpr Index TILE = 256;

enum class Dtype { float32, bfloat16, float16, int8 };

// A tensor whose last axis has stride 1. Strides count elements, and an absent tensor has no data.
struct Array {
  char* data;
  Dtype dtype;
  Index size[4];
  Index stride[4];
};

// Window i holds cells first + i * step and the next, where they exist. See window/geometry.py.
struct Axis {
  Index size, cell, cells, first, step, windows;
};

// Everything about window attention but its tensors.
struct Windows {
  Axis down, across;
  Index heads, stride;
  float scale;  // 0 for one over the root of the head size
  bool mean;
};

// How channel attention reads an operand: as it is, conjugated, or as x[-u, -v] of a map `mirror_width` wide.
struct Reading {
  bool complex, conjugate;
  Index mirror_width;
};

enum class ConvOutput { set, add, gate, gate_backward };

// Runs task(context, index, scratch) for each index. Each thread's scratch starts as zeros, 64-byte aligned.
void run_tasks(int threads, Index count, Index scratch_floats, void (*task)(const void*, Index, float*),
               const void* context);

// Both reach a kernel as an Array. The binding copies an input that it cannot address, and refuses such an output.
struct In;
struct Out;

template <class T>
using Passed = std::conditional_t<std::is_same_v<T, In> || std::is_same_v<T, Out>, Array, T>;
template <class... Arguments>
using Kernel = void (*)(int, Passed<Arguments>...);

// Each header documents its own kernels. Every kernel's first argument is the thread count.
#define OWINCA_KERNELS(X) \
  X(window_forward, In, In, In, Out, In, In, Windows) \
  X(window_backward, In, In, In, In, Out, Out, Out, In, In, Windows) \
  X(pixel_map, In, In, In, bool, float, In, In, Out) \
  X(pixel_map_backward, In, In, In, float, In, In, Out, Out) \
  X(upsample_add, In, In, In, In, Out) \
  X(upsample_backward, In, Out) \
  X(gram, In, In, Reading, Out, Out) \
  X(softmax_map, In, In, In, float, Out, Out, Out) \
  X(softmax_map_backward, In, In, In, In, In, float, Out, Out, Out) \
  X(mix, In, In, Reading, In, In, In, Out) \
  X(mix_length, In, In, In, Out) \
  X(mix_length_backward, In, In, In, In, Out, Out, Out) \
  X(transpose, In, Out) \
  X(shift_rows, In, In, In, bool, Out, Out) \
  X(spectral_transform, In, Index, Out) \
  X(spectral_filter, In, In, In, In, Index, Out, Out) \
  X(spectral_magnitude, In, In, In, In, Index, Out) \
  X(spectral_gate_backward, In, In, In, In, In, In, Index, Out, Out) \
  X(spectral_invert, In, In, In, Index, Out) \
  X(convolve, In, In, ConvOutput, In, Out) \
  X(convolve_weight_grad, In, In, Index, Out) \
  X(batch_statistics, In, bool, In, float, float, Out, Out, Out, Out) \
  X(batch_norm, In, bool, In, In, In, bool, In, Out) \
  X(batch_norm_backward, In, In, bool, In, In, In, bool, bool, Out, Out, Out) \
  X(layer_norm, In, In, In, float, Out) \
  X(layer_norm_backward, In, In, In, float, Out, Out)

struct Kernels {
  int lanes;
#define OWINCA_DECLARE(name, ...) Kernel<__VA_ARGS__> name;
  OWINCA_KERNELS(OWINCA_DECLARE)
#undef OWINCA_DECLARE
};

extern const Kernels portable, avx2, avx512;

}  // namespace owinca
