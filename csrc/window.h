// Window cross-attention. All queries of a cell see the same 3 x 3 cells of keys, so each score is computed
// once and weighted for every window that holds it. Queries lie along the lanes: no softmax crosses them.
#pragma once

#include "products.h"

namespace owinca {
namespace {

constexpr Index QUERIES = 2 * LANES;

// Along one axis: the windows that hold a cell, as ranges of the cells that they cover together.
struct Reach {
  Index first_cell;
  int cells, windows = 0, begin[2], end[2];

  Reach(const Axis& axis, Index cell) {
    const Index last = min((cell - axis.first) / axis.step, axis.windows - 1);
    const Index first = axis.step == 1 ? max(cell - 1, 0) : last;
    first_cell = max(axis.first + first * axis.step, 0);
    for (Index window = first; window <= last; ++window, ++windows) {
      const Index start = axis.first + window * axis.step;
      begin[windows] = max(start, 0) - first_cell;
      cells = end[windows] = min(start + 2, axis.cells) - first_cell;
    }
  }
};

struct WindowProblem : Windows {
  Array q, k, v, mask, own_windows;
  const Index head_size = q.size[3] / heads;
  // Where a cell's queries leave lanes idle, a group of heads runs as one wide head. Each query then counts
  // once for each of them, with zeros in the others' channels.
  const Index group = heads_that_fit(), groups = heads / group, channels = group * head_size;

  Index heads_that_fit() const {
    const Index queries = down.cell * across.cell * stride * stride;
    Index count = 1;
    while (head_size % LANES == 0 && heads % (2 * count) == 0 && 2 * count * queries <= LANES && count < 4) count *= 2;
    return count;
  }
  Index padded() const { return round_up(channels); }
  Index most_keys() const { return min(3 * down.cell, down.size) * min(3 * across.cell, across.size); }
  Index tasks() const { return q.size[0] * down.cells * groups; }
  Index scratch() const { return most_keys() * (4 * padded() + 2 * QUERIES) + 4 * QUERIES * padded(); }
  bool masked(Index image, Index i, Index j) const { return mask.data && *row(mask, image, i, j).data; }

  // The axis without the windows that lie in this image's padding.
  Axis own(Axis axis, Index image, int which) const {
    if (!mask.data) return axis;
    axis.windows = row(own_windows, image).floats()[which];
    axis.cells = min(axis.cells, axis.first + (axis.windows - 1) * axis.step + 2);
    return axis;
  }

  // A cell's queries along an axis of `length`. The last cell takes what rounding down left over.
  Index queries(const Axis& axis, Index cell, Index length) const {
    const Index side = axis.cell * stride;
    return min(cell + 1 < axis.cells ? side : side + stride - 1, length - cell * side);
  }
};

// A task: one group of heads, for one row of an image's cells.
struct Strip {
  const Index image, channel, y;
  const Axis down, across;

  Strip(const WindowProblem& p, Index task)
      : image(task / p.groups / p.down.cells), channel(task % p.groups * p.channels), y(task / p.groups % p.down.cells),
        down(p.own(p.down, image, 0)), across(p.own(p.across, image, 1)) {}

  Index cells() const { return y < down.cells ? across.cells : 0; }
};

// One cell of a task: its unmasked keys, gathered cell by cell, and a tile of its queries at a time.
struct Cell {
  const WindowProblem& p;
  const Index image, channel, y, x, channels = p.channels, padded = p.padded();
  const Reach down, across;
  const Index query_columns, queries;
  const float temperature = p.scale ? p.scale : 1 / __builtin_sqrtf(p.head_size);
  Index keys = 0, first_key[10];
  // The windows that have a key, each as its cells that have one.
  int windows = 0, member_counts[4], members[4][4];
  Tile k, v, scores, columns;

  Cell(const WindowProblem& p, const Strip& strip, Index x, Scratch& scratch)
      : p(p), image(strip.image), channel(strip.channel), y(strip.y), x(x), down(strip.down, y), across(strip.across, x),
        query_columns(p.queries(strip.across, x, p.q.size[2])),
        queries(p.queries(strip.down, y, p.q.size[1]) * query_columns * p.group) {
    k = key_tile(scratch), v = key_tile(scratch), scores = score_tile(scratch);
    columns = {scratch.take(padded * QUERIES), QUERIES};
    const auto gather = [&](Index key, Index i, Index j) {
      (row(p.k, image, i, j) + channel).read(channels, k[key]);
      (row(p.v, image, i, j) + channel).read(channels, v[key]);
    };
    int z = first_key[0] = 0;
    each_key(gather, [&](Index so_far) { first_key[++z] = keys = so_far; });
    for (int u = 0; u < down.windows; ++u)
      for (int w = 0; w < across.windows; ++w) {
        int count = 0;
        for (int i = down.begin[u]; i < down.end[u]; ++i)
          for (int j = across.begin[w]; j < across.end[w]; ++j)
            if (has_keys(i * across.cells + j)) members[windows][count++] = i * across.cells + j;
        if (count) member_counts[windows++] = count;
      }
  }

