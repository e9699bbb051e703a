// Moves floats between lanes, and loads and stores part of a vector.
#pragma once

#include <utility>

#include "cpu/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace hetkern {

template <int Lanes>
using Ints = typename Simd<Lanes>::Ints;

template <int Lanes>
HETKERN_INLINE Ints<Lanes> lane_numbers() {
  alignas(64) static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints<Lanes> numbers;
  std::memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// These lanes of a and b, which are numbered on from a's.
template <int... kPicks, typename Vector>
HETKERN_INLINE Floats<sizeof...(kPicks)> shuffled(Vector a, Vector b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, kPicks...);
#else
  constexpr int kSize = sizeof a / 4;
  return Floats<sizeof...(kPicks)>{(kPicks < kSize ? a : b)[kPicks % kSize]...};
#endif
}

template <typename Vector, typename Pick, int... kLane>
HETKERN_INLINE auto shuffled(Vector a, Vector b, Pick pick, std::integer_sequence<int, kLane...>) {
  return shuffled<pick(kLane)...>(a, b);
}

// A vector of so many lanes, each of which is the lane pick(lane) of a and b.
template <int Lanes, typename Vector, typename Pick>
HETKERN_INLINE Floats<Lanes> shuffled(Vector a, Vector b, Pick pick) {
  return shuffled(a, b, pick, std::make_integer_sequence<int, Lanes>{});
}

// Combines the lanes that lie a multiple of kStep apart, and leaves the result in each of them.
template <int kStep = 1, typename Vector, typename Combine>
HETKERN_INLINE Vector folded(Vector x, Combine combine) {
  if constexpr (kStep == sizeof x / 4)
    return x;
  else
    return folded<2 * kStep>(combine(x, shuffled<sizeof x / 4>(x, x, [](int lane) { return lane ^ kStep; })), combine);
}

// In each lane, the one of 8 floats that `picks` names.
template <int Lanes>
HETKERN_INLINE Floats<Lanes> picked(const float* eight, Ints<Lanes> picks) {
#ifdef __AVX512F__
  if constexpr (Lanes == 16) return _mm512_permutexvar_ps((__m512i)picks, _mm512_castps256_ps512(load<8>(eight)));
#endif
#ifdef __AVX2__
  if constexpr (Lanes == 8) return _mm256_permutevar8x32_ps(load<8>(eight), (__m256i)picks);
#endif
  Floats<Lanes> x;
  for (int lane = 0; lane < Lanes; ++lane) x[lane] = eight[picks[lane]];
  return x;
}

// The lanes of a, then those of b.
template <typename Vector>
HETKERN_INLINE auto joined(Vector a, Vector b) {
  return shuffled<sizeof a / 2>(a, b, [](int lane) { return lane; });
}

#ifdef __AVX512F__
// GCC 11 finds no single instruction for this one.
HETKERN_INLINE Floats<16> joined(Floats<8> a, Floats<8> b) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(a), b, 1);
}
#endif

// So many lanes of x, from kFirst on.
template <int Lanes, int kFirst = 0, typename Vector>
HETKERN_INLINE Floats<Lanes> part(Vector x) {
  return shuffled<Lanes>(x, x, [](int lane) { return kFirst + lane; });
}

// The first `count` floats, from 1 to Lanes, and then zeros. It goes by halves, because masked loads and stores that
// miss the cache take up to twice as long on AMD's cores.
template <int Lanes>
HETKERN_INLINE Floats<Lanes> load_first(const float* from, int count) {
  constexpr int kHalf = Lanes / 2;
  if (count == Lanes) return load<Lanes>(from);
  if constexpr (kHalf == 1) {
    return Floats<2>{*from};
  } else {
    const int whole = count > kHalf ? kHalf : 0;
    const Floats<kHalf> rest = load_first<kHalf>(from + whole, count - whole);
    return whole ? joined(load<kHalf>(from), rest) : joined(rest, Floats<kHalf>{});
  }
}

template <typename Vector>
HETKERN_INLINE void store_first(float* to, Vector x, int count) {
  constexpr int kHalf = sizeof x / 8;
  if (count == 2 * kHalf) return store(to, x);
  if constexpr (kHalf == 1) {
    *to = x[0];
  } else {
    auto rest = part<kHalf>(x);
    if (count > kHalf) store(to, rest), rest = part<kHalf, kHalf>(x), to += kHalf, count -= kHalf;
    store_first(to, rest, count);
  }
}

// How many of so many lanes lie before `end`, for a vector that starts at `first`.
template <int Lanes>
HETKERN_INLINE int lanes_left(int64_t first, int64_t end) {
  return std::min<int64_t>(Lanes, end - first);
}

}  // namespace hetkern
