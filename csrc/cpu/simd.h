// Vectors of floats, and a choice of their width by the processor at hand.
#pragma once

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "cpu/common.h"

namespace hetkern {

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

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define HETKERN_AVX512 1
template <typename Body>
__attribute__((target("avx512f,avx512vl,avx512dq,avx512bw,fma"), flatten)) void with_avx512(const Body& body) {
  body(std::integral_constant<int, 16>{});
}
#endif

#if defined(__x86_64__)
template <typename Body>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Body& body) {
  body(std::integral_constant<int, 8>{});
}
#endif

// Calls body(lanes), with everything that it calls compiled for the widest vectors here. `lanes` is the
// constant 16 or 8. ATEN_CPU_CAPABILITY=avx2 or =default narrows the choice, as it does torch's.
template <typename Body>
void with_simd(const Body& body) {
#if defined(__x86_64__)
  static const char* const cap = std::getenv("ATEN_CPU_CAPABILITY");
  static const bool avx2 =
      !(cap && !std::strcmp(cap, "default")) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef HETKERN_AVX512
  static const bool avx512 = avx2 && !(cap && !std::strcmp(cap, "avx2")) && __builtin_cpu_supports("avx512vl") &&
                             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (avx512) return with_avx512(body);
#endif
  if (avx2) return with_avx2(body);
#endif
  body(std::integral_constant<int, 8>{});
}

// Hands out [0, count) to threads a `grain` at a time, for work whose items differ much in cost.
class WorkQueue {
 public:
  WorkQueue(int64_t count, int64_t grain) : count_(count), grain_(grain) {}

  // Runs worker(lanes) once on each thread that has something to do; the worker calls `each`.
  template <typename Worker>
  void run(const Worker& worker) {
    parallel_for(0, (count_ + grain_ - 1) / grain_, 1, [&](int64_t, int64_t) { with_simd(worker); });
  }

  template <typename Visit>
  HETKERN_INLINE void each(const Visit& visit) {
    for (int64_t first; (first = next_.fetch_add(grain_, std::memory_order_relaxed)) < count_;)
      for (int64_t item = first; item < first + grain_ && item < count_; ++item) visit(item);
  }

 private:
  const int64_t count_, grain_;
  alignas(64) std::atomic<int64_t> next_{0};
};

}  // namespace hetkern
