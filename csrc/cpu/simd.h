// Vectors of floats. The library is built once for each instruction set, and Python loads the one that suits.
#pragma once

#include <cstring>

#include "cpu/common.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace hetkern {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

template <int Lanes>
struct Simd {
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  // Unlike memcpy, a store through this type tells the compiler that only floats have changed.
  typedef float Unaligned __attribute__((vector_size(4 * Lanes), aligned(4)));
  typedef uint32_t Words __attribute__((vector_size(4 * Lanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * Lanes)));
};

template <int Lanes>
using Floats = typename Simd<Lanes>::Floats;
using Vector = Floats<kLanes>;

template <int Lanes>
HETKERN_INLINE Floats<Lanes> load(const float* from) {
  return *reinterpret_cast<const typename Simd<Lanes>::Unaligned*>(from);
}

template <typename Vector>
HETKERN_INLINE void store(float* to, Vector x) {
  *reinterpret_cast<typename Simd<sizeof(Vector) / 4>::Unaligned*>(to) = x;
}

template <int Lanes>
HETKERN_INLINE Floats<Lanes> splat(float x) {
  return x - Floats<Lanes>{};
}

// `a` where either is NaN.
template <typename Vector>
HETKERN_INLINE Vector maximum(Vector a, Vector b) {
  return b > a ? b : a;
}

template <typename Vector>
HETKERN_INLINE Vector minimum(Vector a, Vector b) {
  return b < a ? b : a;
}

HETKERN_INLINE float sum(Floats<8> x) {
  Floats<4> half[2];
  std::memcpy(half, &x, sizeof x);
  const Floats<4> y = half[0] + half[1];
  return (y[0] + y[2]) + (y[1] + y[3]);
}

// e^x for x <= 88, within 3e-7 + 2e-8 |x|. Exactly 0 below -87, -inf included, so never denormal; NaN stays NaN.
template <typename Vector>
HETKERN_INLINE Vector exponential(Vector x) {
  using Words = typename Simd<sizeof(Vector) / 4>::Words;
  constexpr float kRound = 12582912.f + 127.f;  // adding it leaves a biased exponent in the low bits
  const Vector rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  // 2^r, in Estrin's form: callers wait on its latency more than on its throughput.
  const Vector r = x * 1.44269504f - n, r2 = r * r;
  const Vector series =
      (0.693146974f * r + 1.f) + r2 * ((0.0555073358f * r + 0.240222426f) + r2 * (0.00132647268f * r + 0.00967151234f));
  return x < -87.f ? Vector{} : series * (Vector)((Words)rounded << 23);
}

#ifdef __AVX512F__
// AVX-512 has an instruction for each end of the job. Results reach 0 through the denormals.
HETKERN_INLINE Floats<16> exponential(Floats<16> x) {
  const Floats<16> y = x * 1.44269504f, r = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats<16> series =
      ((((1.86713e-3f * r + 9.01703e-3f) * r + 5.579991e-2f) * r + 0.24016445f) * r + 0.69315131f) * r + 1.f;
  return _mm512_scalef_ps(series, y);
}
#endif

}  // namespace hetkern
