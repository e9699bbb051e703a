// Attention's forward pass. A row is a destination.
#include <cmath>

#include "cpu/attention_walk.h"

namespace hetkern {
namespace {

struct ForwardTensors {
  Features h, out;
  const float *s_src, *s_dst;
  float *exact, *lean, *stats;  // null in inference; `exact` is `out` where that is float32
};

class Forward : RowWalker<false> {
 public:
  Forward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const ForwardTensors& tensors, Shape shape)
      : RowWalker(rows, scoring, scanned, tensors.h, tensors.s_src, shape), t_(tensors) {}

  // Any score near the top serves as well as the top, so the first edge's is tried before a pass is spent on it.
  template <Extras kExtras, int kGroup>
  HETKERN_INLINE void run(Place<kGroup> at) {
    const Vector s = at.read(t_.s_dst + at.row * shape_.heads);
    Vector top, positive_mass, other_mass;
    for (bool guess = true;; guess = false) {
      top = top_score<kExtras>(at, s, guess ? 1 : INT64_MAX);
      add_row<kExtras>(at, s, top, positive_mass, other_mass);
      if (!guess || sum(part<8>(positive_mass + other_mass)) < kMostMass) break;
    }
    finish(at, top, positive_mass, other_mass);
  }

 private:
  // Past this, exponents are large enough for their rounding to show.
  static constexpr float kMostMass = 1e9f, kMostExponent = 30.f;

  template <Extras kExtras, int kGroup>
  HETKERN_INLINE void add_row(Place<kGroup> at, Vector s, Vector top, Vector& positive_mass, Vector& other_mass) {
    const float slope = scoring_.slope;
    Vector positive_batch{}, other_batch{};
    positive_mass = other_mass = Vector{};
    sums_.clear(at.first_head, at.heads);
    add_edges<kExtras>(
        at,
        [&](EdgeLanes<kGroup> edges, Vector& x) {
          x = s + source_scores<kExtras>(edges, at);
          return exponential(minimum(leaky_relu(x, slope) - top, splat<kLanes>(kMostExponent)));
        },
        [&](Vector positive, Vector other) { positive_batch += positive, other_batch += other; },
        [&] {
          positive_mass += at.total(positive_batch), other_mass += at.total(other_batch);
          positive_batch = other_batch = Vector{};
        });
    add_scanned<kExtras>(at, positive_mass, other_mass, [&](Vector peak, Vector& positive, Vector& other) {
      positive = exponential(s + peak - top), other = exponential(minimum((s + peak) * slope, top) - top);
    });
  }

  template <Extras kExtras, int kGroup>
  HETKERN_INLINE Vector source_scores(EdgeLanes<kGroup> edges, Place<kGroup> at) const {
    return with_edge_score<kExtras>(edges.gather(t_.s_src + at.first_head, rows_.indices, padded_heads(at)), edges, at);
  }

  // The top score among the scanned bicliques and the first `most` edges of each range.
  // The LeakyReLU is monotone on each side of 0, so the top score comes from the least or the greatest source.
  template <Extras kExtras, int kGroup>
  HETKERN_INLINE Vector top_score(Place<kGroup> at, Vector s, int64_t most) const {
    Vector high = splat<kLanes>(-INFINITY), low = splat<kLanes>(INFINITY);
    each_range(at.row, [&](int64_t first, int64_t last, int32_t) {
      for (int64_t edge = first; edge < last && edge - first < most; ++edge) {
        const Vector x = source_scores<kExtras>({edge, edge}, at);
        high = maximum(high, x), low = minimum(low, x);
      }
    });
    if (kExtras == kNothing && scanned_)
      for (int64_t member = rows_.member_ptr[at.row]; member < rows_.member_ptr[at.row + 1]; ++member)
        high = maximum(high, peak_of(rows_.members[member], at));
    const Vector top = maximum(splat<kLanes>(kLowestTop), leaky_relu(s + high, scoring_.slope));
    return scoring_.slope < 0 ? maximum(top, leaky_relu(s + low, scoring_.slope)) : top;
  }

  template <int kGroup>
  __attribute__((noinline, flatten)) void finish(Place<kGroup> at, Vector top, Vector positive_mass,
                                                 Vector other_mass) {
    const Vector mass = positive_mass + other_mass, inverse = mass == 0.f ? Vector{} : 1.f / mass;
    float scale[8], on_positive[8], on_other[8];
    store(scale, part<8>(inverse));
    store(on_positive, part<8>(other_mass * inverse * inverse));
    store(on_other, part<8>(positive_mass * inverse * inverse));
    const int64_t base = (at.row * shape_.heads + at.first_head) * shape_.width;
    sums_.each([&](int64_t cell, int count, Vector positive, Vector other) {
      const auto spread = [&](const float* by_head) { return sums_.spread(by_head, cell); };
      const Vector out = (positive + other) * spread(scale);
      t_.out.write(base + cell, out, count);
      if (t_.exact && t_.exact != t_.out.start) store_first(t_.exact + base + cell, out, count);
      if (t_.lean) store_first(t_.lean + base + cell, positive * spread(on_positive) - other * spread(on_other), count);
    });
    if (!t_.stats) return;
    float* stats = t_.stats + at.row * 2 * shape_.heads;
    at.write(stats, top);
    at.write(stats + shape_.heads, inverse);
  }

  const ForwardTensors t_;
};

void attention_fwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors, 2);
  const Tensor& out = *tensors[1];
  prefer_huge_pages(out, tensors[4], tensors[5], tensors[6]);
  run_rows<Forward>(out.size(0), num_edges, Rows::read(rows), Scoring::read(scoring, slope, scale, threshold),
                    Scanned::read(scanned), ForwardTensors{tensors[0], tensors[1], next, next, next, next, next},
                    Shape::of(*tensors[0]));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "attention_fwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] scanned, Tensor(a!)?[] tensors, float slope, float "
      "scale, int threshold, int num_edges) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("attention_fwd", TORCH_BOX(&attention_fwd)); }

}  // namespace hetkern
