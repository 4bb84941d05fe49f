// Bilinear resizing of [B, H, W, C] maps, with align_corners=False.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

// The two coarse positions that a fine one lies between, and the second one's share.
struct Between {
  Index before, after;
  float share;

  ALWAYS_INLINE Between(Index at, Index coarse, Index fine) {
    const float exact = (at + 0.5f) * (float(coarse) / fine) - 0.5f, place = exact < 0 ? 0 : exact;
    before = min(Index(place), coarse - 1), after = min(before + 1, coarse - 1), share = place - before;
  }
  ALWAYS_INLINE float share_of(Index at) const { return (at == before) * (1 - share) + (at == after) * share; }
};

// out = x plus each of the three maps that is present, at x's size. A task makes one row.
void upsample_add(int threads, Array first, Array second, Array third, Array x, Array out) {
  const Array maps[] = {first, second, third};
  const Index count = 1 + bool(second.data) + bool(third.data);
  const Index height = x.size[1], width = x.size[2], channels = x.size[3], stride = round_up(channels);
  const Index columns = first.size[2] + second.size[2] + third.size[2];
  parallel(threads, x.size[0] * height, columns * stride, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Index image = task / height, y = task % height;
    float* lines[3];
    for (Index i = 0; i < count; ++i) {
      const Between rows(y, maps[i].size[1], height);
      lines[i] = scratch.take(maps[i].size[2] * stride);
      for (Index j = 0; j < maps[i].size[2]; ++j) {
        const Row above = row(maps[i], image, rows.before, j), below = row(maps[i], image, rows.after, j);
        for (Index c = 0; c < channels; c += LANES)
          store(lines[i] + j * stride + c,
                above.get(c, channels - c) * (1 - rows.share) + below.get(c, channels - c) * rows.share);
      }
    }
    for (Index j = 0; j < width; ++j) {
      const float *left[3], *right[3];
      float shares[3];
      for (Index i = 0; i < count; ++i) {
        const Between at(j, maps[i].size[2], width);
        left[i] = lines[i] + at.before * stride, right[i] = lines[i] + at.after * stride, shares[i] = at.share;
      }
      const Row from = row(x, image, y, j), to = row(out, image, y, j);
      for (Index c = 0; c < channels; c += LANES) {
        Vec total = from.get(c, channels - c);
        for (Index i = 0; i < count; ++i) total += load(left[i] + c) * (1 - shares[i]) + load(right[i] + c) * shares[i];
        to.put(c, total, channels - c);
      }
    }
  });
}

// One map's gradient. A task gathers one of its rows, so that nothing is written twice.
void upsample_backward(int threads, Array grad, Array out) {
  const Index height = grad.size[1], width = grad.size[2], channels = grad.size[3], stride = round_up(channels);
  const Index rows = out.size[1], columns = out.size[2];
  parallel(threads, out.size[0] * rows, (width + columns) * stride, [&](Index task, float* line) {
    const Index image = task / rows, own = task % rows;
    float* const totals = line + width * stride;
    memset(line, 0, (width + columns) * stride * sizeof(float));
    for (Index y = max((own - 1) * height / rows, 0); y < min((own + 2) * height / rows + 1, height); ++y) {
      const float share = Between(y, rows, height).share_of(own);
      if (share == 0) continue;
      for (Index j = 0; j < width; ++j) {
        const Row from = row(grad, image, y, j);
        float* const to = line + j * stride;
        for (Index c = 0; c < channels; c += LANES) store(to + c, load(to + c) + share * from.get(c, channels - c));
      }
    }
    for (Index j = 0; j < width; ++j) {
      const Between at(j, columns, width);
      float *const left = totals + at.before * stride, *const right = totals + at.after * stride;
      for (Index c = 0; c < channels; c += LANES) {
        const Vec value = load(line + j * stride + c);
        store(left + c, load(left + c) + value * (1 - at.share));
        store(right + c, load(right + c) + value * at.share);
      }
    }
    for (Index j = 0; j < columns; ++j) row(out, image, own, j).write(channels, totals + j * stride);
  });
}

}  // namespace
}  // namespace owinca
