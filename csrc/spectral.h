// The spectral gate, sigmoid(weight . hidden + bias). A task takes one plane through its FFT and its gate, so
// neither the gate nor a gated spectrum reaches memory in the forward pass.
//
// A map is [B, C, H * W]. A spectrum is [B, C, 2, N]: the real and then the imaginary parts of the
// N = H * (W / 2 + 1) bins of a half plane. hidden is [B, r, N], weight [C, r] and bias [C].
#pragma once

#include "channel.h"
#include "fourier.h"

namespace owinca {
namespace {

// A row that is known to hold floats, so that reading it tests no dtype.
ALWAYS_INLINE Row floats_at(float* data) { return {reinterpret_cast<char*>(data), Dtype::float32}; }

struct SpectralPlane {
  static constexpr Index STEP = 4 * LANES;
  const Index image, channel;
  const PlaneTransform fft;
  const Index length = fft.height * fft.bins, pixels = fft.height * fft.width;
  float *const values, *const whole;  // a half plane and a whole one

  static Index floats(Index height, Index width) {
    return PlaneTransform::floats(height, width) + 2 * (round_up(height * width) + 2 * STEP);
  }
  SpectralPlane(Index image, Index channel, const Fft& down, const Fft& across, Scratch scratch)
      : image(image), channel(channel), fft(down, across, scratch), values(scratch.take(round_up(pixels) + 2 * STEP)),
        whole(scratch.take(round_up(pixels) + 2 * STEP)) {}

  Row of(const Array& map) const { return row(map, image, channel); }
  int8_t* marks(const Array& signs) const { return reinterpret_cast<int8_t*>(of(signs).data); }

  // Has the FFT fetch this task's plane of a tensor, or the next task's.
  void expect(const Array& x, bool next = false) const {
    if (x.data) fft.band.upcoming.add(row(x, image, channel + next), x.size[2] * x.size[3]);
  }

  struct Bins {
    float *real, *imaginary;
    Index length;
    ALWAYS_INLINE Complex get(Index n) const {
      return {floats_at(real).get(n, length - n), floats_at(imaginary).get(n, length - n)};
    }
    ALWAYS_INLINE void put(Index n, Complex z) const {
      floats_at(real).put(n, z.real, length - n);
      floats_at(imaginary).put(n, z.imaginary, length - n);
    }
  };
  Bins bins(const Array& spectrum) const {
    return {row(spectrum, image, channel, 0).floats(), row(spectrum, image, channel, 1).floats(), length};
  }

  // values = start + this channel's row of weight . hidden.
  void combine(const Array& hidden, const Array& weight, float start) const {
    const float* const factors = row(weight, channel).floats();
    float* const first = row(hidden, image).floats();
    const Index count = length, inner = weight.size[1], stride = hidden.stride[1];
    for (Index n = 0; n < count; n += STEP) {
      Vec sums[4] = {splat(start), splat(start), splat(start), splat(start)};
      const auto add = [&](Index left) __attribute__((always_inline)) {
        for (Index i = 0; i < inner; ++i)
          UNROLL for (int k = 0; k < 4; ++k)
              sums[k] += factors[i] * floats_at(first + i * stride + n).get(k * LANES, left - k * LANES);
      };
      if (n + STEP <= count) add(STEP);
      else add(count - n);
      UNROLL for (int k = 0; k < 4; ++k) store(values + n + k * LANES, sums[k]);
    }
  }

  // values = the gate.
  void gate(const Array& hidden, const Array& weight, const Array& bias) const {
    combine(hidden, weight, row(bias, channel).floats()[0]);
    for (Index n = 0; n < length; n += STEP) sigmoid<4>(values + n);
  }

  // whole = the even plane whose half is `values`.
  void unfold() const {
    const Index height = fft.height, width = fft.width, kept = fft.bins;
    for (Index u = 0; u < height; ++u) {
      for (Index n = 0; n < kept; n += LANES) store(whole + u * width + n, load(values + u * kept + n));
      read_backwards(floats_at(values), (u ? height - u : 0) * kept + width - kept, width - kept,
                     whole + u * width + kept);
    }
  }

