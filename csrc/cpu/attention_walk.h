// Attention over CSR rows and bicliques. hetkern/ops/scoring.py gives the contract.
//
// Both passes do the same thing, from opposite sides: for each row and group of heads, weigh a batch of edges,
// then add the columns' vectors into one sum for positive scores and one for the rest.
#pragma once

#include <algorithm>

#include "attention.h"
#include "cpu/attention_sums.h"
#include "cpu/rows.h"
#include "cpu/work_queue.h"

namespace hetkern {

// What a call asks for beyond plain attention. The two common cases get loops of their own.
enum Extras { kNothing, kDropoutAlone, kAnything };

// What the two passes share: the walk over a row's edges and scanned bicliques.
template <bool kBackward>
class RowWalker {
 protected:
  RowWalker(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const Features& columns,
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
    const int64_t first = rows_.member_ptr && !scanned_ ? rows_.member_ptr[row] : 0;
    const int64_t last = rows_.member_ptr && !scanned_ ? rows_.member_ptr[row + 1] : 0;
    for (int64_t member = first - 1; member < last; ++member) {
      const int32_t entry = member < first ? -1 : rows_.members[member];
      const int64_t* range = entry < 0 ? rows_.indptr + row : rows_.ptr + rows_.block[entry];
      visit(range[0], range[1], entry >= 0 && rows_.entry_salts ? rows_.entry_salts[entry] : 0);
    }
  }

  // Adds the row's edges to the sums. weigh(edges, x) returns the edges' softmax weights and sets their scores x;
  // tally(positive, other) takes those weights split by sign; settle() follows each batch.
  template <Extras kExtras, int kGroup, typename Weigh, typename Tally, typename Settle>
  HETKERN_INLINE void add_edges(Place<kGroup> at, const Weigh& weigh, const Tally& tally, const Settle& settle) {
    constexpr int kEdges = EdgeLanes<kGroup>::kEdges;
    each_range(at.row, [&](int64_t first, int64_t last, int32_t salt) {
      const Words row_key = kExtras == kNothing ? Words{} : dropout_.row_key(at.row, at.head_numbers(), salt);
      for (; first < last; first += kBatch) {
        const int64_t end = std::min(first + kBatch, last);
        // The columns that come soon, in this row or in the next ones.
        const int32_t* coming = rows_.indices + std::min(kAhead, rows_.places - end);
        for (int64_t edge = first; edge < end; edge += kEdges) {
          const EdgeLanes<kGroup> edges{edge, end - 1};
          if (!cached_) prefetch(edges, coming, at);
          Vector x;
          const Vector p = edges.once(weigh(edges, x));
          Vector positive = x > 0.f ? p : Vector{}, other = x > 0.f ? Vector{} : p;
          tally(positive, other);
          if (kExtras != kNothing) {
            Vector factor = dropout_factor<kExtras>(edges, row_key);
            if (kExtras == kAnything) factor *= edge_weight(edges, at);
            positive *= factor, other *= factor;
          }
          sums_.set_weights((edge - first) * kGroup, positive, other);
        }
        settle();
        sums_.add<false>(columns_, rows_.indices + first, end - first);
      }
    });
  }

  // Adds the row's scanned bicliques, which only plain attention has. weigh(peak, positive, other) sets the factors
  // on a biclique's two sums; returns the weighted total of each side's scalar.
  template <Extras kExtras, int kGroup, typename Weigh>
  HETKERN_INLINE void add_scanned(Place<kGroup> at, Vector& positive_total, Vector& other_total, const Weigh& weigh) {
    if (kExtras != kNothing || !scanned_) return;
    const int64_t last = rows_.member_ptr[at.row + 1];
    for (int64_t first = rows_.member_ptr[at.row]; first < last; first += kBatch) {
      const int64_t count = std::min(kBatch, last - first);
      const int32_t* entries = rows_.members + first;
      for (int64_t k = 0; k < count; ++k) {
        const float* scalars = scanned_.scalars + entries[k] * shape_.heads * 2;
        Vector positive, other;
        weigh(peak_of(entries[k], at), positive, other);
        positive_total += positive * at.read(scalars), other_total += other * at.read(scalars + shape_.heads);
        sums_.set_weights(k * kGroup, positive, other);
      }
      sums_.add<true>(scanned_.sums, entries, count);
    }
  }

  // Known to the compiler where one group holds all heads.
  template <int kGroup>
  HETKERN_INLINE int64_t padded_heads(Place<kGroup>) const {
    return kGroup < 8 ? kGroup : padded_heads_;
  }

