// The long passes of channel attention, on [B, heads, c, N] operands. A complex operand comes as 2N floats,
// and is staged with i times itself below it, which makes its products real ones with 2c rows.
#pragma once

#include "products.h"

namespace owinca {
namespace {

constexpr Index TILE_STRIDE = TILE + 16;  // room to write past the end, and rows that miss each other's cache sets
constexpr Index PART = 8 * TILE;

inline Tile take_tile(Scratch& scratch, Index rows) { return {scratch.take(rows * TILE_STRIDE), TILE_STRIDE}; }

// One of `parts` ranges along one head's N, in whole `unit`s.
struct Part {
  Index image, head, begin, end;
  Part(const Array& x, Index task, Index parts, Index unit = TILE)
      : image(task / parts / x.size[1]), head(task / parts % x.size[1]) {
    const Index units = ceil_div(x.size[3], unit), part = task % parts;
    begin = units * part / parts * unit;
    end = min(units * (part + 1) / parts * unit, x.size[3]);
  }
  Row of(const Array& x, Index channel = 0) const { return row(x, image, head, channel); }
  Matrix matrix(const Array& m) const { return {of(m).floats(), m.stride[2], 1}; }

  // The tile after the one from `at`. A mirrored map is read from its end.
  void look_ahead(Lookahead& ahead, const Array& x, Index at, Index mirror_width = 0) const {
    if (!x.data || at + TILE >= x.size[3]) return;
    ahead.add(of(x) + (mirror_width ? max(x.size[3] - at - 2 * TILE, 0) : at + TILE), x.stride[2], x.size[2]);
  }

  template <class Visit>
  ALWAYS_INLINE void each_tile(const Visit& visit) const {
    for (Index at = begin; at < end; at += TILE) visit(at, min(TILE, end - at));
  }
};

inline void read_mirrored(Row map, Index height, Index width, Index at, Index count, float* to) {
  for (Index done = 0, u = at / width, v = at % width; done < count; ++u, v = 0) {
    const Index start = (u ? height - u : 0) * width;
    if (v == 0) to[done++] = map.get(start, min(width, LANES))[0], v = 1;
    const Index run = min(width - v, count - done);
    read_backwards(map, start + width - v, run, to + done);
    done += run;
  }
  store(to + count, Vec{});
}

// Whole vectors of floats need no copy.
inline bool in_place(const Array& x, Index count) { return x.dtype == Dtype::float32 && count % LANES == 0; }

// One tile of x as floats: in x itself, or in `to`.
inline Tile stage(const Part& part, const Array& x, Reading reading, Index at, Index count, Tile to) {
  if (!reading.complex && !reading.mirror_width && in_place(x, count)) return {part.of(x).floats() + at, x.stride[2]};
  Vec conjugate;
  for (int lane = 0; lane < LANES; ++lane) conjugate[lane] = lane % 2 ? -1 : 1;
  const Vec sign = reading.conjugate ? conjugate : splat(1);
  for (Index i = 0; i < x.size[2]; ++i) {
    const Row from = part.of(x, i);
    if (reading.mirror_width)
      read_mirrored(from, x.size[3] / reading.mirror_width, reading.mirror_width, at, count, to[i]);
    else if (!reading.complex) (from + at).read(count, to[i]);
    else
      for (Index n = 0; n < count; n += LANES) {
        const Vec pairs = from.get(at + n, count - n) * sign, flipped = pairs * conjugate;
        store(to[i] + n, pairs);
        store(to[x.size[2] + i] + n, shuffle<Xor<1>>(flipped, flipped));
      }
  }
  return to;
}

// products [B * heads, S, c, c or 2c] = a . b^H, for b as it is read, with imaginary parts after real ones.
// squares [B * heads, S, 2, c], if wanted, are the squared lengths of a's and b's rows.
void gram(int threads, Array a, Array b, Reading reading, Array products, Array squares) {
  const Index c = a.size[2], columns = products.size[3], parts = products.size[1];
  const Index floats = (c + columns) * TILE_STRIDE + DotProducts::floats(c, columns);
  parallel(threads, products.size[0] * parts, floats, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Part part(a, task, parts);
    const Tile for_a = take_tile(scratch, c), for_b = take_tile(scratch, columns);
    const DotProducts sums(c, columns, scratch);
    float* lengths = squares.data ? row(squares, task / parts, task % parts).floats() : nullptr;
    if (lengths) memset(lengths, 0, 2 * c * sizeof(float));
    part.each_tile([&](Index at, Index count) {
      const Tile left = stage(part, a, {}, at, count, for_a), right = stage(part, b, reading, at, count, for_b);
      Lookahead ahead;
      part.look_ahead(ahead, a, at);
      part.look_ahead(ahead, b, at, reading.mirror_width);
      sums.add(left, right, count, &ahead);
      for (Index i = 0; lengths && i < c; ++i) {
        Vec of_left{}, of_right{};
        for (Index n = 0; n < count; n += LANES) {
          of_left += load(left[i] + n) * load(left[i] + n);
          of_right += load(right[i] + n) * load(right[i] + n);
        }
        lengths[i] += sum(of_left);
        lengths[c + i] += sum(of_right);
      }
    });
    sums.write(row(products, task / parts, task % parts).floats());
  });
}

// out = matrix . x + factors * y + added, where the last two terms may be absent and `added` may be `out`.
// matrix is [B, heads, c, c or 2c], with imaginary parts after real ones, and factors is [B, heads, c].
void mix(int threads, Array matrix, Array x, Reading reading, Array factors, Array y, Array added, Array out) {
  const Index c = x.size[2], inner = matrix.size[3], parts = ceil_div(x.size[3], PART);
  parallel(threads, x.size[0] * x.size[1] * parts, (c + inner) * TILE_STRIDE, [&](Index task, float* memory) {
    Scratch scratch{memory};
    const Part part(x, task, parts);
    const Tile input = take_tile(scratch, inner), mixed = take_tile(scratch, c);
    part.each_tile([&](Index at, Index count) {
      Lookahead ahead;
      part.look_ahead(ahead, x, at, reading.mirror_width);
      part.look_ahead(ahead, y, at);
      part.look_ahead(ahead, out, at);
      const bool direct = !y.data && in_place(out, count);
      const Tile result = direct ? Tile{part.of(out).floats() + at, out.stride[2]} : mixed;
      multiply(c, inner, count, part.matrix(matrix), stage(part, x, reading, at, count, input), result, &ahead);
      if (direct) return;
      for (Index i = 0; i < c; ++i) {
        const Row to = part.of(out, i) + at;
        if (!y.data) {
          to.write(count, mixed[i]);
          continue;
        }
        const Row scaled = part.of(y, i) + at, plain = added.data ? part.of(added, i) + at : Row{};
        const float factor = part.of(factors).floats()[i];
        for (Index n = 0; n < count; n += LANES) {
          const Vec total = load(mixed[i] + n) + factor * scaled.get(n, count - n);
          to.put(n, plain.data ? total + plain.get(n, count - n) : total, count - n);
        }
      }
    });
  });
}

}  // namespace
}  // namespace owinca
