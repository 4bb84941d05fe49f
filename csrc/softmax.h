// The small steps between channel attention's long passes. A task takes one head. channel/torch_backend.py
// says what they compute.
//
// Sums are [B * heads, S, c, c or 2c], as `gram` writes them: a row's imaginary parts follow its real ones.
// Complex matrices are [B, heads, c, 2c] and interleaved, as torch keeps them.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

inline float sum_of_parts(const Array& sums, Index task, Index i, Index j) {
  float total = 0;
  for (Index part = 0; part < sums.size[1]; ++part) total += row(sums, task, part, i).floats()[j];
  return total;
}

inline float inverse_length(float norm, float eps) { return 1 / (norm < eps ? eps : norm); }

void softmax_map(int threads, Array products, Array squares, Array temperature, float eps, Array weights, Array cosines,
                 Array norms) {
  const Index heads = weights.size[1], c = weights.size[2], parts = weights.size[3] / c;
  parallel(threads, products.size[0], 0, [&](Index task, float*) {
    const Index image = task / heads, head = task % heads;
    float *const q_norm = row(norms, image, head, 0).floats(), *const k_norm = row(norms, image, head, 1).floats();
    for (Index i = 0; i < c; ++i) {
      q_norm[i] = __builtin_sqrtf(sum_of_parts(squares, task, 0, i));
      k_norm[i] = __builtin_sqrtf(sum_of_parts(squares, task, 1, i));
    }
    const float scale = *row(temperature, head).floats();
    for (Index i = 0; i < c; ++i)
      for (Index part = 0; part < parts; ++part) {
        float* const cosine = row(cosines, image, head, i).floats() + part;
        float* const weight = row(weights, image, head, i).floats() + part;
        float highest = -__builtin_inff(), total = 0;
        for (Index j = 0; j < c; ++j) {
          cosine[j * parts] = sum_of_parts(products, task, i, part * c + j) * inverse_length(q_norm[i], eps) *
                              inverse_length(k_norm[j], eps);
          weight[j * parts] = cosine[j * parts] * scale;
          if (weight[j * parts] > highest) highest = weight[j * parts];
        }
        for (Index j = 0; j < c; ++j) total += weight[j * parts] = __builtin_expf(weight[j * parts] - highest);
        for (Index j = 0; j < c; ++j) weight[j * parts] /= total;
      }
  });
}

void softmax_map_backward(int threads, Array grad, Array weights, Array cosines, Array norms, Array temperature,
                          float eps, Array product_grad, Array factors, Array temperature_grad) {
  const Index heads = weights.size[1], c = weights.size[2], parts = weights.size[3] / c;
  parallel(threads, grad.size[0], c, [&](Index task, float* slope) {
    const Index image = task / heads, head = task % heads;
    const float *q_norm = row(norms, image, head, 0).floats(), *k_norm = row(norms, image, head, 1).floats();
    float *const by_row = row(factors, image, head, 0).floats(), *const by_column = row(factors, image, head, 1).floats();
    for (float* sums : {by_row, by_column}) memset(sums, 0, c * sizeof(float));
    const float scale = *row(temperature, head).floats();
    for (Index i = 0; i < c; ++i)
      for (Index part = 0; part < parts; ++part) {
        const float* weight = row(weights, image, head, i).floats() + part;
        const float* cosine = row(cosines, image, head, i).floats() + part;
        float* const out = row(product_grad, image, head, i).floats() + part;
        float mean = 0;
        for (Index j = 0; j < c; ++j) mean += (slope[j] = sum_of_parts(grad, task, i, part * c + j)) * weight[j * parts];
        for (Index j = 0; j < c; ++j) {
          const float score_grad = weight[j * parts] * (slope[j] - mean);
          by_row[i] += score_grad * cosine[j * parts];
          by_column[j] += score_grad * cosine[j * parts];
          out[j * parts] = score_grad * scale * inverse_length(q_norm[i], eps) * inverse_length(k_norm[j], eps);
        }
      }
    float total = 0;
    for (Index i = 0; i < c; ++i) {
      total += by_row[i];
      by_row[i] *= q_norm[i] < eps ? 0 : -scale / q_norm[i] / q_norm[i];
      by_column[i] *= k_norm[i] < eps ? 0 : -scale / k_norm[i] / k_norm[i];
    }
    *row(temperature_grad, image, head).floats() = total;
  });
}

}  // namespace
}  // namespace owinca
