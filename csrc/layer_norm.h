// Layer norm over the channels of [B, C, N], with pixels along the lanes.
#pragma once

#include "channel.h"

namespace owinca {
namespace {

// A tile of pixels, less their means, and the inverse of each one's deviation.
struct Centred {
  const Index channels, image, at, count;
  const Tile values;
  float* const inverse;

  static Index per_image(const Array& x) { return ceil_div(x.size[2], TILE); }
  static Index floats(const Array& x) { return (x.size[1] + 2) * TILE_STRIDE; }
  Row of(const Array& x, Index channel) const { return row(x, image, channel) + at; }
  // Rows are too short for hardware prefetchers, so each loop fetches the one after next.
  Row ahead(const Array& x, Index channel) const { return of(x, min(channel + 2, channels - 1)); }

  Centred(const Array& x, float eps, Index task, Scratch& scratch)
      : channels(x.size[1]),
        image(task / per_image(x)),
        at(task % per_image(x) * TILE),
        count(min(TILE, x.size[2] - at)),
        values(take_tile(scratch, channels)),
        inverse(scratch.take(TILE_STRIDE)) {
    float* const totals = scratch.take(TILE_STRIDE);
    memset(totals, 0, TILE * sizeof(float));
    const Index length = count;
    const float share = 1.f / channels;
    for (Index i = 0; i < channels; ++i) {
      const Row from = of(x, i), coming = ahead(x, i);
      float* const to = values[i];
      for (Index n = 0; n < length; n += LANES) {
        prefetch(coming + n);
        const Vec value = from.get(n, length - n);
        store(to + n, value);
        store(totals + n, load(totals + n) + value);
      }
    }
    for (Index n = 0; n < length; n += 4 * LANES) {  // four chains of sums hide each other's latency
      Vec mean[4], squares[4] = {};
      UNROLL for (int u = 0; u < 4; ++u) mean[u] = load(totals + n + u * LANES) / float(channels);
      for (float *to = values[0] + n, *end = values[channels] + n; to != end; to += TILE_STRIDE)
        UNROLL for (int u = 0; u < 4; ++u) {
          const Vec centred = load(to + u * LANES) - mean[u];
          store(to + u * LANES, centred);
          squares[u] += centred * centred;
        }
      UNROLL for (int u = 0; u < 4; ++u) store(inverse + n + u * LANES, 1 / sqrt(squares[u] * share + eps));
    }
  }
  ALWAYS_INLINE Vec normalised(Index channel, Index n) const { return load(values[channel] + n) * load(inverse + n); }
};

void layer_norm(int threads, Array x, Array weight, Array bias, float eps, Array out) {
  parallel(threads, x.size[0] * Centred::per_image(x), Centred::floats(x), [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Centred tile(x, eps, task, scratch);
    for (Index i = 0; i < tile.channels; ++i) {
      const Row to = tile.of(out, i), coming = tile.ahead(out, i);
      const float gain = *row(weight, i).floats(), offset = *row(bias, i).floats();
      for (Index n = 0; n < tile.count; n += LANES) {
        prefetch(coming + n);
        to.put(n, tile.normalised(i, n) * gain + offset, tile.count - n);
      }
    }
  });
}

// affine_grad is [B * tiles, 2, C] partial sums for the weight and the bias.
void layer_norm_backward(int threads, Array grad, Array x, Array weight, float eps, Array x_grad, Array affine_grad) {
  parallel(threads, x.size[0] * Centred::per_image(x), Centred::floats(x) + 2 * TILE, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Centred tile(x, eps, task, scratch);
    const Index count = tile.count;
    float *const totals = scratch.take(TILE), *const moments = scratch.take(TILE);
    memset(totals, 0, 2 * TILE * sizeof(float));
    for (Index i = 0; i < tile.channels; ++i) {
      const Row from = tile.of(grad, i), coming = tile.ahead(grad, i);
      const float share = *row(weight, i).floats() / tile.channels;
      Vec weight_grad{}, bias_grad{};
      for (Index n = 0; n < count; n += LANES) {
        prefetch(coming + n);
        const Vec slope = from.get(n, count - n), moment = slope * tile.normalised(i, n);
        bias_grad += slope;
        weight_grad += moment;
        store(totals + n, load(totals + n) + slope * share);
        store(moments + n, load(moments + n) + moment * share);
      }
      row(affine_grad, task, 0).floats()[i] = sum(weight_grad);
      row(affine_grad, task, 1).floats()[i] = sum(bias_grad);
    }
    for (Index i = 0; i < tile.channels; ++i) {
      const Row from = tile.of(grad, i), to = tile.of(x_grad, i), coming = tile.ahead(x_grad, i);
      const float gain = *row(weight, i).floats();
      for (Index n = 0; n < count; n += LANES) {
        prefetch(coming + n);
        const Vec slope = from.get(n, count - n) * gain - load(totals + n) - tile.normalised(i, n) * load(moments + n);
        to.put(n, slope * load(tile.inverse + n), count - n);
      }
    }
  });
}

}  // namespace
}  // namespace owinca
