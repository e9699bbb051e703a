// Attention over CSR rows and bicliques. hetkern/ops/scoring.py gives the contract.
//
// Both passes do the same thing, from opposite sides: for each row and group of 8 heads, weigh a batch of edges,
// then add the columns' vectors into one sum for positive scores and one for the rest. The launcher pads widths,
// and the heads of everything that is not a feature, to multiples of 8.
#pragma once

#include <algorithm>

#include "attention.h"
#include "cpu/attention_sums.h"
#include "cpu/rows.h"

namespace hetkern {

// What a call asks for beyond plain attention. The two common cases get loops of their own.
enum Extras { kNothing, kDropoutAlone, kAnything };

// What a pass knows of the row and the heads at hand.
struct Place {
  int64_t row, first_head;
};

// The lanes of a vector hold 8 heads of one edge, or of two.
using Vector = Floats<kLanes>;
using Words = Simd<kLanes>::Words;

HETKERN_INLINE Vector pair(Floats<8> first, [[maybe_unused]] Floats<8> second) {
#ifdef __AVX512F__
  return _mm512_insertf32x8(_mm512_castps256_ps512(first), second, 1);
#else
  return first;
#endif
}

HETKERN_INLINE Vector twice(Floats<8> x) { return pair(x, x); }

HETKERN_INLINE Floats<8> both_added(Vector x) {
  Floats<8> edge[kLanes / 8];
  std::memcpy(edge, &x, sizeof x);
  return kLanes == 16 ? edge[0] + edge[kLanes / 8 - 1] : edge[0];
}

// The edges in one vector, by their places in `indices`.
struct EdgeLanes {
  int64_t first, second;  // equal where only one edge is left

  // The 8 floats at table[ids[place] * stride], for each edge.
  template <typename Id>
  HETKERN_INLINE Vector gather(const float* table, const Id* ids, int64_t stride) const {
    return pair(load<8>(table + ids[first] * stride), load<8>(table + ids[second] * stride));
  }

  // Each edge's word, in all of its lanes.
  HETKERN_INLINE Words spread(const int32_t* words) const {
    const auto lanes = [&](int64_t place) { return (Floats<8>)(Simd<8>::Ints{} + words[place]); };
    return (Words)pair(lanes(first), lanes(second));
  }

  // Zeroes the lanes of a repeated edge.
  HETKERN_INLINE Vector once(Vector x) const {
    static constexpr float kOnesThenZeros[24] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return kLanes == 16 ? x * load<kLanes>(kOnesThenZeros + 8 * (first == second)) : x;
  }
};

// What the two passes share: the walk over a row's edges and scanned bicliques.
template <bool kBackward>
class RowWalker {
 protected:
  RowWalker(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const float* columns,
            const float* column_stats, Shape shape)
      : rows_(rows),
        scoring_(scoring),
        scanned_(scanned),
        shape_(shape),
        columns_(columns),
        column_stats_(column_stats),
        sums_(shape) {
    if (scoring.seed) dropout_ = Dropout(scoring.seed, kBackward);
  }

  // Calls visit(first, last, salt) for each range of `indices` whose edges are visited.
  template <typename Visit>
  HETKERN_INLINE void each_range(int64_t row, const Visit& visit) const {
    const int64_t first = rows_.member_ptr && !scanned_.sums ? rows_.member_ptr[row] : 0;
    const int64_t last = rows_.member_ptr && !scanned_.sums ? rows_.member_ptr[row + 1] : 0;
    for (int64_t member = first - 1; member < last; ++member) {
      const int32_t entry = member < first ? -1 : rows_.members[member];
      const int64_t* range = entry < 0 ? rows_.indptr + row : rows_.ptr + rows_.block[entry];
      visit(range[0], range[1], entry >= 0 && rows_.entry_salts ? rows_.entry_salts[entry] : 0);
    }
  }

  // Adds the row's edges to the sums. weigh(edges, x) returns the edges' softmax weights and sets their scores x;
  // tally(positive, other) takes those weights split by sign; settle() follows each batch.
  template <Extras kExtras, typename Weigh, typename Tally, typename Settle>
  HETKERN_INLINE void add_edges(Place at, const Weigh& weigh, const Tally& tally, const Settle& settle) {
    each_range(at.row, [&](int64_t first, int64_t last, int32_t salt) {
      Words head;
      for (int lane = 0; lane < kLanes; ++lane) head[lane] = at.first_head + lane % 8;
      const Words row_key = kExtras == kNothing ? Words{} : dropout_.row_key(at.row, head, salt);
      for (; first < last; first += kBatch) {
        const int64_t end = std::min(first + kBatch, last);
        for (int64_t edge = first; edge < end; edge += kLanes / 8) {
          const EdgeLanes edges{edge, std::min(edge + kLanes / 8 - 1, end - 1)};
          prefetch(edges.first, at);
          if (kLanes == 16) prefetch(edges.second, at);
          Vector x;
          const Vector p = edges.once(weigh(edges, x));
          Vector positive = x > 0.f ? p : Vector{}, other = x > 0.f ? Vector{} : p;
          tally(positive, other);
          if (kExtras != kNothing) {
            Vector factor = dropout_factor<kExtras>(edges, row_key);
            if (kExtras == kAnything) factor *= edge_weight(edges, at);
            positive *= factor, other *= factor;
          }
          sums_.set_weights(edge - first, positive, other);
        }
        settle();
        sums_.add<false>(columns_, rows_.indices + first, end - first, at.first_head);
      }
    });
  }

