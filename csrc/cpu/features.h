// Features in float32, float16 or bfloat16, read and written as vectors of floats.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <cmath>

#include "cpu/shuffles.h"

namespace hetkern {

using torch::headeronly::ScalarType;
using Words = Simd<kLanes>::Words;
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(2)));

HETKERN_INLINE Vector widened(Shorts bits, ScalarType type) {
#if defined(__AVX512F__)
  if (type == ScalarType::Half) return _mm512_cvtph_ps((__m256i)bits);
  return (Vector)((Words)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif defined(__F16C__)
  if (type == ScalarType::Half) return _mm256_cvtph_ps((__m128i)bits);
  return (Vector)((Words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  Vector x = (Vector)(__builtin_convertvector(bits, Words) << 16);
  for (int lane = 0; type == ScalarType::Half && lane < kLanes; ++lane)
    x[lane] = torch::headeronly::detail::fp16_ieee_to_fp32_value(bits[lane]);
  return x;
#endif
}

// Rounds to the nearest, and a tie to the even one.
HETKERN_INLINE Shorts narrowed(Vector x, ScalarType type) {
  if (type == ScalarType::BFloat16) {
    const Words bits = (Words)(x == x ? x : splat<kLanes>(NAN));
    return __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Shorts);
  }
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  Shorts bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = torch::headeronly::detail::fp16_ieee_from_fp32_value(x[lane]);
  return bits;
#endif
}

struct Features {
  void* start = nullptr;
  int64_t size = 0;
  ScalarType type = ScalarType::Float;

  Features(const OptionalTensor& tensor) {
    if (tensor) start = tensor->data_ptr(), size = tensor->numel(), type = tensor->scalar_type();
  }

  // The vector from this element on, for a caller that knows the type and that so many elements are left.
  HETKERN_INLINE Vector read_whole(int64_t at, ScalarType known) const {
    if (known == ScalarType::Float) return load<kLanes>(floats() + at);
    return widened(*reinterpret_cast<const Shorts*>(shorts() + at), known);
  }

  // The same, cut short only where the tensor ends.
  HETKERN_INLINE Vector read(int64_t at, ScalarType known) const {
    if (__builtin_expect(at + kLanes <= size, 1)) return read_whole(at, known);
    if (known == ScalarType::Float) return load_first<kLanes>(floats() + at, size - at);
    Shorts bits{};
    for (int lane = 0; lane < size - at; ++lane) bits[lane] = shorts()[at + lane];
    return widened(bits, known);
  }

  // So many elements as floats: where they lie, or else in `spare`, which has room for one vector more.
  HETKERN_INLINE const float* as_floats(int64_t at, int64_t count, float* spare) const {
    if (type == ScalarType::Float) return floats() + at;
    for (int64_t k = 0; k < count; k += kLanes) store(spare + k, read(at + k, type));
    return spare;
  }

  HETKERN_INLINE void write(int64_t at, Vector x, int count) const {
    if (type == ScalarType::Float) return store_first(floats() + at, x, count);
    const Shorts bits = narrowed(x, type);
    if (count == kLanes)
      *reinterpret_cast<Shorts*>(shorts() + at) = bits;
    else
      for (int lane = 0; lane < count; ++lane) shorts()[at + lane] = bits[lane];
  }

  float* floats() const { return static_cast<float*>(start); }
  uint16_t* shorts() const { return static_cast<uint16_t*>(start); }
};

}  // namespace hetkern
