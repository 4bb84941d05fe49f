// Batch norm with an optional ReLU and addition, on planar [B, C, N] or channels-last [1, B * N, C] maps.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

struct Pair {
  Vec first, second;
};

// A task's rows. Planar, they are one channel's in every image. Channels-last, they are a tile of pixels, with
// the channels along the lanes. Either way a task owns its entries of `sums`, [parts, 2, C].
template <bool LAST>
struct Share {
  const Index task, length, begin, end;

  static Index tasks(const Array& x) { return LAST ? ceil_div(x.size[1], TILE) : x.size[1]; }
  Share(const Array& x, Index task)
      : task(task), length(x.size[2]), begin(LAST ? task * TILE : 0),
        end(LAST ? min(begin + TILE, x.size[1]) : x.size[0]) {}

  Index count() const { return (end - begin) * (LAST ? 1 : length); }
  ALWAYS_INLINE Row of(const Array& map, Index r) const { return LAST ? row(map, 0, r) : row(map, r, task); }
  Row sum_of(const Array& sums, Index which) const { return row(sums, LAST ? task : 0, which); }
  // The channels' values of a [C] vector, for the lanes from n.
  ALWAYS_INLINE Vec lanes(Row values, Index n) const {
    return LAST ? Row{values.data, Dtype::float32}.get(n, length - n) : splat(values.floats()[task]);
  }

  // visit(r, n) for each vector.
  template <class Visit>
  ALWAYS_INLINE void each(const Visit& visit) const {
    for (Index r = begin; r < end; ++r)
      for (Index n = 0; n < length; n += LANES) visit(r, n);
  }

  // Adds up terms(r, n) for each channel. Planar tiles are added in double, which keeps long sums accurate.
  template <class Terms>
  ALWAYS_INLINE void add_up(const Array& sums, const Terms& terms) const {
    if constexpr (LAST) {
      constexpr Index ROWS = 16;  // few enough to stay in the first cache while their columns are visited
      for (Index top = begin; top < end; top += ROWS)
        for (Index n = 0; n < length; n += LANES) {
          Pair total{};
          if (top > begin) total = {lanes(sum_of(sums, 0), n), lanes(sum_of(sums, 1), n)};
          for (Index r = top; r < min(top + ROWS, end); ++r) {
            const Pair term = terms(r, n);
            total.first += term.first, total.second += term.second;
          }
          sum_of(sums, 0).put(n, total.first, length - n);
          sum_of(sums, 1).put(n, total.second, length - n);
        }
    } else {
      double first = 0, second = 0;
      for (Index r = begin; r < end; ++r)
        for (Index at = 0; at < length; at += TILE) {
          Pair total{};
          for (Index n = at; n < min(at + TILE, length); n += LANES) {
            Pair term = terms(r, n);
            if (n + LANES > length)
              term = {first_lanes(length - n) ? term.first : Vec{}, first_lanes(length - n) ? term.second : Vec{}};
            total.first += term.first, total.second += term.second;
          }
          first += sum(total.first), second += sum(total.second);
        }
      sum_of(sums, 0).floats()[task] = first;
      sum_of(sums, 1).floats()[task] = second;
    }
  }
};

template <class Task>
void each_share(int threads, const Array& x, bool last, Index scratch, const Task& task) {
  if (last)
    parallel(threads, Share<true>::tasks(x), scratch, [&](Index i, float* own) { task(Share<true>(x, i), own); });
  else
    parallel(threads, Share<false>::tasks(x), scratch, [&](Index i, float* own) { task(Share<false>(x, i), own); });
}

inline double pixels(const Array& x, bool last) { return last ? x.size[1] : x.size[0] * x.size[2]; }

