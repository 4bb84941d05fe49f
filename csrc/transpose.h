// Swaps the last two axes, as in a change between channels-last and planar maps.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

// out [G, columns, rows] from x [G, rows, columns], converting the dtype.
void transpose(int threads, Array x, Array out) {
  constexpr Index BLOCK = 128;
  const Index rows = x.size[1], columns = x.size[2], down = ceil_div(rows, BLOCK), across = ceil_div(columns, BLOCK);
  parallel(threads, x.size[0] * down * across, 0, [&](Index task, float*) {
    const Index top = task / across % down * BLOCK, left = task % across * BLOCK;
    const Row from = row(x, task / across / down), to = row(out, task / across / down);
    for (Index j = left; j < min(left + BLOCK, columns); j += LANES)
      for (Index i = top; i < min(top + BLOCK, rows); i += LANES) {
        Vec square[LANES];
        UNROLL for (int u = 0; u < LANES; ++u) square[u] =
            from.get((i + u) * x.stride[1] + j, i + u < rows ? columns - j : 0);
        transpose_square(square);
        UNROLL for (int u = 0; u < LANES; ++u)
            to.put((j + u) * out.stride[1] + i, square[u], j + u < columns ? rows - i : 0);
      }
  });
}

}  // namespace
}  // namespace owinca