  bool has_keys(int z) const { return first_key[z + 1] > first_key[z]; }
  static Index extent(const Axis& axis, Index cell) { return min(axis.cell, axis.size - cell * axis.cell); }
  Tile key_tile(Scratch& scratch) const { return {scratch.take(p.most_keys() * padded), padded}; }
  Tile score_tile(Scratch& scratch) const { return {scratch.take(p.most_keys() * QUERIES), QUERIES}; }
  Tile query_tile(Scratch& scratch) const { return {scratch.take(QUERIES * padded), padded}; }

  template <class Visit, class EndCell>
  ALWAYS_INLINE void each_key(const Visit& visit, const EndCell& end_cell) const {
    Index key = 0;
    for (Index u = down.first_cell; u < down.first_cell + down.cells; ++u)
      for (Index w = across.first_cell; w < across.first_cell + across.cells; ++w) {
        const Index top = u * p.down.cell, bottom = top + extent(p.down, u);
        const Index left = w * p.across.cell, right = left + extent(p.across, w);
        for (Index i = top; i < bottom; ++i)
          for (Index j = left; j < right; ++j)
            if (!p.masked(image, i, j)) visit(key++, i, j);
        end_cell(key);
      }
  }

  template <class Visit>
  ALWAYS_INLINE void each_query(const Array& map, Index first, Index count, const Visit& visit) const {
    const Row corner = row(map, image, y * p.down.cell * p.stride, x * p.across.cell * p.stride) + channel;
    const Index pixel = first / p.group, head_size = p.head_size;  // tiles start at a group's first head
    for (Index n = 0, i = pixel / query_columns, j = pixel % query_columns, own = 0; n < count; ++n) {
      visit(n, corner + (i * map.stride[1] + j * map.stride[2] + own), own);
      if ((own += head_size) < channels) continue;
      own = 0;
      if (++j == query_columns) j = 0, ++i;
    }
  }

  // out[key][query] = against[key] . map[query]. `rows` keeps the queries, one in each row.
  void dot(const Array& map, Index first, Index count, Tile rows, Tile against, Tile out) const {
    const Index head_size = p.head_size;
    if (p.group > 1) memset(rows.data, 0, count * rows.stride * sizeof(float));
    each_query(map, first, count, [&](Index n, Row query, Index own) { query.read(head_size, rows[n] + own); });
    // Heads lie side by side, so the next tile's lines are too far apart for the hardware to foresee.
    each_query(map, first + count, min(QUERIES, queries - first - count),
               [](Index, Row query, Index) { prefetch(query); });
    transpose_tile(count, channels, rows, columns);
    multiply(keys, channels, count, against.matrix(), columns, out);
  }

  // map[query] = the sum over keys of weights[key][query] * values[key].
  void combine(Tile weights, Tile values, Index first, Index count, Tile rows, const Array& map) const {
    each_query(map, first, count, [](Index, Row query, Index) { prefetch(query); });
    multiply(count, keys, channels, weights.matrix().transposed(), values, rows);
    const Index head_size = p.head_size;
    each_query(map, first, count, [&](Index n, Row query, Index own) { query.write(head_size, rows[n] + own); });
  }

