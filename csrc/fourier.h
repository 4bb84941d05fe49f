// FFTs of real maps, one plane at a time and in cache. Each lane of a vector has a transform of its own.
#pragma once

#include "rows.h"

namespace owinca {
namespace {

// exp(-i * angle).
struct Root {
  float cosine, sine;
};

struct Complex {
  Vec real, imaginary;

  ALWAYS_INLINE Vec& part(int which) { return which ? imaginary : real; }
  ALWAYS_INLINE Complex operator+(Complex z) const { return {real + z.real, imaginary + z.imaginary}; }
  ALWAYS_INLINE Complex operator-(Complex z) const { return {real - z.real, imaginary - z.imaginary}; }
  ALWAYS_INLINE Complex operator*(float x) const { return {real * x, imaginary * x}; }
  ALWAYS_INLINE Complex operator*(Complex z) const {
    return {real * z.real - imaginary * z.imaginary, real * z.imaginary + imaginary * z.real};
  }
  ALWAYS_INLINE Complex operator*(Root root) const { return *this * Complex{splat(root.cosine), splat(-root.sine)}; }
  ALWAYS_INLINE Complex over_i() const { return {imaginary, -real}; }
  ALWAYS_INLINE Complex conjugate() const { return {real, -imaginary}; }
  // Swapping the parts before and after a transform makes it the inverse one.
  ALWAYS_INLINE Complex swapped() const { return {imaginary, real}; }
  ALWAYS_INLINE Vec dot(Complex z) const { return real * z.real + imaginary * z.imaginary; }
};

inline Complex* take_complex(Scratch& scratch, Index count) {
  return reinterpret_cast<Complex*>(scratch.take(2 * LANES * count));
}

// Stretches of memory that a task or the next will touch. An FFT fetches them as it goes, to overlap its arithmetic.
class Upcoming {
 public:
  void add(Row first, Index count) { starts[stretches] = first.data, ends[stretches++] = (first + count).data; }
  ALWAYS_INLINE void fetch(int lines) {
    if (current == stretches) return;
    UNROLL for (int i = 0; i < lines; ++i) __builtin_prefetch(starts[current] + 64 * i, 0, 2);
    current += (starts[current] += 64 * lines) >= ends[current];
  }

 private:
  const char *starts[6], *ends[6];
  int stretches = 0, current = 0;
};

// The DFT of R values, for a power of two.
template <int R>
ALWAYS_INLINE void butterfly(Complex (&z)[R]) {
  if constexpr (R > 1) {
    Complex even[R / 2], odd[R / 2];
    UNROLL for (int k = 0; k < R / 2; ++k) even[k] = z[2 * k], odd[k] = z[2 * k + 1];
    butterfly(even);
    butterfly(odd);
    UNROLL for (int k = 0; k < R / 2; ++k) {
      const int eighths = 8 * k / R;
      Complex turned = eighths & 2 ? odd[k].over_i() : odd[k];
      if (eighths & 1) turned = (turned + turned.over_i()) * 0.70710678f;
      z[k] = even[k] + turned;
      z[k + R / 2] = even[k] - turned;
    }
  }
}

// A complex FFT of any size, in place. A prime factor p takes about p operations for each value.
class Fft {
 public:
  const Index size;

  explicit Fft(Index size) : size(size), roots(new Root[size]), places(new Index[size]) {
    for (Index rest = size, radix = 8; rest > 1;) {
      if (rest % radix == 0) radices[passes++] = radix, rest /= radix;
      else radix = radix == 2 ? 3 : radix % 2 ? radix + 2 : radix / 2;
    }
    for (Index k = 0; k < size; ++k) {
      const double angle = 6.283185307179586 * k / size;
      roots[k] = {float(__builtin_cos(angle)), float(__builtin_sin(angle))};
      places[k] = 0;
      for (Index i = 0, digits = k, span = size; i < passes; digits /= radices[i++])
        places[k] += digits % radices[i] * (span /= radices[i]);
    }
  }
  Fft(const Fft&) = delete;
  ~Fft() { delete[] roots, delete[] places; }

