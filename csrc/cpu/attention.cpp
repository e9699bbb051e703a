// Attention over CSR rows and bicliques. hetkern/ops/scoring.py gives the contract.
//
// Both passes do the same thing, from opposite sides: for each row and group of 8 heads, weigh a batch of edges,
// then add the columns' vectors into one sum for positive scores and one for the rest. The launcher pads widths,
// and the heads of everything that is not a feature, to multiples of 8.
#include "attention.h"

#include <algorithm>
#include <cmath>

#include "cpu/attention_sums.h"
#include "cpu/rows.h"

namespace hetkern {
namespace {

// What a call asks for beyond plain attention. The two common cases get loops of their own.
enum Extras { kNothing, kDropoutAlone, kAnything };

// What a pass knows of the row and the heads at hand.
struct Place {
  int64_t row, first_head;
};

// The lanes of a vector hold 8 heads of one edge, or of two.
template <int L, typename Vector = Floats<L>>
HETKERN_INLINE Vector pair(Floats<8> first, Floats<8> second) {
#ifdef HETKERN_AVX512
  if constexpr (L == 16)
    return __builtin_shufflevector(first, second, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  else
#endif
    return first;
}

template <int L>
HETKERN_INLINE Floats<L> twice(Floats<8> x) {
  return pair<L>(x, x);
}

template <int L>
HETKERN_INLINE Floats<8> both_added(Floats<L> x) {
  Floats<8> edge[L / 8];
  std::memcpy(edge, &x, sizeof x);
  return L == 16 ? edge[0] + edge[L / 8 - 1] : edge[0];
}

// The edges in one vector, by their places in `indices`.
template <int L>
struct EdgeLanes {
  int64_t first, second;  // equal where only one edge is left

  // The 8 floats at table[ids[place] * stride], for each edge.
  template <typename Id>
  HETKERN_INLINE Floats<L> gather(const float* table, const Id* ids, int64_t stride) const {
    return pair<L>(load<8>(table + ids[first] * stride), load<8>(table + ids[second] * stride));
  }

  // Each edge's word, in all of its lanes.
  HETKERN_INLINE auto spread(const int32_t* words) const {
    const auto lanes = [&](int64_t place) { return (Floats<8>)(Simd<8>::Ints{} + words[place]); };
    return (typename Simd<L>::Words)pair<L>(lanes(first), lanes(second));
  }

  // Zeroes the lanes of a repeated edge.
  HETKERN_INLINE Floats<L> once(Floats<L> x) const {
    static constexpr float kOnesThenZeros[24] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return L == 16 ? x * load<L>(kOnesThenZeros + 8 * (first == second)) : x;
  }
};

// What the two passes share: the walk over a row's edges and scanned bicliques.
template <int L>
class RowWalker {
 protected:
  using Vector = Floats<L>;
  using Words = typename Simd<L>::Words;

  RowWalker(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const float* columns, Shape shape,
            bool backward)
      : rows_(rows), scoring_(scoring), scanned_(scanned), shape_(shape), columns_(columns), sums_(shape) {
    if (scoring.seed) dropout_ = Dropout(scoring.seed, backward);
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
      for (int lane = 0; lane < L; ++lane) head[lane] = at.first_head + lane % 8;
      const Words row_key = kExtras == kNothing ? Words{} : dropout_.row_key(at.row, head, salt);
      for (; first < last; first += kBatch) {
        const int64_t end = std::min(first + kBatch, last);
        for (int64_t edge = first; edge < end; edge += L / 8) {
          const EdgeLanes<L> edges{edge, std::min(edge + L / 8 - 1, end - 1)};
          prefetch(edges.first, at);
          if (L == 16) prefetch(edges.second, at);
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
        sums_.template add<L, false>(columns_, rows_.indices + first, end - first, at.first_head);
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
      sums_.template add<L, true>(scanned_.sums, rows_.members + first, count, at.first_head);
    }
  }

  // Fetches a column's first 64 features while its weight is being worked out.
  HETKERN_INLINE void prefetch(int64_t place, Place at) const {
    const float* features = columns_ + rows_.indices[place] * shape_.features() + at.first_head * shape_.width;
    for (int line = 0; line < 4; ++line) __builtin_prefetch(features + 16 * line);
  }

  HETKERN_INLINE Floats<8> peak_of(int64_t entry, Place at) const {
    return load<8>(scanned_.peak + rows_.block[entry] * shape_.padded_heads() + at.first_head);
  }

  template <Extras kExtras>
  HETKERN_INLINE Vector dropout_factor(EdgeLanes<L> edges, Words row_key) const {
    if (kExtras == kAnything && !scoring_.seed) return splat<L>(1.f);
    const Words salts = kExtras == kAnything && scoring_.salts ? edges.spread(scoring_.salts) : Words{};
    const auto hash =
        (typename Simd<L>::Ints)Dropout::hash(row_key + dropout_.column_key(edges.spread(rows_.indices), salts));
    return hash >= scoring_.threshold ? splat<L>(scoring_.scale) : Vector{};
  }

  HETKERN_INLINE Vector edge_term(const float* term, EdgeLanes<L> edges, Place at, float absent) const {
    return term ? edges.gather(term + at.first_head, scoring_.edge_ids, shape_.padded_heads()) : splat<L>(absent);
  }

  HETKERN_INLINE Vector edge_weight(EdgeLanes<L> edges, Place at) const {
    return edge_term(scoring_.edge_weight, edges, at, 1.f);
  }

  // A source's score plus the edge's. Both passes add in this order, so they agree on each sign.
  template <Extras kExtras>
  HETKERN_INLINE Vector with_edge_score(Vector s_src, EdgeLanes<L> edges, Place at) const {
    return kExtras != kAnything ? s_src : s_src + edge_term(scoring_.edge_score, edges, at, 0.f);
  }

  const Rows rows_;
  const Scoring scoring_;
  const Scanned scanned_;
  const Shape shape_;
  const float* const columns_;
  Dropout dropout_;
  SignedSums sums_;
};

struct ForwardTensors {
  const float *h, *s_src, *s_dst;
  float *out, *lean, *stats;  // the last two are null in inference
};

template <int L>
class Forward : RowWalker<L> {
  using Base = RowWalker<L>;
  using Base::rows_, Base::scoring_, Base::scanned_, Base::shape_, Base::sums_;
  using Vector = Floats<L>;

 public:
  Forward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const ForwardTensors& tensors, Shape shape)
      : Base(rows, scoring, scanned, tensors.h, shape, false), t_(tensors) {}

  // Any score near the top serves as well as the top, so the first edge's is tried before a pass is spent on it.
  template <Extras kExtras>
  HETKERN_INLINE void run(Place at) {
    const Floats<8> s = load<8>(t_.s_dst + at.row * shape_.padded_heads() + at.first_head);
    Floats<8> top, positive_mass, other_mass;
    for (bool guess = true;; guess = false) {
      top = top_score<kExtras>(at, s, guess ? 1 : INT64_MAX);
      add_row<kExtras>(at, s, top, positive_mass, other_mass);
      if (!guess || sum(positive_mass + other_mass) < kMostMass) break;
    }
    finish(at, top, positive_mass, other_mass);
  }

 private:
  // Past this, exponents are large enough for their rounding to show.
  static constexpr float kMostMass = 1e9f, kMostExponent = 30.f;

  template <Extras kExtras>
  HETKERN_INLINE void add_row(Place at, Floats<8> s, Floats<8> top, Floats<8>& positive_mass, Floats<8>& other_mass) {
    const float slope = scoring_.slope, *s_src = t_.s_src + at.first_head;
    const int64_t stride = shape_.padded_heads();
    Vector positive_batch{}, other_batch{};
    positive_mass = other_mass = Floats<8>{};
    sums_.clear();
    this->template add_edges<kExtras>(
        at,
        [&](EdgeLanes<L> edges, Vector& x) {
          x = twice<L>(s) +
              this->template with_edge_score<kExtras>(edges.gather(s_src, rows_.indices, stride), edges, at);
          return exponential(minimum(leaky_relu(x, slope) - twice<L>(top), splat<L>(kMostExponent)));
        },
        [&](Vector positive, Vector other) { positive_batch += positive, other_batch += other; },
        [&] {
          positive_mass += both_added<L>(positive_batch), other_mass += both_added<L>(other_batch);
          positive_batch = other_batch = Vector{};
        });
    this->add_scanned(at, positive_mass, other_mass, [&](Floats<8> peak, Floats<8>& positive, Floats<8>& other) {
      positive = exponential(s + peak - top), other = exponential(minimum((s + peak) * slope, top) - top);
    });
  }

  // The top score among the scanned bicliques and the first `most` edges of each range.
  // The LeakyReLU is monotone on each side of 0, so the top score comes from the least or the greatest source.
  template <Extras kExtras>
  HETKERN_INLINE Floats<8> top_score(Place at, Floats<8> s, int64_t most) const {
    Floats<8> high = splat<8>(-INFINITY), low = splat<8>(INFINITY);
    this->each_range(at.row, [&](int64_t first, int64_t last, int32_t) {
      for (int64_t edge = first; edge < last && edge - first < most; ++edge) {
        Floats<8> x = load<8>(t_.s_src + rows_.indices[edge] * shape_.padded_heads() + at.first_head);
        if (kExtras == kAnything && scoring_.edge_score)
          x += load<8>(scoring_.edge_score + scoring_.edge_ids[edge] * shape_.padded_heads() + at.first_head);
        high = maximum(high, x), low = minimum(low, x);
      }
    });
    if (scanned_.sums)
      for (int64_t member = rows_.member_ptr[at.row]; member < rows_.member_ptr[at.row + 1]; ++member)
        high = maximum(high, this->peak_of(rows_.members[member], at));
    const Floats<8> top = maximum(splat<8>(kLowestTop), leaky_relu(s + high, scoring_.slope));
    return scoring_.slope < 0 ? maximum(top, leaky_relu(s + low, scoring_.slope)) : top;
  }

  HETKERN_INLINE void finish(Place at, Floats<8> top, Floats<8> positive_mass, Floats<8> other_mass) {
    const Floats<8> mass = positive_mass + other_mass, inverse = mass == 0.f ? Floats<8>{} : 1.f / mass;
    float scale[8], on_positive[8], on_other[8];
    store(scale, inverse);
    store(on_positive, other_mass * inverse * inverse);
    store(on_other, positive_mass * inverse * inverse);
    const int64_t base = (at.row * shape_.heads + at.first_head) * shape_.width;
    sums_.each(at.first_head, [&](int head, int64_t offset, Floats<8> positive, Floats<8> other) {
      store(t_.out + base + offset, (positive + other) * scale[head]);
      if (t_.lean) store(t_.lean + base + offset, positive * on_positive[head] - other * on_other[head]);
    });
    if (!t_.stats) return;
    float* stats = t_.stats + at.row * 2 * shape_.padded_heads() + at.first_head;
    store(stats, top);
    store(stats + shape_.padded_heads(), inverse);
  }

  const ForwardTensors t_;
};

struct BackwardTensors {
  const float *grad, *h, *s_src, *packed;
  float *d_h, *d_src, *d_edge_score, *d_edge_weight;
};

template <int L>
class Backward : RowWalker<L> {
  using Base = RowWalker<L>;
  using Base::rows_, Base::scoring_, Base::shape_, Base::sums_;
  using Vector = Floats<L>;

 public:
  Backward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const BackwardTensors& tensors,
           Shape shape)
      : Base(rows, scoring, scanned, tensors.grad, shape, true), t_(tensors) {}

  template <Extras kExtras>
  HETKERN_INLINE void run(Place at) {
    const int64_t stride = shape_.padded_heads();
    const float slope = scoring_.slope;
    const Floats<8> t = load<8>(t_.s_src + at.row * stride + at.first_head);
    Floats<8> positive_offset{}, other_offset{};
    Vector positive_batch{}, other_batch{}, delta;
    sums_.clear();
    this->template add_edges<kExtras>(
        at, [&](EdgeLanes<L> edges, Vector& x) { return weigh<kExtras>(edges, at, t, x, delta); },
        [&](Vector positive, Vector other) { positive_batch += positive * delta, other_batch += other * delta; },
        [&] {
          positive_offset += both_added<L>(positive_batch), other_offset += both_added<L>(other_batch);
          positive_batch = other_batch = Vector{};
        });
    this->add_scanned(at, positive_offset, other_offset, [&](Floats<8> peak, Floats<8>& positive, Floats<8>& other) {
      positive = exponential(t - peak), other = exponential((t - peak) * slope);
    });
    finish(at, positive_offset + other_offset * slope);
    if (kExtras == kAnything && scoring_.edge_ids) edge_gradients(at, t);
  }

 private:
  template <Extras kExtras>
  HETKERN_INLINE Vector weigh(EdgeLanes<L> edges, Place at, Floats<8> t, Vector& x, Vector& delta) const {
    const int64_t stride = shape_.padded_heads();
    const auto field = [&](Packed which) {
      return edges.gather(t_.packed + which * stride + at.first_head, rows_.indices, kPackedFields * stride);
    };
    x = field(kScore) + this->template with_edge_score<kExtras>(twice<L>(t), edges, at);
    delta = field(kDelta);
    return exponential(leaky_relu(x, scoring_.slope) - field(kTop)) * field(kInverse);
  }

  HETKERN_INLINE void finish(Place at, Floats<8> offset) {
    const int64_t base = (at.row * shape_.heads + at.first_head) * shape_.width;
    Floats<8> along[8] = {};
    sums_.each(at.first_head, [&](int head, int64_t cell, Floats<8> positive, Floats<8> other) {
      store(t_.d_h + base + cell, positive + other);
      along[head] += (positive + other * scoring_.slope) * load<8>(t_.h + base + cell);
    });
    // The features of a source without edges may be anything, NaN too.
    store(t_.d_src + at.row * shape_.padded_heads() + at.first_head,
          rows_.is_empty(at.row) ? Floats<8>{} : sums_of(along) - offset);
  }

  HETKERN_INLINE void edge_gradients(Place at, Floats<8> t) const {
    typename Base::Words head;
    for (int lane = 0; lane < L; ++lane) head[lane] = at.first_head + lane % 8;
    const auto row_key = this->dropout_.row_key(at.row, head, 0);
    for (int64_t edge = rows_.indptr[at.row]; edge < rows_.indptr[at.row + 1]; ++edge) {
      const EdgeLanes<L> edges{edge, edge};
      Vector x, delta;
      const Vector p = weigh<kAnything>(edges, at, t, x, delta);
      const Floats<8> dots = head_dots(t_.grad + rows_.indices[edge] * shape_.features(),
                                       t_.h + at.row * shape_.features(), shape_, at.first_head);
      const Vector along = p * this->template dropout_factor<kAnything>(edges, row_key) * twice<L>(dots);
      const Vector d_x = along * this->edge_weight(edges, at) - p * delta;
      const int64_t to = scoring_.edge_ids[edge] * shape_.padded_heads() + at.first_head;
      if (t_.d_edge_weight) store(t_.d_edge_weight + to, both_added<L>(edges.once(along)));
      if (t_.d_edge_score) store(t_.d_edge_score + to, both_added<L>(edges.once(x > 0.f ? d_x : d_x * scoring_.slope)));
    }
  }

  const BackwardTensors t_;
};

template <template <int> class Pass, typename Tensors>
void run_rows(int64_t num_rows, int64_t num_edges, const Rows& rows, const Scoring& scoring, const Scanned& scanned,
              const Tensors& tensors, Shape shape) {
  // A grain of some 2,000 edges takes a few microseconds: worth a thread, and small enough to even them out.
  WorkQueue queue(num_rows, 2048 / (num_edges / num_rows + 8) + 1);
  queue.run([&](auto lanes) {
    Pass<lanes> pass(rows, scoring, scanned, tensors, shape);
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

using Tensors = std::vector<OptionalTensor>;

void attention_fwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors);
  const Tensor& out = *tensors[3];
  run_rows<Forward>(out.size(0), num_edges, Rows::read(rows), Scoring::read(scoring, slope, scale, threshold),
                    Scanned::read(scanned), ForwardTensors{next, next, next, next, next, next}, Shape::of(out));
}

void attention_bwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors);
  const Tensor& h = *tensors[1];
  run_rows<Backward>(h.size(0), num_edges, Rows::read(rows), Scoring::read(scoring, slope, scale, threshold),
                     Scanned::read(scanned), BackwardTensors{next, next, next, next, next, next, next, next},
                     Shape::of(h));
}

// The part of the backward pass that needs no edge: s_dst's gradient, and what the sources read of each destination.
void attention_bwd_nodes(Tensor grad, Tensor exact, Tensor lean, Tensor stats, Tensor s_dst, Tensor packed,
                         Tensor d_dst, double slope) {
  const Shape shape = Shape::of(grad);
  const int64_t stride = shape.padded_heads();
  const float *g = data<float>(grad), *out = data<float>(exact), *leans = data<float>(lean);
  const float *kept = data<float>(stats), *s = data<float>(s_dst);
  float *to = data<float>(packed), *d = data<float>(d_dst);
  WorkQueue queue(grad.size(0), 512);
  queue.run([&](auto) {
    queue.each([&](int64_t row) {
      const int64_t base = row * shape.features();
      for (int64_t head = 0; head < shape.heads; head += 8) {
        float* fields = to + row * kPackedFields * stride + head;
        store(fields + kScore * stride, load<8>(s + row * stride + head));
        store(fields + kTop * stride, load<8>(kept + row * 2 * stride + head));
        store(fields + kInverse * stride, load<8>(kept + (row * 2 + 1) * stride + head));
        store(fields + kDelta * stride, head_dots(g + base, out + base, shape, head));
        store(d + row * stride + head, head_dots(g + base, leans + base, shape, head) * float(1 - slope));
      }
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "attention_fwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] scanned, Tensor(a!)?[] tensors, float slope, float "
      "scale, int threshold, int num_edges) -> ()");
  m.def(
      "attention_bwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] scanned, Tensor(a!)?[] tensors, float slope, float "
      "scale, int threshold, int num_edges) -> ()");
  m.def(
      "attention_bwd_nodes(Tensor grad, Tensor exact, Tensor lean, Tensor stats, Tensor s_dst, Tensor(a!) packed, "
      "Tensor(b!) d_dst, float slope) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("attention_fwd", TORCH_BOX(&attention_fwd));
  m.impl("attention_bwd", TORCH_BOX(&attention_bwd));
  m.impl("attention_bwd_nodes", TORCH_BOX(&attention_bwd_nodes));
}

}  // namespace hetkern