  // Adds the row's scanned bicliques. weigh(peak, positive, other) sets the factors on a biclique's two sums;
  // returns the weighted total of each side's scalar.
  template <typename Weigh>
  HETKERN_INLINE void add_scanned(Place at, Floats<8>& positive_total, Floats<8>& other_total, const Weigh& weigh) {
    if (!scanned_.sums) return;
    const int64_t last = rows_.member_ptr[at.row + 1], stride = shape_.padded_heads();
    for (int64_t first = rows_.member_ptr[at.row]; first < last; first += kBatch) {
      const int64_t count = std::min(kBatch, last - first);
      for (int64_t k = 0; k < count; ++k) {
        const int64_t entry = rows_.members[first + k];
        const float* scalars = scanned_.scalars + entry * 2 * stride + at.first_head;
        Floats<8> positive, other;
        weigh(peak_of(entry, at), positive, other);
        positive_total += positive * load<8>(scalars), other_total += other * load<8>(scalars + stride);
        sums_.set_weights(k, positive, other);
      }
      sums_.add<true>(scanned_.sums, rows_.members + first, count, at.first_head);
    }
  }

  // Fetches the scores and the first 64 features of a column that comes soon, in this row or in the next ones.
  HETKERN_INLINE void prefetch(int64_t place, Place at) const {
    const int64_t column = rows_.indices[std::min(place + 16, rows_.places - 1)];
    const float* features = columns_ + column * shape_.features() + at.first_head * shape_.width;
    for (int line = 0; line < 4; ++line) __builtin_prefetch(features + 16 * line);
    for (int line = 0; line < kBackward + 1; ++line)
      __builtin_prefetch(column_stats_ + column * (kBackward ? kPackedFields : 1) * shape_.padded_heads() +
                         at.first_head + 16 * line);
  }

  HETKERN_INLINE Floats<8> peak_of(int64_t entry, Place at) const {
    return load<8>(scanned_.peak + rows_.block[entry] * shape_.padded_heads() + at.first_head);
  }

  template <Extras kExtras>
  HETKERN_INLINE Vector dropout_factor(EdgeLanes edges, Words row_key) const {
    if (kExtras == kAnything && !scoring_.seed) return splat<kLanes>(1.f);
    const Words salts = kExtras == kAnything && scoring_.salts ? edges.spread(scoring_.salts) : Words{};
    const auto hash =
        (Simd<kLanes>::Ints)Dropout::hash(row_key + dropout_.column_key(edges.spread(rows_.indices), salts));
    return hash >= scoring_.threshold ? splat<kLanes>(scoring_.scale) : Vector{};
  }

  HETKERN_INLINE Vector edge_term(const float* term, EdgeLanes edges, Place at, float absent) const {
    return term ? edges.gather(term + at.first_head, scoring_.edge_ids, shape_.padded_heads()) : splat<kLanes>(absent);
  }

  HETKERN_INLINE Vector edge_weight(EdgeLanes edges, Place at) const {
    return edge_term(scoring_.edge_weight, edges, at, 1.f);
  }

  // A source's score plus the edge's. Both passes add in this order, so they agree on each sign.
  template <Extras kExtras>
  HETKERN_INLINE Vector with_edge_score(Vector s_src, EdgeLanes edges, Place at) const {
    return kExtras != kAnything ? s_src : s_src + edge_term(scoring_.edge_score, edges, at, 0.f);
  }

  const Rows rows_;
  const Scoring scoring_;
  const Scanned scanned_;
  const Shape shape_;
  const float *const columns_, *const column_stats_;
  Dropout dropout_;
  SignedSums sums_;
};

template <typename Pass, typename Pointers>
void run_rows(int64_t num_rows, int64_t num_edges, const Rows& rows, const Scoring& scoring, const Scanned& scanned,
              const Pointers& tensors, Shape shape) {
  // A grain of some 2,000 edges takes a few microseconds: worth a thread, and small enough to even them out.
  WorkQueue queue(num_rows, 2048 / (num_edges / num_rows + 8) + 1);
  queue.run([&] {
    Pass pass(rows, scoring, scanned, tensors, shape);
    queue.each([&](int64_t row) {
      for (int64_t head = 0; head < shape.heads; head += 8) {
        if (scoring.salts || scoring.edge_ids)
          pass.template run<kAnything>({row, head});
        else if (scoring.seed)
          pass.template run<kDropoutAlone>({row, head});
        else
          pass.template run<kNothing>({row, head});
      }
    });
  });
}

}  // namespace hetkern