  // Where `run` leaves frequency k.
  ALWAYS_INLINE Index place(Index k) const { return places[k]; }

  // `spare` has room for `size` values.
  void run(Complex* z, Complex* spare, Upcoming& upcoming) const {
    for (Index i = 0, length = size; i < passes; length /= radices[i++]) switch (radices[i]) {
        case 2: pass<2>(z, length, upcoming); break;
        case 3: pass<3>(z, length, upcoming); break;
        case 4: pass<4>(z, length, upcoming); break;
        case 5: pass<5>(z, length, upcoming); break;
        case 7: pass<7>(z, length, upcoming); break;
        case 8: pass<8>(z, length, upcoming); break;
        case 11: pass<11>(z, length, upcoming); break;
        case 13: pass<13>(z, length, upcoming); break;
        default: pass<1>(z, length, upcoming, radices[i], spare);
      }
  }

 private:
  Root* const roots;
  Index* const places;
  Index radices[64], passes = 0;

  // Splits each transform of `length` into `radix` shorter ones. R is the radix, or 1 for any odd one.
  template <int R>
  __attribute__((noinline)) void pass(Complex* z, Index length, Upcoming& upcoming, Index any = 0,
                                      Complex* spare = nullptr) const {
    const Index radix = R > 1 ? R : any, span = length / radix, step = size / length, root_step = size / radix;
    const Root* const twiddles = roots;
    Root own_roots[R];
    UNROLL for (int k = 0; k < R; ++k) own_roots[k] = roots[k * root_step];
    for (Index j = 0; j < span; ++j)
      for (Index first = j; first < size; first += length) {
        upcoming.fetch(R);
        Complex *const at = z + first, values[R];
        const auto put = [&](Index k, Complex value) __attribute__((always_inline)) {
          at[k * span] = k && j ? value * twiddles[j * k * step] : value;
        };
        if constexpr (R % 2 == 0) {
          UNROLL for (int k = 0; k < R; ++k) values[k] = at[k * span];
          butterfly(values);
          UNROLL for (int k = 0; k < R; ++k) put(k, values[k]);
        } else {
          // Opposite values share a cosine and a sine, and so do opposite frequencies.
          Complex *const folded = R > 1 ? values : spare, total = folded[0] = at[0];
          UNROLL for (Index k = 1; k <= radix / 2; ++k) {
            const Complex a = at[k * span], b = at[(radix - k) * span];
            total = total + (folded[k] = a + b);
            folded[radix - k] = a - b;
          }
          put(0, total);
          UNROLL for (Index q = 1; q <= radix / 2; ++q) {
            Complex even = folded[0], odd{};
            Index turn = 0;
            UNROLL for (Index k = 1; k <= radix / 2; ++k) {
              turn += turn + q < radix ? q : q - radix;
              const Root root = R > 1 ? own_roots[turn] : twiddles[turn * root_step];
              even = even + folded[k] * root.cosine;
              odd = odd + folded[radix - k] * root.sine;
            }
            put(q, even + odd.over_i());
            put(radix - q, even - odd.over_i());
          }
        }
      }
  }
};

// Transforms a band of real rows. Half of them ride as the imaginary parts of the others.
struct RowTransform {
  static constexpr Index BAND = 2 * LANES;
  const Fft& fft;
  const Index width = fft.size, bins = width / 2 + 1;
  float* const pixels;  // the band, row after row
  Complex *const line, *const spare;
  Complex* const halves[2];  // each half's spectrum, with a row in each lane
  mutable Upcoming upcoming;

  static Index floats(Index width) { return 5 * BAND * (width + LANES); }
  RowTransform(const Fft& fft, Scratch& scratch)
      : fft(fft), pixels(scratch.take(BAND * (width + LANES))), line(take_complex(scratch, width + LANES)),
        spare(take_complex(scratch, width + LANES)),
        halves{take_complex(scratch, width + LANES), take_complex(scratch, width + LANES)} {}

