// Matrix products small enough to stay in one core's cache, where a BLAS call would spend its time packing.
#pragma once

#include <algorithm>

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace hetkern {

template <int Height, int Vectors>
HETKERN_INLINE void multiply_block(Matrix c, Strided a, Matrix b, int64_t depth) {
  Vector sum[Height][Vectors] = {};
  int64_t k = 0;
  do {
#pragma GCC unroll 32
    for (int n = 0; n < Height * Vectors; ++n)
      sum[n / Vectors][n % Vectors] += a.at(n / Vectors, k) * load<kLanes>(b[k] + n % Vectors * kLanes);
  } while (++k < depth);
#pragma GCC unroll 32
  for (int n = 0; n < Height * Vectors; ++n) {
    float* to = c[n / Vectors] + n % Vectors * kLanes;
    store(to, load<kLanes>(to) + sum[n / Vectors][n % Vectors]);
  }
}

template <int Vectors>
HETKERN_INLINE void multiply_panel(Matrix c, Strided a, Matrix b, int64_t height, int64_t depth) {
  int64_t row = 0;
  for (; row + 6 <= height; row += 6) multiply_block<6, Vectors>(c.from(row), a.from(row, 0), b, depth);
  for (; row + 2 <= height; row += 2) multiply_block<2, Vectors>(c.from(row), a.from(row, 0), b, depth);
  if (row < height) multiply_block<1, Vectors>(c.from(row), a.from(row, 0), b, depth);
}

// c [height, width] += a [height, depth] b [depth, width], where width is a multiple of 16.
[[gnu::noinline]] inline void multiply(Matrix c, Strided a, Matrix b, int64_t height, int64_t width, int64_t depth) {
  // Six rows of sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16. A panel of b stays in the L1 cache.
  constexpr int kVectors = kLanes / 4, kPanel = kLanes * kVectors;
  constexpr int64_t kDepth = 4096 / kPanel;
  for (int64_t k = 0; k < depth; k += kDepth) {
    const int64_t deep = std::min(kDepth, depth - k);
    int64_t column = 0;
    for (; column + kPanel <= width; column += kPanel)
      multiply_panel<kVectors>(c.from(0, column), a.from(0, k), b.from(k, column), height, deep);
    for (; column < width; column += kLanes)
      multiply_panel<1>(c.from(0, column), a.from(0, k), b.from(k, column), height, deep);
  }
}

}  // namespace hetkern
