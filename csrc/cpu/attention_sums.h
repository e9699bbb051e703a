// Weighted sums of feature rows, for a group of heads.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/attention_lanes.h"
#include "cpu/rows.h"

namespace hetkern {

// Columns added at a time. Each batch is summed from zero, which keeps the rounding error of a long row small.
constexpr int64_t kBatch = 64;

// So much of a column is prefetched before it is added. In a wider one, each read prefetches what lies that far on.
constexpr int64_t kFetchedBytes = 256;

// The dot products of so many heads, up to 8, of two feature rows; then zeros.
HETKERN_INLINE Floats<8> head_dots(const float* a, const float* b, int heads, int64_t width) {
  Floats<8> x[8];
#pragma GCC unroll 8
  for (int k = 0; k < 8; ++k) {
    Floats<8> products{};
    if (k < heads && width == 8) {  // the usual width, without the loop's branches
      products = load<8>(a + 8 * k) * load<8>(b + 8 * k);
    } else if (k < heads) {
      int64_t at = k * width;
      for (const int64_t end = at + (width & ~7); at < end; at += 8) products += load<8>(a + at) * load<8>(b + at);
      if (width & 7) products += load_first<8>(a + at, width & 7) * load_first<8>(b + at, width & 7);
    }
    x[k] = products;
  }
  const auto fold = [](Floats<8> u, Floats<8> v) {
    return shuffled<0, 2, 8, 10, 4, 6, 12, 14>(u, v) + shuffled<1, 3, 9, 11, 5, 7, 13, 15>(u, v);
  };
  const Floats<8> low = fold(fold(x[0], x[1]), fold(x[2], x[3])), high = fold(fold(x[4], x[5]), fold(x[6], x[7]));
  return shuffled<0, 1, 2, 3, 8, 9, 10, 11>(low, high) + shuffled<4, 5, 6, 7, 12, 13, 14, 15>(low, high);
}

// One sum for the edges whose score is positive, and one for the others.
class SignedSums {
 public:
  explicit SignedSums(Shape shape)
      : shape_(shape),
        group_(shape.group()),
        one_head_(shape.heads == 1 || shape.width % kLanes == 0),
        sums_((group_ * shape.width + kLanes - 1) / kLanes),
        heads_(sums_.size()) {
    for (int64_t at = 0; at < group_ * shape.width; ++at) heads_[at / kLanes][at % kLanes] = at / shape.width;
  }

  // Starts on a group of heads of a row.
  HETKERN_INLINE void clear(int64_t first_head, int heads) {
    empty_ = true, first_head_ = first_head, span_ = heads * shape_.width;
  }

  // Sets a vector of the batch's weights, which lie as its scores do: a group of heads for each column.
  HETKERN_INLINE void set_weights(int64_t lane, Vector positive, Vector other) {
    store(weights_ + lane, positive);
    store(weights_ + kWeights + lane, other);
  }

  // Adds these rows of a table. With kSided, a row holds a vector for each side; otherwise one serves both.
  template <bool kSided>
  HETKERN_INLINE void add(const Features& table, const int32_t* ids, int64_t count) {
    const auto add_as = [&](auto type) {
      one_head_ ? add_tiles<type, kSided, true>(table, ids, count) : add_tiles<type, kSided, false>(table, ids, count);
    };
    if (kSided || table.type == ScalarType::Float)
      add_as(std::integral_constant<ScalarType, ScalarType::Float>{});
    else if (table.type == ScalarType::Half)
      add_as(std::integral_constant<ScalarType, ScalarType::Half>{});
    else
      add_as(std::integral_constant<ScalarType, ScalarType::BFloat16>{});
    empty_ = false;
  }

  // Calls visit(offset in the group's features, lanes in use, positive, other) for each vector of features. The other
  // lanes may hold anything.
  template <typename Visit>
  HETKERN_INLINE void each(const Visit& visit) {
    if (empty_) std::fill(sums_.begin(), sums_.end(), Sides{});
    for (int64_t at = 0, span = span_; at < span; at += kLanes)
      visit(at, lanes_left<kLanes>(at, span), sums_[size_t(at) / kLanes].positive, sums_[size_t(at) / kLanes].other);
  }