  // From the first `rows` of `pixels` to `halves`.
  __attribute__((noinline)) void forward(Index rows) const {
    memset(pixels + rows * width, 0, (round_up(rows) - rows) * width * sizeof(float));
    for (int half = 0; half < 2; ++half)
      for (Index j = 0; j < width; j += LANES) {
        Vec square[LANES];
        if (half * LANES < rows) {
          UNROLL for (int u = 0; u < LANES; ++u) square[u] = load(pixels + (half * LANES + u) * width + j);
          transpose_square(square);
          UNROLL for (int u = 0; u < LANES; ++u) line[j + u].part(half) = square[u];
        } else {
          UNROLL for (int u = 0; u < LANES; ++u) line[j + u].part(half) = Vec{};
        }
      }
    fft.run(line, spare, upcoming);
    for (Index v = 0; v < bins; ++v) {
      const Complex own = line[fft.place(v)] * 0.5f, opposite = line[fft.place(v ? width - v : 0)].conjugate() * 0.5f;
      halves[0][v] = own + opposite;
      halves[1][v] = (own - opposite).over_i();
    }
  }

  // From `halves`, whose lanes past `rows` must be zero, to `pixels`. It does not normalise.
  __attribute__((noinline)) void inverse(Index rows) const {
    for (Index v = 0; v < bins; ++v) {
      const Complex a = halves[0][v], b = halves[1][v];
      if (v == 0 || 2 * v == width) {
        line[v] = Complex{a.real, b.real}.swapped();
      } else {
        line[v] = (a - b.over_i()).swapped();
        line[width - v] = (a + b.over_i()).conjugate().swapped();
      }
    }
    fft.run(line, spare, upcoming);
    // A row's last vector runs into the next row, whose start is therefore written later.
    for (int half = 0; half * LANES < rows; ++half)
      for (Index j = round_up(width) - LANES; j >= 0; j -= LANES) {
        Vec square[LANES];
        UNROLL for (int u = 0; u < LANES; ++u) square[u] = line[fft.place(min(j + u, width - 1))].part(1 - half);
        transpose_square(square);
        UNROLL for (int u = 0; u < LANES; ++u) store(pixels + (half * LANES + u) * width + j, square[u]);
      }
  }
};

// rfft2 and its inverse, neither normalised.
struct PlaneTransform {
  static constexpr Index BAND = RowTransform::BAND;
  const Fft& fft;
  const RowTransform band;
  const Index height = fft.size, width = band.width, bins = band.bins, tall = round_up(height);
  Complex *const columns, *const spare;  // columns has `tall` values for each vector of bins
  float *const real, *const imaginary;   // the half spectrum, [height, bins], with room for a vector past it

  static Index padded_bins(Index height, Index width) { return round_up(height * (width / 2 + 1)) + LANES; }
  static Index floats(Index height, Index width) {
    return RowTransform::floats(width) + 2 * round_up(height) * (round_up(width / 2 + 1) + LANES) +
           2 * padded_bins(height, width);
  }
  PlaneTransform(const Fft& down, const Fft& across, Scratch& scratch)
      : fft(down), band(across, scratch), columns(take_complex(scratch, tall * ceil_div(bins, LANES))),
        spare(take_complex(scratch, tall)), real(scratch.take(padded_bins(height, width))),
        imaginary(scratch.take(padded_bins(height, width))) {}

  ALWAYS_INLINE Complex get(Index n) const { return {load(real + n), load(imaginary + n)}; }
  ALWAYS_INLINE void put(Index n, Complex z) const { store(real + n, z.real), store(imaginary + n, z.imaginary); }

  // read(first, count, to) supplies a stretch of the plane's pixels.
  template <class Read>
  ALWAYS_INLINE void forward(const Read& read) const {
    for (Index top = 0; top < height; top += BAND) {
      const Index rows = min(BAND, height - top);
      read(top * width, rows * width, band.pixels);
      band.forward(rows);
      band_to_columns(top);
    }
    for (Index v = round_up(bins) - LANES; v >= 0; v -= LANES) {  // backwards, as in RowTransform::inverse
      fft.run(column(v), spare, band.upcoming);
      for (Index u = 0; u < height; ++u) put(u * bins + v, column(v)[fft.place(u)]);
    }
  }

