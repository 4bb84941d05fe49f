// The two small matrix products that the kernels are made of. Both work on float tiles in cache.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

// Read one element at a time, so either axis can be the contiguous one.
struct Matrix {
  const float* data;
  Index row_stride, column_stride;
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Rows of whole vectors.
struct Tile {
  float* data;
  Index stride;
  ALWAYS_INLINE float* operator[](Index i) const { return data + i * stride; }
  Tile from_row(Index i) const { return {data + i * stride, stride}; }
  Matrix matrix() const { return {data, stride, 1}; }
};

// The rows of the tile that comes next. Each block of a product prefetches one as it goes, so that memory
// traffic overlaps the arithmetic: tiles have more rows than hardware prefetchers follow.
struct Lookahead {
  static constexpr int CAPACITY = 192;
  const char* rows[CAPACITY];
  int count = 0, taken = 0;

  void add(Row first, Index stride, Index how_many) {
    for (Index i = 0; i < how_many && count < CAPACITY; ++i) rows[count++] = (first + i * stride).data;
  }
  ALWAYS_INLINE const char* next(const void* otherwise) {
    return taken < count ? rows[taken++] : static_cast<const char*>(otherwise);
  }
};

// Blocks of this many rows by two vectors fill the registers with sums.
constexpr int BLOCK_ROWS = LANES == 16 ? 8 : 6;

template <int ROWS, int VECTORS, bool ADD, bool PREFETCH>
ALWAYS_INLINE void multiply_block(Index inner, Matrix a, Tile b, Tile c, const char* coming, Index step) {
  Vec sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS; ++i)
    UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] = ADD ? load(c[i] + j * LANES) : Vec{};
  do {
    if (PREFETCH) __builtin_prefetch(coming, 0, 2), coming += step;
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Vec factor = splat(a.data[i * a.row_stride]);
      UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] += factor * load(b.data + j * LANES);
    }
    a.data += a.column_stride;
    b.data += b.stride;
  } while (--inner);
  UNROLL for (int i = 0; i < ROWS; ++i)
    UNROLL for (int j = 0; j < VECTORS; ++j) store(c[i] + j * LANES, sums[i][j]);
}

// c = a * b, or c += a * b, for a of rows x inner and b of inner x columns, rounded up to whole vectors.
template <bool ADD = false, int ROWS = BLOCK_ROWS>
__attribute__((noinline)) void multiply(Index rows, Index inner, Index columns, Matrix a, Tile b, Tile c,
                                        Lookahead* ahead = nullptr) {
  const Index step = ahead ? ceil_div(TILE * sizeof(float), inner) : 0;
  for (; rows >= ROWS; rows -= ROWS, a.data += ROWS * a.row_stride, c = c.from_row(ROWS))
    for (Index j = 0; j < columns; j += 2 * LANES) {
      const Tile from{b.data + j, b.stride}, to{c.data + j, c.stride};
      if (j + LANES >= columns) multiply_block<ROWS, 1, ADD, false>(inner, a, from, to, nullptr, 0);
      else if (const char* coming = ahead ? ahead->next(nullptr) : nullptr)
        multiply_block<ROWS, 2, ADD, true>(inner, a, from, to, coming, step);
      else multiply_block<ROWS, 2, ADD, false>(inner, a, from, to, nullptr, 0);
    }
  if constexpr (ROWS > 1)
    if (rows) multiply<ADD, (ROWS > 4 ? 4 : ROWS - 1)>(rows, inner, columns, a, b, c, ahead);
}

// a * b^T over many tiles, with a vector for each sum so that lanes are added up only once.
struct DotProducts {
  Index rows, columns;
  float* sums;

  static Index floats(Index rows, Index columns) { return round_up(rows, 4) * round_up(columns, 2) * LANES; }
  DotProducts(Index rows, Index columns, Scratch& scratch)
      : rows(rows), columns(columns), sums(scratch.take(floats(rows, columns))) {
    memset(sums, 0, floats(rows, columns) * sizeof(float));
  }
  ALWAYS_INLINE float* at(Index i, Index j) const { return sums + (i * round_up(columns, 2) + j) * LANES; }

  __attribute__((noinline)) void add(Tile a, Tile b, Index length, Lookahead* ahead = nullptr) const {
    for (Index i = 0; i < rows; i += 4)
      for (Index j = 0; j < columns; j += 2) {
        const float *left[4], *right[2] = {b[j], b[min(j + 1, columns - 1)]};
        UNROLL for (int u = 0; u < 4; ++u) left[u] = a[min(i + u, rows - 1)];
        Vec block[4][2] = {};
        const float* coming = ahead ? reinterpret_cast<const float*>(ahead->next(left[0])) : left[0];
        for (Index n = 0; n < length; n += LANES) {
          __builtin_prefetch(coming + n, 0, 2);
          const Vec first = in_register(load(right[0] + n)), second = in_register(load(right[1] + n));
          UNROLL for (int u = 0; u < 4; ++u) {
            const Vec value = in_register(load(left[u] + n));
            block[u][0] += value * first;
            block[u][1] += value * second;
          }
        }
        UNROLL for (int u = 0; u < 8; ++u) {
          float* total = at(i + u / 2, j + u % 2);
          store(total, load(total) + block[u / 2][u % 2]);
        }
      }
  }

  void write(float* to) const {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < columns; ++j) *to++ = sum(load(at(i, j)));
  }
};

// to[j][i] = from[i][j], in whole squares of vectors.
inline void transpose_tile(Index rows, Index columns, Tile from, Tile to) {
  for (Index i = 0; i < rows; i += LANES)
    for (Index j = 0; j < columns; j += LANES) {
      Vec square[LANES];
      UNROLL for (int u = 0; u < LANES; ++u) square[u] = load(from[i + u] + j);
      transpose_square(square);
      UNROLL for (int u = 0; u < LANES; ++u) store(to[j + u] + i, square[u]);
    }
}

}  // namespace
}  // namespace owinca
