// The last step of FFT attention: the length of the complex number matrix . x + bias, for a real x.
//
// x is [B, heads, c, H * W]. matrix is [B, heads, c + m, c]: c real rows, then m = c imaginary rows, or m = 1
// that all channels share. bias, if present, is [B, heads, c + m, H], with one value for each row of the map.
#pragma once

#include "channel.h"

namespace owinca {
namespace {

struct ComplexMix {
  const Array &matrix, &bias, &x;
  const Index c = x.size[2], rows = matrix.size[2], width = bias.data ? x.size[3] / bias.size[3] : TILE;

  Index imaginary(Index channel) const { return rows == c + 1 ? c : c + channel; }

  // visit(map row, first, count) for each piece of a map's row in the tile.
  template <class Visit>
  ALWAYS_INLINE void each_run(Index at, Index count, const Visit& visit) const {
    for (Index u = at / width, first = 0; first < count; ++u) {
      const Index end = min((u + 1) * width - at, count);
      visit(u, first, end - first);
      first = end;
    }
  }

  // `other` is the map whose next tile is fetched beside x's.
  void compute(const Part& part, Index at, Index count, Tile input, Tile parts, const Array& other) const {
    Lookahead ahead;
    part.look_ahead(ahead, x, at);
    part.look_ahead(ahead, other, at);
    if (!bias.data) return multiply(rows, c, count, part.matrix(matrix), input, parts, &ahead);
    for (Index i = 0; i < rows; ++i) {
      const float* values = part.of(bias, i).floats();
      each_run(at, count, [&](Index u, Index first, Index run) {
        const Vec value = splat(values[u]);
        for (Index n = 0; n < run; n += LANES) store(parts[i] + first + n, value);
      });
      store(parts[i] + count, Vec{});  // or the last vector would carry what an earlier image left there
    }
    multiply<true>(rows, c, count, part.matrix(matrix), input, parts, &ahead);
  }
};

void mix_length(int threads, Array matrix, Array bias, Array x, Array out) {
  const ComplexMix mixing{matrix, bias, x};
  const Index count_parts = ceil_div(x.size[3], PART), floats = (mixing.c + mixing.rows) * TILE_STRIDE;
  parallel(threads, x.size[0] * x.size[1] * count_parts, floats, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Part part(x, task, count_parts);
    const Tile input = take_tile(scratch, mixing.c), parts = take_tile(scratch, mixing.rows);
    part.each_tile([&](Index at, Index count) {
      mixing.compute(part, at, count, stage(part, x, {}, at, count, input), parts, out);
      for (Index i = 0; i < mixing.c; ++i) {
        const Row to = part.of(out, i) + at;
        const float *real = parts[i], *imaginary = parts[mixing.imaginary(i)];
        for (Index n = 0; n < count; n += LANES) {
          const Vec a = load(real + n), b = load(imaginary + n);
          to.put(n, sqrt(a * a + b * b), count - n);
        }
      }
    });
  });
}

// matrix_grad is [B * heads, S, c + m, c] partial sums, and bias_grad starts as zeros.
void mix_length_backward(int threads, Array grad, Array matrix, Array bias, Array x, Array matrix_grad, Array bias_grad,
                         Array x_grad) {
  const ComplexMix mixing{matrix, bias, x};
  const Index c = mixing.c, rows = mixing.rows, count_parts = matrix_grad.size[1];
  const Index floats = (c + rows + 1) * TILE_STRIDE + DotProducts::floats(rows, c);
  parallel(threads, matrix_grad.size[0] * count_parts, floats, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Part part(x, task, count_parts, mixing.width);  // whole rows, so that each bias has one owner
    const Tile input = take_tile(scratch, c), parts = take_tile(scratch, rows);
    float* const shared_grad = scratch.take(TILE_STRIDE);
    const DotProducts sums(rows, c, scratch);
    part.each_tile([&](Index at, Index count) {
      const Tile values = stage(part, x, {}, at, count, input);
      mixing.compute(part, at, count, values, parts, grad);
      const bool shared = rows == c + 1;
      if (shared) memset(shared_grad, 0, TILE * sizeof(float));
      for (Index i = 0; i < c; ++i) {
        const Row from = part.of(grad, i) + at;
        float *real = parts[i], *imaginary = parts[mixing.imaginary(i)];
        for (Index n = 0; n < count; n += LANES) {
          const Vec a = load(real + n), b = load(imaginary + n), square = a * a + b * b;
          const Vec ratio = square == 0 ? Vec{} : from.get(n, count - n) / sqrt(square);
          store(real + n, ratio * a);
          if (shared) store(shared_grad + n, load(shared_grad + n) + ratio * b);
          else store(imaginary + n, ratio * b);
        }
      }
      if (shared) memcpy(parts[c], shared_grad, TILE * sizeof(float));
      for (Index i = 0; bias.data && i < rows; ++i) {
        float* totals = part.of(bias_grad, i).floats();
        const Row from{reinterpret_cast<char*>(parts[i]), Dtype::float32};
        mixing.each_run(at, count, [&](Index u, Index first, Index run) {
          Vec total{};
          for (Index n = 0; n < run; n += LANES) total += from.get(first + n, run - n);
          totals[u] += sum(total);
        });
      }
      Lookahead ahead;
      part.look_ahead(ahead, x_grad, at);
      sums.add(parts, values, count, &ahead);
      multiply(c, rows, count, part.matrix(matrix).transposed(), parts, input);
      for (Index i = 0; i < c; ++i) (part.of(x_grad, i) + at).write(count, input[i]);
    });
    sums.write(row(matrix_grad, task / count_parts, task % count_parts).floats());
  });
}

}  // namespace
}  // namespace owinca