  // write(first, count, from) takes a stretch of the plane's pixels, which it may change.
  template <class Write>
  ALWAYS_INLINE void inverse(const Write& write) const {
    for (Index v = 0; v < bins; v += LANES) {
      for (Index u = 0; u < height; ++u) column(v)[u] = get(u * bins + v).swapped();
      fft.run(column(v), spare, band.upcoming);
    }
    for (Index top = 0; top < height; top += BAND) {
      const Index rows = min(BAND, height - top);
      columns_to_band(top);
      band.inverse(rows);
      write(top * width, rows * width, band.pixels);
    }
  }

 private:
  ALWAYS_INLINE Complex* column(Index v) const { return columns + v / LANES * tall; }

  __attribute__((noinline)) void band_to_columns(Index top) const {
    for (int half = 0; half < 2 && top < height; ++half, top += LANES)
      for (Index v = 0; v < bins; v += LANES)
        for (int part = 0; part < 2; ++part) {
          Vec square[LANES];
          Complex *const from = band.halves[half] + v, *const to = column(v) + top;
          UNROLL for (int u = 0; u < LANES; ++u) square[u] = from[u].part(part);
          transpose_square(square);
          UNROLL for (int u = 0; u < LANES; ++u) to[u].part(part) = square[u];
        }
  }

  __attribute__((noinline)) void columns_to_band(Index top) const {
    for (int half = 0; half < 2; ++half, top += LANES)
      for (Index v = 0; v < bins; v += LANES)
        for (int part = 0; part < 2; ++part) {
          Vec square[LANES];
          Complex *const from = column(v), *const to = band.halves[half] + v;
          UNROLL for (int u = 0; u < LANES; ++u)
              square[u] = top + u < height ? from[fft.place(top + u)].part(1 - part) : Vec{};
          if (top < height) transpose_square(square);
          UNROLL for (int u = 0; u < LANES; ++u) to[u].part(part) = square[u];
        }
  }
};

// Multiplies the half spectrum of each row of x, [G, H * W], by turns, [2, W / 2 + 1, H], and transforms it back.
// Forward, offsets [G, H] gets each row's sum times lift [H]. Backward, offsets times lift is added to each row.
void shift_rows(int threads, Array x, Array turns, Array lift, bool backward, Array offsets, Array out) {
  const Index height = lift.size[0];
  const Fft across(x.size[1] / height);
  parallel(threads, x.size[0], RowTransform::floats(across.size), [&](Index plane, float* memory) {
    Scratch scratch{memory};
    const RowTransform band(across, scratch);
    band.upcoming.add(row(out, plane), x.size[1]);
    band.upcoming.add(row(x, plane + 1), x.size[1]);
    for (Index top = 0; top < height; top += band.BAND) {
      const Index rows = min(band.BAND, height - top);
      (row(x, plane) + top * band.width).read(rows * band.width, band.pixels);
      band.forward(rows);
      for (Index half = 0, y = top; half < 2; ++half, y += LANES) {
        Complex* const bins = band.halves[half];
        const Vec factor = row(lift, 0).get(y, height - y);
        if (!backward) row(offsets, plane).put(y, bins[0].real * factor, height - y);
        for (Index v = 0; v < band.bins; ++v) {
          const Complex turn{row(turns, 0, v).get(y, height - y), row(turns, 1, v).get(y, height - y)};
          bins[v] = bins[v] * (backward ? turn.conjugate() : turn);
        }
        if (backward) bins[0].real += row(offsets, plane).get(y, height - y) * factor;
      }
      band.inverse(rows);
      (row(out, plane) + top * band.width).write(rows * band.width, band.pixels);
    }
  });
}

}  // namespace
}  // namespace owinca
