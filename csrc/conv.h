// Size-keeping 3 x 3 and 5 x 5 convolutions with few channels a group, on planar [B, C, H, W] maps.
// A block is one vector wide and STRIP rows tall, so that each vector loaded serves several rows of output.
#pragma once

#include "products.h"

namespace owinca {
namespace {

constexpr int STRIP = 8;
constexpr Index BAND = 4 * STRIP;

// BAND rows of some channels, with zeros beyond the map. Scratch starts as zeros, and the margins stay so.
struct Band {
  const Array& x;
  const Index channels, halo, stride = round_up(x.size[3]) + LANES, rows = BAND + 2 * halo;

  Index floats() const { return channels * rows * stride + LANES; }
  Tile channel(float* memory, Index i) const { return {memory + LANES + i * rows * stride, stride}; }

  void read(Index image, Index first_channel, Index top, float* memory) const {
    const Index needed = round_up(min(BAND, x.size[2] - top), STRIP) + 2 * halo;
    for (Index i = 0; i < channels; ++i)
      for (Index u = 0; u < needed; ++u) {
        const Index source = top + u - halo;
        float* to = channel(memory, i)[u];
        if (source < 0 || source >= x.size[2]) memset(to, 0, x.size[3] * sizeof(float));
        else row(x, image, first_channel + i, source).read(x.size[3], to);
      }
  }
};

// visit(tap row, output row, input vector) for one column of taps.
template <int SIDE, class Visit>
ALWAYS_INLINE void each_tap(const float* corner, Index stride, const Visit& visit) {
  UNROLL for (int u = 0; u < STRIP + SIDE - 1; ++u) {
    const Vec input = in_register(load(corner + u * stride));
    UNROLL for (int tap = 0; tap < SIDE; ++tap)
      if (u - tap >= 0 && u - tap < STRIP) visit(tap, u - tap, input);
  }
}

template <int SIDE>
ALWAYS_INLINE void convolve_block(const Band& band, float* memory, const float* weights, Index u, Index v,
                                  Vec (&sums)[STRIP]) {
  for (Index i = 0; i < band.channels; ++i, weights += SIDE * SIDE) {
    _Pragma("GCC unroll 1") for (int column = 0; column < SIDE; ++column) {
      Vec taps[SIDE];
      UNROLL for (int tap = 0; tap < SIDE; ++tap) taps[tap] = splat(weights[tap * SIDE + column]);
      each_tap<SIDE>(band.channel(memory, i)[u] + v + column - SIDE / 2, band.stride,
                     [&](int tap, int at, Vec input) { sums[at] += taps[tap] * input; });
    }
  }
}

template <int SIDE>
void convolve_with(int threads, const Array& x, const Array& weight, ConvOutput output, const Array& grad,
                   const Array& out) {
  const Band band{x, weight.size[1], SIDE / 2};
  const Index height = x.size[2], width = x.size[3], groups = x.size[1] / band.channels,
              outputs = weight.size[0] / groups;
  parallel(threads, x.size[0] * groups, band.floats() + STRIP * band.stride, [&](Index task, float* memory) {
    const Index image = task / groups, group = task % groups;
    const Tile strip{memory + band.floats(), band.stride};
    for (Index top = 0; top < height; top += BAND) {
      band.read(image, group * band.channels, top, memory);
      for (Index o = group * outputs; o < (group + 1) * outputs; ++o)
        for (Index u = 0; u < min(BAND, height - top); u += STRIP) {
          for (Index v = 0; v < width; v += LANES) {
            Vec sums[STRIP] = {};
            convolve_block<SIDE>(band, memory, row(weight, o).floats(), u, v, sums);
            UNROLL for (int at = 0; at < STRIP; ++at) store(strip[at] + v, sums[at]);
          }
          for (Index at = 0; at < min(STRIP, height - top - u); ++at) {
            const Row to = row(out, image, o, top + u + at);
            const Row other = output == ConvOutput::gate_backward ? row(grad, image, o, top + u + at) : to;
            for (Index v = 0; v < width; v += LANES) {
              Vec value = load(strip[at] + v);
              if (output == ConvOutput::add) value += other.get(v, width - v);
              else if (output == ConvOutput::gate) value = GeluGate(value).value;
              else if (output == ConvOutput::gate_backward) value = GeluGate(value).slope * other.get(v, width - v);
              to.put(v, value, width - v);
            }
          }
        }
    }
  });
}

// With t = conv(x, weight), out becomes t, out + t, GELU(t) * t, or grad times that gate's derivative.
void convolve(int threads, Array x, Array weight, ConvOutput output, Array grad, Array out) {
  (weight.size[2] == 3 ? convolve_with<3> : convolve_with<5>)(threads, x, weight, output, grad, out);
}

template <int SIDE>
void weight_grad_with(int threads, const Array& grad, const Array& x, const Array& weight_grad) {
  const Band band{x, weight_grad.size[2], SIDE / 2};
  const Index height = x.size[2], width = x.size[3], groups = x.size[1] / band.channels;
  const Band slopes{grad, grad.size[1] / groups, 0};
  parallel(threads, x.size[0] * groups, band.floats() + slopes.floats(), [&](Index task, float* memory) {
    const Index image = task / groups, group = task % groups;
    for (Index top = 0; top < height; top += BAND) {
      band.read(image, group * band.channels, top, memory);
      slopes.read(image, group * slopes.channels, top, memory + band.floats());
      for (Index o = 0; o < slopes.channels; ++o)
        for (Index i = 0; i < band.channels; ++i)
          for (int column = 0; column < SIDE; ++column) {
            const Tile input = band.channel(memory, i), slope = slopes.channel(memory + band.floats(), o);
            Vec sums[2][SIDE] = {};  // two chains hide the latency of each addition
            for (Index u = 0; u < min(BAND, height - top); u += STRIP)
              for (Index v = 0; v < width; v += LANES)
                each_tap<SIDE>(input[u] + v + column - SIDE / 2, band.stride, [&](int tap, int at, Vec value) {
                  sums[at % 2][tap] += value * load(slope[u + at] + v);
                });
            float* totals = row(weight_grad, image, group * slopes.channels + o, i).floats();
            UNROLL for (int tap = 0; tap < SIDE; ++tap) totals[tap * SIDE + column] += sum(sums[0][tap] + sums[1][tap]);
          }
    }
  });
}

// weight_grad is [B, outputs, inputs a group, side * side] partial sums, which start as zeros.
void convolve_weight_grad(int threads, Array grad, Array x, Index side, Array weight_grad) {
  (side == 3 ? weight_grad_with<3> : weight_grad_with<5>)(threads, grad, x, weight_grad);
}

}  // namespace
}  // namespace owinca