// statistics is [2, C]: the mean of x, and its inverse deviation. With `sums` they are the batch's, and move the
// running ones, which are those of x + shift. Without, they follow from the running ones.
void batch_statistics(int threads, Array x, bool last, Array shift, float momentum, float eps, Array sums,
                      Array running_mean, Array running_var, Array statistics) {
  const Index channels = statistics.size[1];
  if (sums.data)
    each_share(threads, x, last, channels, [&, x](const auto share, float* own) {
      // The second pass finds the share in cache, and leaves its mean and its squares about that mean.
      const auto value = [=](Index r, Index n) { return share.of(x, r).get(n, share.length - n); };
      share.add_up(sums, [=](Index r, Index n) { return Pair{value(r, n), Vec{}}; });
      const Index first = last ? 0 : share.task, end = last ? channels : first + 1;
      for (Index c = first; c < end; ++c) own[c] = share.sum_of(sums, 0).floats()[c] / share.count();
      share.add_up(sums, [=](Index r, Index n) {
        const Vec centred = value(r, n) - share.lanes({reinterpret_cast<char*>(own), Dtype::float32}, n);
        return Pair{Vec{}, centred * centred};
      });
      for (Index c = first; c < end; ++c) share.sum_of(sums, 0).floats()[c] = own[c];
    });
  const double size = pixels(x, last);
  for (Index c = 0; c < channels; ++c) {
    float &kept_mean = *row(running_mean, c).floats(), &kept_variance = *row(running_var, c).floats();
    const float moved = shift.data ? *row(shift, c).floats() : 0;
    double mean = kept_mean - moved, variance = kept_variance;
    if (sums.data) {
      const auto count = [&](Index part) { return last ? min(TILE, x.size[1] - part * TILE) : size; };
      mean = variance = 0;
      for (Index part = 0; part < sums.size[0]; ++part) mean += row(sums, part, 0).floats()[c] * count(part);
      mean /= size;
      for (Index part = 0; part < sums.size[0]; ++part) {
        const double apart = row(sums, part, 0).floats()[c] - mean;
        variance += row(sums, part, 1).floats()[c] + apart * apart * count(part);
      }
      kept_mean += momentum * (mean + moved - kept_mean);
      kept_variance += momentum * (variance / (size - 1) - kept_variance);
      variance /= size;
    }
    row(statistics, 0).floats()[c] = mean;
    row(statistics, 1).floats()[c] = 1 / __builtin_sqrt(variance + eps);
  }
}

struct Normaliser {
  Row mean, inverse, weight, bias;
  Normaliser(const Array& statistics, const Array& weight, const Array& bias)
      : mean(row(statistics, 0)), inverse(row(statistics, 1)), weight(row(weight, 0)), bias(row(bias, 0)) {}

  template <class S>
  ALWAYS_INLINE Vec normalised(const S& share, const Array& x, Index r, Index n) const {
    return (share.of(x, r).get(n, share.length - n) - share.lanes(mean, n)) * share.lanes(inverse, n);
  }
  template <class S>
  ALWAYS_INLINE Vec affine(const S& share, Vec normal, Index n) const {
    return normal * share.lanes(weight, n) + share.lanes(bias, n);
  }
};

void batch_norm(int threads, Array x, bool last, Array statistics, Array weight, Array bias, bool relu, Array add,
                Array out) {
  each_share(threads, x, last, 0, [&](const auto share, float*) {
    share.each([=, norm = Normaliser(statistics, weight, bias)](Index r, Index n) {
      Vec y = norm.affine(share, norm.normalised(share, x, r, n), n);
      if (relu) y = max(Vec{}, y);
      if (add.data) y += share.of(add, r).get(n, share.length - n);
      share.of(out, r).put(n, y, share.length - n);
    });
  });
}

// vector_grads is [3, C], for the weight, the bias and the shift.
void batch_norm_backward(int threads, Array grad, Array x, bool last, Array statistics, Array weight, Array bias,
                         bool relu, bool training, Array sums, Array x_grad, Array vector_grads) {
  const Normaliser norm(statistics, weight, bias);
  // The gradient before the ReLU, and the normalised x.
  const auto slope = [=](const auto& share, Index r, Index n) __attribute__((always_inline)) {
    const Vec normal = norm.normalised(share, x, r, n), incoming = share.of(grad, r).get(n, share.length - n);
    return Pair{!relu ? incoming : norm.affine(share, normal, n) > 0 ? incoming : Vec{}, normal};
  };
  each_share(threads, x, last, 0, [&](const auto share, float*) {
    share.add_up(sums, [=](Index r, Index n) {
      const Pair at = slope(share, r, n);
      return Pair{at.first * at.second, at.first};
    });
  });
  const Row moment = row(vector_grads, 0), total = row(vector_grads, 1);
  for (Index c = 0; c < vector_grads.size[1]; ++c) {
    double both[2] = {};
    for (Index part = 0; part < sums.size[0]; ++part)
      for (int which = 0; which < 2; ++which) both[which] += row(sums, part, which).floats()[c];
    moment.floats()[c] = both[0], total.floats()[c] = both[1];
    row(vector_grads, 2).floats()[c] = training ? 0 : both[1] * norm.weight.floats()[c] * norm.inverse.floats()[c];
  }
  const float portion = 1 / pixels(x, last);
  each_share(threads, x, last, 0, [&](const auto share, float*) {
    share.each([=](Index r, Index n) {
      Pair at = slope(share, r, n);
      if (training) at.first -= (share.lanes(total, n) + at.second * share.lanes(moment, n)) * portion;
      const Vec gain = share.lanes(norm.weight, n) * share.lanes(norm.inverse, n);
      share.of(x_grad, r).put(n, at.first * gain, share.length - n);
    });
  });
}

}  // namespace
}  // namespace owinca