  // Turns one vector of queries' scores into weights, summed over the windows. With BACKWARD, it also turns
  // `slopes` from the weights' gradient into the gradient of q . k.
  template <bool BACKWARD>
  void softmax(Index lane, Tile slopes) const {
    const int cells = down.cells * across.cells;
    const float rate = temperature * LOG2_E;
    // Each cell keeps its own maximum: a shared one would underflow a window far below its neighbour.
    Vec top[9], mass[9], moment[9], share[9], shift[9];
    for (int z = 0; z < cells; ++z) {
      share[z] = shift[z] = Vec{};
      if (!has_keys(z)) continue;
      float *const begin = scores[first_key[z]] + lane, *const end = scores[first_key[z + 1]] + lane;
      Vec highest = load(begin), total{}, weighted{};
      for (float* s = begin + QUERIES; s != end; s += QUERIES) highest = max(highest, load(s));
      float* s = begin;
      const auto exponentiate = [&](auto& powers) {
        UNROLL for (Vec& power : powers) power = (load(s + (&power - powers) * QUERIES) - highest) * rate;
        exp2(powers);
        UNROLL for (const Vec& power : powers) {
          store(s, power);
          total += power;
          if (BACKWARD) weighted += power * load(slopes.data + (s - scores.data));
          s += QUERIES;
        }
      };
      for (Vec four[4]; end - s >= 4 * QUERIES;) exponentiate(four);
      for (Vec one[1]; s != end;) exponentiate(one);
      top[z] = highest, mass[z] = total, moment[z] = weighted;
    }
    const float portion = p.mean ? 1.f / windows : 1.f;
    for (int w = 0; w < windows; ++w) {
      const int *const member = members[w], count = member_counts[w];
      Vec highest = top[member[0]], level[4], total{}, weighted{};
      for (int m = 1; m < count; ++m) highest = max(highest, top[member[m]]);
      for (int m = 0; m < count; ++m) {
        level[m] = exp2((top[member[m]] - highest) * rate);
        total += level[m] * mass[member[m]];
        if (BACKWARD) weighted += level[m] * moment[member[m]];
      }
      const Vec inverse = 1 / total;
      for (int m = 0; m < count; ++m) {
        const Vec part = level[m] * inverse * portion;
        share[member[m]] += part;
        if (BACKWARD) shift[member[m]] += part * (weighted * inverse);
      }
    }
    for (int z = 0; z < cells; ++z) {
      const Vec weight = share[z], gain = weight * temperature, offset = shift[z] * temperature;
      for (Index at = first_key[z] * QUERIES + lane, end = first_key[z + 1] * QUERIES; at < end; at += QUERIES) {
        const Vec power = load(scores.data + at);
        store(scores.data + at, power * weight);
        if (BACKWARD) store(slopes.data + at, power * (load(slopes.data + at) * gain - offset));
      }
    }
  }
};

// q and out are the fine map, and k and v are [B, H, W, C]. `mask`, if present, is bool [B, H, W], true for a key
// to ignore, and `own_windows` is float [B, 2], as in window/coverage.py. Queries that meet no key are not written.
void window_forward(int threads, Array q, Array k, Array v, Array out, Array mask, Array own_windows, Windows windows) {
  const WindowProblem problem{windows, q, k, v, mask, own_windows};
  parallel(threads, problem.tasks(), problem.scratch(), [&](Index task, float* memory) {
    const Strip strip(problem, task);
    for (Index x = 0; x < strip.cells(); ++x) {
      Scratch scratch{memory};
      const Cell cell(problem, strip, x, scratch);
      if (!cell.keys) continue;
      const Tile rows = cell.query_tile(scratch);
      for (Index first = 0; first < cell.queries; first += QUERIES) {
        const Index count = min(QUERIES, cell.queries - first);
        cell.dot(q, first, count, rows, cell.k, cell.scores);
        for (Index lane = 0; lane < count; lane += LANES) cell.softmax<false>(lane, {});
        cell.combine(cell.scores, cell.v, first, count, rows, out);
      }
    }
  });
}

// k_sums and v_sums are float zeros of [B * 3, H, W, C]. A row of cells adds to the copy numbered by its index
// modulo 3, so no two tasks share a sum, and the result does not depend on the threads.
void window_backward(int threads, Array grad, Array q, Array k, Array v, Array q_grad, Array k_sums, Array v_sums,
                     Array mask, Array own_windows, Windows windows) {
  const WindowProblem problem{windows, q, k, v, mask, own_windows};
  parallel(threads, problem.tasks(), problem.scratch(), [&](Index task, float* memory) {
    const Strip strip(problem, task);
    for (Index x = 0; x < strip.cells(); ++x) {
      Scratch scratch{memory};
      const Cell cell(problem, strip, x, scratch);
      if (!cell.keys) continue;
      const Index size = cell.channels;
      const Tile q_rows = cell.query_tile(scratch), grad_rows = cell.query_tile(scratch);
      const Tile k_grad = cell.key_tile(scratch), v_grad = cell.key_tile(scratch), slopes = cell.score_tile(scratch);
      for (Tile sums : {k_grad, v_grad}) memset(sums.data, 0, cell.keys * sums.stride * sizeof(float));
      for (Index first = 0; first < cell.queries; first += QUERIES) {
        const Index count = min(QUERIES, cell.queries - first);
        cell.dot(q, first, count, q_rows, cell.k, cell.scores);
        cell.dot(grad, first, count, grad_rows, cell.v, slopes);
        for (Index lane = 0; lane < count; lane += LANES) cell.softmax<true>(lane, slopes);
        multiply<true>(cell.keys, count, size, cell.scores.matrix(), grad_rows, v_grad);
        multiply<true>(cell.keys, count, size, slopes.matrix(), q_rows, k_grad);
        cell.combine(slopes, cell.k, first, count, q_rows, q_grad);
      }
      const auto add_to_sums = [&](Index key, Index i, Index j) {
        const Index copy = cell.image * 3 + cell.y % 3;
        const Row k_sum = row(k_sums, copy, i, j) + cell.channel, v_sum = row(v_sums, copy, i, j) + cell.channel;
        for (Index n = 0; n < size; n += LANES) {
          k_sum.put(n, k_sum.get(n, size - n) + load(k_grad[key] + n), size - n);
          v_sum.put(n, v_sum.get(n, size - n) + load(v_grad[key] + n), size - n);
        }
      };
      cell.each_key(add_to_sums, [](Index) {});
    }
  });
}

}  // namespace
}  // namespace owinca
