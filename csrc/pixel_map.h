// A linear map over the channels of [pixels, C], with the norm before it and the addition after it.
#pragma once

#include "products.h"

namespace owinca {
namespace {

// A block of pixels in cache, with channels along the lanes.
struct PixelBlock {
  static constexpr Index PIXELS = 96;
  const Index channels, stride;
  Index first = 0, count = 0;

  // `panels` is a matrix as [groups of columns, C, columns], so that one group stays in the nearest cache.
  explicit PixelBlock(const Array& panels)
      : channels(panels.size[1]), stride(panels.size[0] * panels.size[2] + LANES) {}
  Index floats() const { return PIXELS * stride; }
  Tile take(Scratch& scratch) const { return {scratch.take(floats()), stride}; }
  void move(Index to, Index end) { first = to, count = min(PIXELS, end - to); }

  void read(const Array& x, Tile to) const {
    for (Index n = 0; n < count; ++n) row(x, first + n).read(channels, to[n]);
  }

  // Gives each pixel a mean of 0 and a variance of 1, in place.
  void normalise(Tile x, float eps, float* means, float* inverses) const {
    const float share = 1.f / channels;
    const Index last = round_up(channels) - LANES;
    const Ints inside = first_lanes(channels - last);
    for (Index n = 0; n < count; ++n) {
      Vec total{};
      for (Index c = 0; c < channels; c += LANES) total += load(x[n] + c);
      means[n] = sum(total) * share;
    }
    for (Index n = 0; n < count; ++n) {
      const Vec tail = inside ? load(x[n] + last) - means[n] : Vec{};
      Vec squares = tail * tail;
      for (Index c = 0; c < last; c += LANES) {
        const Vec centred = load(x[n] + c) - means[n];
        squares += centred * centred;
      }
      inverses[n] = 1 / __builtin_sqrtf(sum(squares) * share + eps);
    }
    for (Index n = 0; n < count; ++n) {
      const float mean = means[n], inverse = inverses[n];
      for (Index c = 0; c < last; c += LANES) store(x[n] + c, (load(x[n] + c) - mean) * inverse);
      store(x[n] + last, inside ? (load(x[n] + last) - mean) * inverse : Vec{});
    }
  }

  // Has the products fetch a block's pixels, which follow each other in memory.
  void fetch(Lookahead& ahead, const Array& x, Index from) const {
    if (!x.data || from >= x.size[0]) return;
    const Index step = x.dtype == Dtype::float32 ? TILE : 2 * TILE;
    ahead.add(row(x, from), step, min(PIXELS, x.size[0] - from) * channels / step);
  }

