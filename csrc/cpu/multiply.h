// Matrix products small enough to stay in one core's cache, where a BLAS call would spend its time packing.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace hetkern {

template <typename T>
struct Rows {
  T* first;
  int64_t stride;

  HETKERN_INLINE T* operator[](int64_t row) const { return first + row * stride; }
  HETKERN_INLINE Rows from(int64_t row, int64_t column = 0) const { return {first + row * stride + column, stride}; }
};

// A left operand is read one number at a time, so it may as well be transposed.
struct Strided {
  const float* first;
  int64_t down, across;

  HETKERN_INLINE float at(int64_t row, int64_t column) const { return first[row * down + column * across]; }
  HETKERN_INLINE Strided from(int64_t row, int64_t column) const {
    return {first + row * down + column * across, down, across};
  }
};

HETKERN_INLINE Strided as_is(Rows<float> a) { return {a.first, a.stride, 1}; }
HETKERN_INLINE Strided transposed(Rows<float> a) { return {a.first, 1, a.stride}; }

template <int Height, int Vectors>
HETKERN_INLINE void multiply_block(Rows<float> c, Strided a, Rows<float> b, int64_t depth) {
  Floats<kLanes> sum[Height][Vectors];
#pragma GCC unroll 32
  for (int n = 0; n < Height * Vectors; ++n)
    sum[n / Vectors][n % Vectors] = load<kLanes>(c[n / Vectors] + n % Vectors * kLanes);
  int64_t k = 0;
  do {
#pragma GCC unroll 32
    for (int n = 0; n < Height * Vectors; ++n)
      sum[n / Vectors][n % Vectors] += a.at(n / Vectors, k) * load<kLanes>(b[k] + n % Vectors * kLanes);
  } while (++k < depth);
#pragma GCC unroll 32
  for (int n = 0; n < Height * Vectors; ++n)
    store(c[n / Vectors] + n % Vectors * kLanes, sum[n / Vectors][n % Vectors]);
}

template <int Vectors>
HETKERN_INLINE void multiply_panel(Rows<float> c, Strided a, Rows<float> b, int64_t height, int64_t depth) {
  int64_t row = 0;
  for (; row + 6 <= height; row += 6) multiply_block<6, Vectors>(c.from(row), a.from(row, 0), b, depth);
  for (; row + 2 <= height; row += 2) multiply_block<2, Vectors>(c.from(row), a.from(row, 0), b, depth);
  if (row < height) multiply_block<1, Vectors>(c.from(row), a.from(row, 0), b, depth);
}

// c [height, width] += a [height, depth] b [depth, width], where width is a multiple of 16.
static void multiply(Rows<float> c, Strided a, Rows<float> b, int64_t height, int64_t width, int64_t depth) {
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
