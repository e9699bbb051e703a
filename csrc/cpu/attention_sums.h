// Weighted sums of feature rows, for a group of 8 heads.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"

namespace hetkern {

// Columns added at a time. Each batch is summed from zero, which keeps the rounding error of a long row small.
constexpr int64_t kBatch = 64;

// The sum of each of 8 vectors.
HETKERN_INLINE Floats<8> sums_of(const Floats<8>* x) {
#if defined(__clang__) || __GNUC__ >= 12
  const auto fold = [](Floats<8> a, Floats<8> b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  };
  const Floats<8> low = fold(fold(x[0], x[1]), fold(x[2], x[3])), high = fold(fold(x[4], x[5]), fold(x[6], x[7]));
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
         __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
#else
  return Floats<8>{sum(x[0]), sum(x[1]), sum(x[2]), sum(x[3]), sum(x[4]), sum(x[5]), sum(x[6]), sum(x[7])};
#endif
}

// The dot products of two feature rows in the 8 heads from `first_head` on; 0 past the last head.
HETKERN_INLINE Floats<8> head_dots(const float* a, const float* b, Shape shape, int64_t first_head) {
  Floats<8> products[8];
#pragma GCC unroll 8
  for (int k = 0; k < 8; ++k) {
    products[k] = Floats<8>{};
    if (first_head + k < shape.heads)
      for (int64_t at = (first_head + k) * shape.width, end = at + shape.width; at < end; at += 8)
        products[k] += load<8>(a + at) * load<8>(b + at);
  }
  return sums_of(products);
}

// One sum for the edges whose score is positive, and one for the others.
class SignedSums {
 public:
  explicit SignedSums(Shape shape) : shape_(shape), span_(8 * shape.width), lines_(shape.width), head_of_(shape.width) {
    for (int64_t eighth = 0; eighth < shape.width; ++eighth) head_of_[eighth] = eighth * 8 / shape.width;
  }

  HETKERN_INLINE void clear() { empty_ = true; }

  // Sets the weights, by head, of the batch's k-th column and, in a vector of 16, of the next.
  template <typename Vector>
  HETKERN_INLINE void set_weights(int64_t k, Vector positive, Vector other) {
    store(weights_[0] + 8 * k, positive);
    store(weights_[1] + 8 * k, other);
  }

  // Adds these rows of a table. With kSided, a row holds a vector for each side; otherwise one serves both.
  template <bool kSided>
  HETKERN_INLINE void add(const float* table, const int32_t* ids, int64_t count, int64_t first_head) {
    const int64_t span = std::min<int64_t>(8, shape_.heads - first_head) * shape_.width;
    table += first_head * shape_.width;
    int64_t at = 0;
    for (; at + 4 * kLanes <= span; at += 4 * kLanes) add_tile<kLanes, 4, kSided>(table, ids, count, at);
    if (at + 2 * kLanes <= span) add_tile<kLanes, 2, kSided>(table, ids, count, at), at += 2 * kLanes;
    for (; at < span; at += 8) add_tile<8, 1, kSided>(table, ids, count, at);
    empty_ = false;
  }

  // Calls visit(head in the group, offset in the group's features, positive, other) for every 8 features.
  template <typename Visit>
  HETKERN_INLINE void each(int64_t first_head, const Visit& visit) {
    if (empty_) std::fill(lines_.begin(), lines_.end(), Line{});
    const int64_t span = std::min<int64_t>(8, shape_.heads - first_head) * shape_.width;
    for (int64_t at = 0; at < span; at += 8)
      visit(head_of_[at / 8], at, load<8>(&sums_[at]), load<8>(&sums_[span_ + at]));
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };

  // The weights of the features from `at` on, from a column's weights by head.
  template <int L>
  HETKERN_INLINE auto spreader(int64_t at) const {
    const int low = head_of_[at / 8];
#ifdef __AVX512F__
    if constexpr (L == 16) {
      const Simd<16>::Ints upper{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
      const auto heads = upper * (head_of_[at / 8 + 1] - low) + low;
      return [heads](const float* weights) { return _mm512_permutexvar_ps((__m512i)heads, load<16>(weights)); };
    } else
#endif
      return [low](const float* weights) { return splat<L>(weights[low]); };
  }

  // Holds kVectors vectors of each sum in registers through the whole batch.
  template <int L, int kVectors, bool kSided>
  HETKERN_INLINE void add_tile(const float* table, const int32_t* ids, int64_t count, int64_t at) {
    const int64_t features = shape_.features(), stride = kSided ? 2 * features : features;
    const auto next = [&](int v) { return spreader<L>(at + v % kVectors * L); };
    const decltype(next(0)) spread[] = {next(0), next(1), next(2), next(3)};
    Floats<L> positive[kVectors] = {}, other[kVectors] = {};
    for (int64_t k = 0; k < count; ++k) {
      const float* row = table + ids[k] * stride + at;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats<L> x = load<L>(row + v * L);
        positive[v] += spread[v](weights_[0] + 8 * k) * x;
        other[v] += spread[v](weights_[1] + 8 * k) * (kSided ? load<L>(row + features + v * L) : x);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* to = &sums_[at + v * L];
      store(to, empty_ ? positive[v] : positive[v] + load<L>(to));
      store(to + span_, empty_ ? other[v] : other[v] + load<L>(to + span_));
    }
  }

  const Shape shape_;
  const int64_t span_;
  std::vector<Line> lines_;
  float* const sums_ = lines_.front().floats;  // [2, span]
  std::vector<int> head_of_;                   // for every 8 features of the group
  bool empty_ = true;
  alignas(64) float weights_[2][8 * (kBatch + 2)] = {};
};

}  // namespace hetkern
