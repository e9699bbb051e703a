// Attention's forward pass. A row is a destination.
#include <cmath>

#include "cpu/attention_walk.h"

namespace hetkern {
namespace {

struct ForwardTensors {
  const float *h, *s_src, *s_dst;
  float *out, *lean, *stats;  // the last two are null in inference
};

class Forward : RowWalker<false> {
 public:
  Forward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const ForwardTensors& tensors, Shape shape)
      : RowWalker(rows, scoring, scanned, tensors.h, tensors.s_src, shape), t_(tensors) {}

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
    add_edges<kExtras>(
        at,
        [&](EdgeLanes edges, Vector& x) {
          x = twice(s) + with_edge_score<kExtras>(edges.gather(s_src, rows_.indices, stride), edges, at);
          return exponential(minimum(leaky_relu(x, slope) - twice(top), splat<kLanes>(kMostExponent)));
        },
        [&](Vector positive, Vector other) { positive_batch += positive, other_batch += other; },
        [&] {
          positive_mass += both_added(positive_batch), other_mass += both_added(other_batch);
          positive_batch = other_batch = Vector{};
        });
    add_scanned(at, positive_mass, other_mass, [&](Floats<8> peak, Floats<8>& positive, Floats<8>& other) {
      positive = exponential(s + peak - top), other = exponential(minimum((s + peak) * slope, top) - top);
    });
  }

  // The top score among the scanned bicliques and the first `most` edges of each range.
  // The LeakyReLU is monotone on each side of 0, so the top score comes from the least or the greatest source.
  template <Extras kExtras>
  HETKERN_INLINE Floats<8> top_score(Place at, Floats<8> s, int64_t most) const {
    Floats<8> high = splat<8>(-INFINITY), low = splat<8>(INFINITY);
    each_range(at.row, [&](int64_t first, int64_t last, int32_t) {
      for (int64_t edge = first; edge < last && edge - first < most; ++edge) {
        Floats<8> x = load<8>(t_.s_src + rows_.indices[edge] * shape_.padded_heads() + at.first_head);
        if (kExtras == kAnything && scoring_.edge_score)
          x += load<8>(scoring_.edge_score + scoring_.edge_ids[edge] * shape_.padded_heads() + at.first_head);
        high = maximum(high, x), low = minimum(low, x);
      }
    });
    if (scanned_.sums)
      for (int64_t member = rows_.member_ptr[at.row]; member < rows_.member_ptr[at.row + 1]; ++member)
        high = maximum(high, peak_of(rows_.members[member], at));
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

void attention_fwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors);
  const Tensor& out = *tensors[3];
  prefer_huge_pages(out, tensors[4], tensors[5]);
  run_rows<Forward>(out.size(0), num_edges, Rows::read(rows), Scoring::read(scoring, slope, scale, threshold),
                    Scanned::read(scanned), ForwardTensors{next, next, next, next, next, next}, Shape::of(out));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "attention_fwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] scanned, Tensor(a!)?[] tensors, float slope, float "
      "scale, int threshold, int num_edges) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("attention_fwd", TORCH_BOX(&attention_fwd)); }

}  // namespace hetkern