  void map(Tile x, const Array& panels, Tile out, Lookahead& ahead) const {
    const Index width = panels.size[2];
    for (Index p = 0; p < panels.size[0]; ++p)
      multiply(count, channels, width, x.matrix(), {row(panels, p).floats(), width},
               {out.data + p * width, out.stride}, &ahead);
  }
};

// out = x * panels + bias + keep * added. x is normalised first if `normalise`, and `added` may be absent.
void pixel_map(int threads, Array x, Array panels, Array bias, bool normalise, float eps, Array added, Array keep,
               Array out) {
  const PixelBlock shape(panels);
  parallel(threads, ceil_div(x.size[0], shape.PIXELS), 2 * shape.floats(), [&](Index task, float* memory) {
    Scratch scratch{memory};
    PixelBlock block = shape;
    const Tile inputs = block.take(scratch), outputs = block.take(scratch);
    float means[block.PIXELS], inverses[block.PIXELS];
    block.move(task * block.PIXELS, x.size[0]);
    block.read(x, inputs);
    if (normalise) block.normalise(inputs, eps, means, inverses);
    Lookahead ahead;
    block.fetch(ahead, added, block.first);
    block.fetch(ahead, x, block.first + block.PIXELS);
    block.map(inputs, panels, outputs, ahead);
    const Index channels = block.channels;
    const Row offsets = row(bias, 0);
    const float share = added.data ? *row(keep, 0).floats() : 0;
    for (Index n = 0; n < block.count; ++n) {
      const Row to = row(out, block.first + n), other = row(added, block.first + n);
      for (Index c = 0; c < channels; c += LANES) {
        Vec value = load(outputs[n] + c) + offsets.get(c, channels - c);
        if (other.data) value += share * other.get(c, channels - c);
        to.put(c, value, channels - c);
      }
    }
  });
}

// x_grad = grad * panels. If `passed` is given, that goes back through x's norm, and keep * passed is added.
// sums is [tasks, C + 2, padded C] zeros. It gets grad^T * (normalised) x, and the sums of grad and passed * x.
void pixel_map_backward(int threads, Array grad, Array x, Array panels, float eps, Array passed, Array keep,
                        Array x_grad, Array sums) {
  const PixelBlock shape(panels);
  const Index channels = shape.channels, blocks = ceil_div(x.size[0], shape.PIXELS), tasks = sums.size[0];
  parallel(threads, tasks, 3 * shape.floats(), [&](Index task, float* memory) {
    Scratch scratch{memory};
    PixelBlock block = shape;
    const Tile grads = block.take(scratch), inputs = block.take(scratch), slopes = block.take(scratch);
    const Tile totals{row(sums, task).floats(), sums.stride[1]};
    float means[block.PIXELS], inverses[block.PIXELS], offsets[block.PIXELS], moments[block.PIXELS];
    for (Index index = task * blocks / tasks; index < (task + 1) * blocks / tasks; ++index) {
      block.move(index * block.PIXELS, x.size[0]);
      block.read(grad, grads);
      block.read(x, inputs);
      if (passed.data) block.normalise(inputs, eps, means, inverses);
      Lookahead ahead;
      block.fetch(ahead, passed, block.first);
      block.fetch(ahead, grad, block.first + block.PIXELS);
      block.fetch(ahead, x, block.first + block.PIXELS);
      block.map(grads, panels, slopes, ahead);
      for (Index c = 0; c < channels; c += 2 * LANES)
        multiply<true>(channels, block.count, min(2 * LANES, channels - c), grads.matrix().transposed(),
                       {inputs.data + c, inputs.stride}, {totals.data + c, totals.stride}, &ahead);
      for (Index c = 0; c < channels; c += LANES) {
        Vec total{};
        for (Index n = 0; n < block.count; ++n) total += load(grads[n] + c);
        store(totals[channels] + c, load(totals[channels] + c) + total);
      }
      if (!passed.data) {
        for (Index n = 0; n < block.count; ++n) row(x_grad, block.first + n).write(channels, slopes[n]);
        continue;
      }
      for (Index n = 0; n < block.count; ++n) {
        Vec total{}, moment{};
        for (Index c = 0; c < channels; c += LANES)
          total += load(slopes[n] + c), moment += load(slopes[n] + c) * load(inputs[n] + c);
        offsets[n] = sum(total) / channels, moments[n] = sum(moment) / channels;
      }
      const float share = *row(keep, 0).floats();
      Vec overlap{};
      for (Index n = 0; n < block.count; ++n) {
        const Row to = row(x_grad, block.first + n), other = row(passed, block.first + n);
        const float mean = means[n], deviation = 1 / inverses[n];
        Vec own{};
        for (Index c = 0; c < channels; c += LANES) {
          const Vec normal = load(inputs[n] + c), through = other.get(c, channels - c);
          const Vec slope = load(slopes[n] + c) - offsets[n] - normal * moments[n];
          own += through * (normal * deviation + mean);
          to.put(c, slope * inverses[n] + share * through, channels - c);
        }
        overlap += own;
      }
      store(totals[channels + 1], load(totals[channels + 1]) + overlap);
    }
  });
}

}  // namespace
}  // namespace owinca
