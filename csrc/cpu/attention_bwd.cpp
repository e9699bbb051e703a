// Attention's backward pass. A row is a source. kernels/attention_backward.py gives the formulas.
#include "cpu/attention_walk.h"

namespace hetkern {
namespace {

struct BackwardTensors {
  const float *grad, *h, *s_src, *packed;
  float *d_h, *d_src, *d_edge_score, *d_edge_weight;
};

class Backward : RowWalker<true> {
 public:
  Backward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const BackwardTensors& tensors,
           Shape shape)
      : RowWalker(rows, scoring, scanned, tensors.grad, tensors.packed, shape), t_(tensors) {}

  template <Extras kExtras>
  HETKERN_INLINE void run(Place at) {
    const int64_t stride = shape_.padded_heads();
    const float slope = scoring_.slope;
    const Floats<8> t = load<8>(t_.s_src + at.row * stride + at.first_head);
    Floats<8> positive_offset{}, other_offset{};
    Vector positive_batch{}, other_batch{}, delta;
    sums_.clear();
    add_edges<kExtras>(
        at, [&](EdgeLanes edges, Vector& x) { return weigh<kExtras>(edges, at, t, x, delta); },
        [&](Vector positive, Vector other) { positive_batch += positive * delta, other_batch += other * delta; },
        [&] {
          positive_offset += both_added(positive_batch), other_offset += both_added(other_batch);
          positive_batch = other_batch = Vector{};
        });
    add_scanned(at, positive_offset, other_offset, [&](Floats<8> peak, Floats<8>& positive, Floats<8>& other) {
      positive = exponential(t - peak), other = exponential((t - peak) * slope);
    });
    finish(at, positive_offset + other_offset * slope);
    if (kExtras == kAnything && scoring_.edge_ids) edge_gradients(at, t);
  }

 private:
  template <Extras kExtras>
  HETKERN_INLINE Vector weigh(EdgeLanes edges, Place at, Floats<8> t, Vector& x, Vector& delta) const {
    const int64_t stride = shape_.padded_heads();
    const auto field = [&](Packed which) {
      return edges.gather(t_.packed + which * stride + at.first_head, rows_.indices, kPackedFields * stride);
    };
    x = field(kScore) + with_edge_score<kExtras>(twice(t), edges, at);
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
    Words head;
    for (int lane = 0; lane < kLanes; ++lane) head[lane] = at.first_head + lane % 8;
    const auto row_key = dropout_.row_key(at.row, head, 0);
    for (int64_t edge = rows_.indptr[at.row]; edge < rows_.indptr[at.row + 1]; ++edge) {
      const EdgeLanes edges{edge, edge};
      Vector x, delta;
      const Vector p = weigh<kAnything>(edges, at, t, x, delta);
      const Floats<8> dots = head_dots(t_.grad + rows_.indices[edge] * shape_.features(),
                                       t_.h + at.row * shape_.features(), shape_, at.first_head);
      const Vector along = p * dropout_factor<kAnything>(edges, row_key) * twice(dots);
      const Vector d_x = along * edge_weight(edges, at) - p * delta;
      const int64_t to = scoring_.edge_ids[edge] * shape_.padded_heads() + at.first_head;
      if (t_.d_edge_weight) store(t_.d_edge_weight + to, both_added(edges.once(along)));
      if (t_.d_edge_score) store(t_.d_edge_score + to, both_added(edges.once(x > 0.f ? d_x : d_x * scoring_.slope)));
    }
  }

  const BackwardTensors t_;
};

void attention_bwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors);
  const Tensor& h = *tensors[1];
  prefer_huge_pages(tensors[4], tensors[5], tensors[6], tensors[7]);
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
  prefer_huge_pages(packed, d_dst);
  WorkQueue queue(grad.size(0), 512);
  queue.run([&] {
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
      "attention_bwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] scanned, Tensor(a!)?[] tensors, float slope, float "
      "scale, int threshold, int num_edges) -> ()");
  m.def(
      "attention_bwd_nodes(Tensor grad, Tensor exact, Tensor lean, Tensor stats, Tensor s_dst, Tensor(a!) packed, "
      "Tensor(b!) d_dst, float slope) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("attention_bwd", TORCH_BOX(&attention_bwd));
  m.impl("attention_bwd_nodes", TORCH_BOX(&attention_bwd_nodes));
}

}  // namespace hetkern