  // For each feature of the vector at this offset, its head's value.
  HETKERN_INLINE Vector spread(const float* by_head, int64_t at) const {
    const Ints<kLanes> heads = heads_[size_t(at) / kLanes];
    return one_head_ ? spread<true>(by_head, heads) : spread<false>(by_head, heads);
  }

 private:
  struct Sides {
    Vector positive, other;
  };

  // Not inlined, so that the loops have all registers to themselves.
  template <ScalarType kType, bool kSided, bool kOneHead>
  __attribute__((noinline, flatten)) void add_tiles(const Features& table, const int32_t* ids, int64_t count) {
    for (int64_t first = 0; first * kLanes < span_; first += 4) {
      const int64_t left = span_ - first * kLanes;
      if (left > 3 * kLanes)
        add_tile<kType, kSided, kOneHead, 0, 1, 2, 3>(table, ids, count, first);
      else if (left > 2 * kLanes)
        add_tile<kType, kSided, kOneHead, 0, 1, 2>(table, ids, count, first);
      else if (left > kLanes)
        add_tile<kType, kSided, kOneHead, 0, 1>(table, ids, count, first);
      else
        add_tile<kType, kSided, kOneHead, 0>(table, ids, count, first);
    }
  }

  // Holds the vectors first + kNth of each sum in registers through the whole batch. Given a loop over them in place
  // of the pack, GCC would keep them in memory.
  template <ScalarType kType, bool kSided, bool kOneHead, int... kNth>
  HETKERN_INLINE void add_tile(const Features& table, const int32_t* ids, int64_t count, int64_t first) {
    constexpr int kLast = sizeof...(kNth) - 1;
    const int64_t features = shape_.features(), stride = kSided ? 2 * features : features;
    const Ints<kLanes> heads[] = {heads_[first + kNth]...};
    Sides tile[] = {(void(kNth), Sides{Vector{}, Vector{}})...};
    constexpr int64_t kBytes = kType == ScalarType::Float ? 4 : 2;
    const bool goes_on = first * kLanes * kBytes + kFetchedBytes < span_ * kBytes;
    const auto add = [&](int nth, Sides& to, int64_t row, const float* weights) {
      if (goes_on && nth * kLanes * kBytes % 64 == 0)
        __builtin_prefetch(static_cast<const char*>(table.start) + row * kBytes + kFetchedBytes);
      const auto read = [&](int64_t at) { return nth < kLast ? table.read_whole(at, kType) : table.read(at, kType); };
      const Vector x = read(row);
      to.positive += spread<kOneHead>(weights, heads[nth]) * x;
      to.other += spread<kOneHead>(weights + kWeights, heads[nth]) * (kSided ? read(row + features) : x);
    };
    const int64_t offset = first_head_ * shape_.width + first * kLanes;
    for (int64_t k = 0; k < count; ++k)
      (add(kNth, tile[kNth], offset + ids[k] * stride + kNth * kLanes, weights_ + k * group_), ...);
    const auto settle = [&](Sides& to, Sides batch) {
      to = empty_ ? batch : Sides{to.positive + batch.positive, to.other + batch.other};
    };
    Sides* sums = &sums_[first];
    (settle(sums[kNth], tile[kNth]), ...);
  }

  template <bool kOneHead>
  static HETKERN_INLINE Vector spread(const float* by_head, Ints<kLanes> heads) {
    return kOneHead ? splat<kLanes>(by_head[heads[0]]) : picked<kLanes>(by_head, heads);
  }

  static constexpr int64_t kWeights = 8 * kBatch + 16;

  const Shape shape_;
  const int64_t group_;
  const bool one_head_;  // whether no vector of features spans two heads
  std::vector<Sides> sums_;
  std::vector<Ints<kLanes>> heads_;  // of each feature of the group
  int64_t first_head_ = 0, span_ = 0;
  bool empty_ = true;
  alignas(64) float weights_[2 * kWeights] = {};  // of the positive side, then of the other
};

}  // namespace hetkern
