// How scores lie in a vector: a group of heads of one edge, then of the next, as far as the lanes reach.
#pragma once

#include <array>
#include <functional>

#include "cpu/features.h"

namespace hetkern {

// What a pass knows of the row and the group of heads at hand. A row's own values stand in the lanes of every edge.
template <int kGroup>
struct Place {
  int64_t row, first_head;
  int heads;  // the last group may not be full

  // The group's part of a row of values by head.
  HETKERN_INLINE Vector read(const float* by_head) const {
    return repeated(load_first<8>(by_head + first_head, heads));
  }

  HETKERN_INLINE void write(float* by_head, Vector x) const { store_first(by_head + first_head, part<8>(x), heads); }

  HETKERN_INLINE Words head_numbers() const { return (Words)(lane_numbers<kLanes>() % kGroup + int32_t(first_head)); }

  static HETKERN_INLINE Vector repeated(Floats<8> x) {
    return shuffled<kLanes>(x, x, [](int lane) { return lane % kGroup; });
  }

  // Each head's sum over the edges, in the lanes of every edge.
  static HETKERN_INLINE Vector total(Vector x) { return folded<kGroup>(x, std::plus<>()); }
};

// The edges in one vector, by their places in `indices`. Where too few are left, the last one is repeated.
template <int kGroup>
struct EdgeLanes {
  static constexpr int kEdges = kLanes / kGroup;

  int64_t first, last;

  HETKERN_INLINE int64_t place(int nth) const { return nth ? std::min(first + nth, last) : first; }

  // The group's floats at table[ids[place] * stride], for each edge from the nth on.
  template <int Lanes = kLanes, typename Id>
  HETKERN_INLINE Floats<Lanes> gather(const float* table, const Id* ids, int64_t stride, int nth = 0) const {
    const auto from = [&](int k) { return table + ids[place(nth + k)] * stride; };
    if constexpr (Lanes == kGroup)
      return load<Lanes>(from(0));
    else if constexpr (Lanes == 4 && kGroup == 1)
      return Floats<4>{*from(0), *from(1), *from(2), *from(3)};
    else
      return joined(gather<Lanes / 2>(table, ids, stride, nth),
                    gather<Lanes / 2>(table, ids, stride, nth + Lanes / 2 / kGroup));
  }

  // The four fields of a table [columns, 4, stride]. Those of a few heads are loaded together, then taken apart.
  HETKERN_INLINE std::array<Vector, 4> gather_fields(const float* table, const int32_t* ids, int64_t stride) const {
    if constexpr (4 * kGroup > kLanes) {
      const auto field = [&](int nth) { return gather(table + nth * stride, ids, 4 * stride); };
      return {field(0), field(1), field(2), field(3)};
    } else {
      const auto quarter = [&](int nth) {
        return EdgeLanes<4 * kGroup>{place(nth * kEdges / 4), last}.gather(table, ids, 4 * stride);
      };
      const auto [a_even, a_odd] = unzipped(quarter(0), quarter(1));
      const auto [b_even, b_odd] = unzipped(quarter(2), quarter(3));
      const auto [field0, field2] = unzipped(a_even, b_even);
      const auto [field1, field3] = unzipped(a_odd, b_odd);
      return {field0, field1, field2, field3};
    }
  }

  // Each edge's word, in all of its lanes. The repeats get any.
  HETKERN_INLINE Words spread(const int32_t* words, int64_t places) const {
    const float* from = reinterpret_cast<const float*>(words + first);
    const Vector bits =
        __builtin_expect(first + kLanes <= places, 1) ? load<kLanes>(from) : load_first<kLanes>(from, places - first);
    return (Words)shuffled<kLanes>(bits, bits, [](int lane) { return lane / kGroup; });
  }

  // Zeroes the lanes of the repeats.
  HETKERN_INLINE Vector once(Vector x) const {
    return kEdges == 1 ? x : lane_numbers<kLanes>() < int32_t(last + 1 - first) * kGroup ? x : Vector{};
  }

  // The even groups of a and b, and the odd ones.
  static HETKERN_INLINE std::array<Vector, 2> unzipped(Vector a, Vector b) {
    return {shuffled<kLanes>(a, b, [](int lane) { return lane + lane / kGroup * kGroup; }),
            shuffled<kLanes>(a, b, [](int lane) { return lane + lane / kGroup * kGroup + kGroup; })};
  }
};

}  // namespace hetkern