  // to = half of the even part of `whole`.
  void fold(float* to) const {
    const Index height = fft.height, width = fft.width, kept = fft.bins;
    float* const line = fft.band.pixels;
    for (Index u = 0; u < height; ++u) {
      read_mirrored(floats_at(whole), height, width, u * width, kept, line);
      for (Index n = 0; n < kept; n += LANES)
        store(to + u * kept + n, (load(whole + u * width + n) + load(line + n)) * 0.5f);
    }
  }
};

template <class Visit>
void each_plane(int threads, const Array& map, Index width, const Visit& visit) {
  const Fft down(map.size[2] / width), across(width);
  parallel(threads, map.size[0] * map.size[1], SpectralPlane::floats(down.size, width), [&](Index task, float* memory) {
    visit(SpectralPlane(task / map.size[1], task % map.size[1], down, across, {memory}));
  });
}

void spectral_transform(int threads, Array x, Index width, Array spectrum) {
  each_plane(threads, x, width, [&](const SpectralPlane& plane) {
    plane.expect(spectrum), plane.expect(x, true);
    plane.fft.forward([&](Index first, Index count, float* to) { (plane.of(x) + first).read(count, to); });
    const auto bins = plane.bins(spectrum);
    for (Index n = 0; n < bins.length; n += LANES) bins.put(n, plane.fft.get(n));
  });
}

// out = |irfft2(gate * spectrum)|, and the signs that it lost, if they are wanted.
void spectral_filter(int threads, Array spectrum, Array hidden, Array weight, Array bias, Index width, Array out,
                     Array signs) {
  each_plane(threads, out, width, [&](const SpectralPlane& plane) {
    plane.gate(hidden, weight, bias);
    const auto bins = plane.bins(spectrum);
    const float scale = 1.f / plane.pixels;
    for (Index n = 0; n < bins.length; n += LANES) {
      const Complex x = bins.get(n);
      const Vec factor = load(plane.values + n) * scale;
      plane.fft.put(n, {x.real * factor, x.imaginary * factor});
    }
    plane.expect(out), plane.expect(signs), plane.expect(spectrum, true);
    plane.fft.inverse([&](Index first, Index count, const float* __restrict from) {
      if (signs.data) {
        int8_t* __restrict marks = plane.marks(signs) + first;
        for (Index n = 0; n < count; ++n) marks[n] = (from[n] > 0) - (from[n] < 0);
      }
      const Row to = plane.of(out) + first;
      for (Index n = 0; n < count; n += LANES) to.put(n, abs(load(from + n)), count - n);
    });
  });
}

// out = GELU(t) * t for t = gate * |spectrum|, on the whole plane.
void spectral_magnitude(int threads, Array spectrum, Array hidden, Array weight, Array bias, Index width, Array out) {
  each_plane(threads, out, width, [&](const SpectralPlane& plane) {
    plane.gate(hidden, weight, bias);
    const auto bins = plane.bins(spectrum);
    for (Index n = 0; n < bins.length; n += LANES) {
      const Complex x = bins.get(n);
      store(plane.values + n, GeluGate(load(plane.values + n) * sqrt(x.dot(x))).value);
    }
    plane.unfold();
    plane.of(out).write(plane.pixels, plane.whole);
  });
}

// The gradients of the spectrum, with the gate held fixed, and of the gate's logits, [B, C, N]. With no signs, grad
// is the magnitude's.
void spectral_gate_backward(int threads, Array grad, Array signs, Array spectrum, Array hidden, Array weight,
                            Array bias, Index width, Array spectrum_grad, Array logit_grad) {
  each_plane(threads, grad, width, [&](const SpectralPlane& plane) {
    const bool magnitude = !signs.data;
    if (magnitude) {
      plane.of(grad).read(plane.pixels, plane.whole);
      plane.fold(plane.fft.real);
    } else {
      plane.expect(spectrum), plane.expect(spectrum_grad), plane.expect(logit_grad), plane.expect(grad, true);
      plane.fft.forward([&](Index first, Index count, float* __restrict to) {
        (plane.of(grad) + first).read(count, to);
        const int8_t* __restrict marks = plane.marks(signs) + first;
        for (Index n = 0; n < count; ++n) to[n] *= marks[n];
      });
    }
    plane.gate(hidden, weight, bias);
    const auto bins = plane.bins(spectrum), bins_grad = plane.bins(spectrum_grad);
    const Row logits = floats_at(plane.of(logit_grad).floats());
    const float scale = 1.f / plane.pixels;
    for (Index n = 0; n < bins.length; n += LANES) {
      const Vec gate = load(plane.values + n);
      const Complex x = bins.get(n);
      Complex incoming;
      if (magnitude) {
        const Vec length = sqrt(x.dot(x)), slope = load(plane.fft.real + n) * GeluGate(gate * length).slope;
        const Vec ratio = length == 0 ? Vec{} : slope / length;
        incoming = {x.real * ratio, x.imaginary * ratio};
      } else {
        incoming = plane.fft.get(n) * scale;
      }
      bins_grad.put(n, {incoming.real * gate, incoming.imaginary * gate});
      logits.put(n, incoming.dot(x) * (gate * (1 - gate)), bins.length - n);
    }
  });
}

// out = the inverse FFT, not normalised, of spectrum + weight . hidden.
void spectral_invert(int threads, Array spectrum, Array hidden, Array weight, Index width, Array out) {
  each_plane(threads, out, width, [&](const SpectralPlane& plane) {
    plane.combine(hidden, weight, 0);
    const auto bins = plane.bins(spectrum);
    for (Index n = 0; n < bins.length; n += LANES) plane.fft.put(n, bins.get(n) + Complex{load(plane.values + n), Vec{}});
    plane.expect(out), plane.expect(spectrum, true);
    plane.fft.inverse([&](Index first, Index count, const float* from) { (plane.of(out) + first).write(count, from); });
  });
}

}  // namespace
}  // namespace owinca