  // Fetches the scores and the first bytes of the columns that `coming` has in the places of these edges.
  template <int kGroup>
  HETKERN_INLINE void prefetch(EdgeLanes<kGroup> edges, const int32_t* coming, Place<kGroup> at) const {
    const char* start = static_cast<const char*>(columns_.start) + at.first_head * head_bytes_;
    for (int nth = 0; nth < edges.kEdges; ++nth) {
      const int64_t column = coming[edges.place(nth)];
      const float* stats = column_stats_ + column * kStats * padded_heads(at) + at.first_head;
      const char* features = start + column * row_bytes_;
      for (int line = 0; 16 * line < kStats * kGroup; ++line) __builtin_prefetch(stats + 16 * line);
      for (int line = 0; line < kFetchedBytes / 64; ++line) __builtin_prefetch(features + prefetch_step_ * line);
    }
  }

  template <int kGroup>
  HETKERN_INLINE Vector peak_of(int64_t entry, Place<kGroup> at) const {
    return at.read(scanned_.peak + rows_.block[entry] * shape_.heads);
  }

  template <Extras kExtras, int kGroup>
  HETKERN_INLINE Vector dropout_factor(EdgeLanes<kGroup> edges, Words row_key) const {
    if (kExtras == kAnything && !scoring_.seed) return splat<kLanes>(1.f);
    const Words salts = kExtras == kAnything && scoring_.salts ? edges.spread(scoring_.salts, rows_.places) : Words{};
    const Words key = row_key + dropout_.column_key(edges.spread(rows_.indices, rows_.places), salts);
    const auto hash = (Ints<kLanes>)Dropout::hash(key);
    return hash >= scoring_.threshold ? splat<kLanes>(scoring_.scale) : Vector{};
  }

  template <int kGroup>
  HETKERN_INLINE Vector edge_term(const float* term, EdgeLanes<kGroup> edges, Place<kGroup> at, float absent) const {
    return term ? edges.gather(term + at.first_head, scoring_.edge_ids, padded_heads(at)) : splat<kLanes>(absent);
  }

  template <int kGroup>
  HETKERN_INLINE Vector edge_weight(EdgeLanes<kGroup> edges, Place<kGroup> at) const {
    return edge_term(scoring_.edge_weight, edges, at, 1.f);
  }

  // A source's score plus the edge's. Both passes add in this order, so they agree on each sign.
  template <Extras kExtras, int kGroup>
  HETKERN_INLINE Vector with_edge_score(Vector s_src, EdgeLanes<kGroup> edges, Place<kGroup> at) const {
    return kExtras != kAnything ? s_src : s_src + edge_term(scoring_.edge_score, edges, at, 0.f);
  }

  static constexpr int64_t kAhead = 16;  // edges, for prefetching
  static constexpr int64_t kStats = kBackward ? kPackedFields : 1;

  const Rows rows_;
  const Scoring scoring_;
  const Scanned scanned_;
  const Shape shape_;
  const Features columns_;
  const float* const column_stats_;
  const int64_t padded_heads_ = shape_.padded_heads();
  const int64_t head_bytes_ = shape_.width * (columns_.type == ScalarType::Float ? 4 : 2),
                row_bytes_ = shape_.heads * head_bytes_;
  const int64_t prefetch_step_ = std::min<int64_t>(64, (row_bytes_ - 1) / 3);  // stays within a short row
  // Whether the columns fit a core's cache, so that prefetching would only cost time.
  const bool cached_ = shape_.nodes * (row_bytes_ + 4 * kStats * padded_heads_) < (1 << 20);
  Dropout dropout_;
  SignedSums sums_;
};

// Flattened, because GCC would otherwise leave calls to lambdas in the innermost loops.
template <Extras kExtras, int kGroup, typename Pass>
__attribute__((noinline, flatten)) void walk(Pass& pass, WorkQueue& queue, int64_t heads) {
  queue.each([&](int64_t row) {
    for (int64_t head = 0; head < (kGroup < 8 ? 1 : heads); head += kGroup)
      pass.template run<kExtras>(Place<kGroup>{row, head, kGroup < 4 ? kGroup : lanes_left<kGroup>(head, heads)});
  });
}

template <Extras kExtras, typename Pass>
void walk(Pass& pass, WorkQueue& queue, Shape shape) {
  if (shape.group() == 1) walk<kExtras, 1>(pass, queue, shape.heads);
  if (shape.group() == 2) walk<kExtras, 2>(pass, queue, shape.heads);
  if (shape.group() == 4) walk<kExtras, 4>(pass, queue, shape.heads);
  if (shape.group() == 8) walk<kExtras, 8>(pass, queue, shape.heads);
}

template <typename Pass, typename Pointers>
void run_rows(int64_t num_rows, int64_t num_edges, const Rows& rows, const Scoring& scoring, const Scanned& scanned,
              const Pointers& tensors, Shape shape) {
  WorkQueue queue(num_rows, rows_a_grain(num_rows, num_edges));
  queue.run([&] {
    Pass pass(rows, scoring, scanned, tensors, shape);
    if (scoring.salts || scoring.edge_ids)
      walk<kAnything>(pass, queue, shape);
    else if (scoring.seed)
      walk<kDropoutAlone>(pass, queue, shape);
    else
      walk<kNothing>(pass, queue, shape);
  });
}

}  // namespace hetkern
