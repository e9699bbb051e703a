// Attention's backward pass. A row is a source. kernels/attention_backward.py gives the formulas.
#include "cpu/attention_walk.h"

namespace hetkern {
namespace {

struct BackwardTensors {
  Features grad, h, d_h;
  const float *s_src, *packed;
  float *d_src, *d_edge_score, *d_edge_weight;
};

class Backward : RowWalker<true> {
 public:
  Backward(const Rows& rows, const Scoring& scoring, const Scanned& scanned, const BackwardTensors& tensors,
           Shape shape)
      : RowWalker(rows, scoring, scanned, tensors.grad, tensors.packed, shape), t_(tensors) {}

  template <Extras kExtras, int kGroup>
  HETKERN_INLINE void run(Place<kGroup> at) {
    const float slope = scoring_.slope;
    const Vector t = at.read(t_.s_src + at.row * shape_.heads);
    Vector positive_offset{}, other_offset{}, positive_batch{}, other_batch{}, delta;
    sums_.clear(at.first_head, at.heads);
    add_edges<kExtras>(
        at, [&](EdgeLanes<kGroup> edges, Vector& x) { return weigh<kExtras>(edges, at, t, x, delta); },
        [&](Vector positive, Vector other) { positive_batch += positive * delta, other_batch += other * delta; },
        [&] {
          positive_offset += at.total(positive_batch), other_offset += at.total(other_batch);
          positive_batch = other_batch = Vector{};
        });
    add_scanned<kExtras>(at, positive_offset, other_offset, [&](Vector peak, Vector& positive, Vector& other) {
      positive = exponential(t - peak), other = exponential((t - peak) * slope);
    });
    finish(at, positive_offset + other_offset * slope);
    if (kExtras == kAnything && scoring_.edge_ids) edge_gradients(at, t);
  }

 private:
  template <Extras kExtras, int kGroup>
  HETKERN_INLINE Vector weigh(EdgeLanes<kGroup> edges, Place<kGroup> at, Vector t, Vector& x, Vector& delta) const {
    const auto fields = edges.gather_fields(t_.packed + at.first_head, rows_.indices, padded_heads(at));
    x = fields[kScore] + with_edge_score<kExtras>(t, edges, at);
    delta = fields[kDelta];
    return exponential(leaky_relu(x, scoring_.slope) - fields[kTop]) * fields[kInverse];
  }

  // The group's features of one node.
  template <int kGroup>
  HETKERN_INLINE const float* floats_of(const Features& table, int64_t node, Place<kGroup> at,
                                        std::vector<float>& spare) const {
    return table.as_floats((node * shape_.heads + at.first_head) * shape_.width, at.heads * shape_.width, spare.data());
  }

  // The dot products of the source's features with these, by head.
  template <int kGroup>
  HETKERN_INLINE Vector dots_with(const float* features, Place<kGroup> at) {
    return at.repeated(head_dots(features, floats_of(t_.h, at.row, at, own_), at.heads, shape_.width));
  }

  template <int kGroup>
  __attribute__((noinline, flatten)) void finish(Place<kGroup> at, Vector offset) {
    const int64_t base = (at.row * shape_.heads + at.first_head) * shape_.width;
    float* sloped = partner_.data();
    sums_.each([&](int64_t cell, int count, Vector positive, Vector other) {
      t_.d_h.write(base + cell, positive + other, count);
      store(sloped + cell, positive + other * scoring_.slope);
    });
    // The features of a source without edges may be anything, NaN too.
    at.write(t_.d_src + at.row * shape_.heads, rows_.is_empty(at.row) ? Vector{} : dots_with(sloped, at) - offset);
  }

  template <int kGroup>
  HETKERN_INLINE void edge_gradients(Place<kGroup> at, Vector t) {
    const Words row_key = dropout_.row_key(at.row, at.head_numbers(), 0);
    for (int64_t edge = rows_.indptr[at.row]; edge < rows_.indptr[at.row + 1]; ++edge) {
      const EdgeLanes<kGroup> edges{edge, edge};
      Vector x, delta;
      const Vector p = weigh<kAnything>(edges, at, t, x, delta);
      const Vector dots = dots_with(floats_of(t_.grad, rows_.indices[edge], at, partner_), at);
      const Vector along = p * dropout_factor<kAnything>(edges, row_key) * dots;
      const Vector d_x = along * edge_weight(edges, at) - p * delta;
      const int64_t to = scoring_.edge_ids[edge] * shape_.heads;
      if (t_.d_edge_weight) at.write(t_.d_edge_weight + to, along);
      if (t_.d_edge_score) at.write(t_.d_edge_score + to, x > 0.f ? d_x : d_x * scoring_.slope);
    }
  }

  const BackwardTensors t_;
  // Room for the two sides of a dot product.
  std::vector<float> own_ = std::vector<float>(shape_.group() * shape_.width + kLanes), partner_ = own_;
};

void attention_bwd(Tensors rows, Tensors scoring, Tensors scanned, Tensors tensors, double slope, double scale,
                   int64_t threshold, int64_t num_edges) {
  TensorReader next(tensors, 3);
  const Tensor& h = *tensors[1];
  prefer_huge_pages(tensors[2], tensors[5], tensors[6], tensors[7]);
  run_rows<Backward>(
      h.size(0), num_edges, Rows::read(rows), Scoring::read(scoring, slope, scale, threshold), Scanned::read(scanned),
      BackwardTensors{tensors[0], tensors[1], tensors[2], next, next, next, next, next}, Shape::of(*tensors[0]));
}

// The part of the backward pass that needs no edge: s_dst's gradient, and what the sources read of each destination.
void attention_bwd_nodes(Tensor grad, Tensor exact, Tensor lean, Tensor stats, Tensor s_dst, Tensor packed,
                         Tensor d_dst, double slope) {
  const Shape shape = Shape::of(grad);
  const int64_t stride = shape.padded_heads();
  const Features gradients(grad);
  const float *out = data<float>(exact), *leans = data<float>(lean);
  const float *kept = data<float>(stats), *s = data<float>(s_dst);
  float *to = data<float>(packed), *d = data<float>(d_dst);
  prefer_huge_pages(packed, d_dst);
  WorkQueue queue(grad.size(0), 512);
  queue.run([&] {
    std::vector<float> spare(shape.features() + kLanes);
    queue.each([&](int64_t row) {
      const float* g = gradients.as_floats(row * shape.features(), shape.features(), spare.data());
      for (int64_t head = 0; head < shape.heads; head += 8) {
        const int heads = lanes_left<8>(head, shape.heads);
        const int64_t own = row * shape.heads + head, base = own * shape.width;
        const auto pack = [&](Packed field, Floats<8> x) {
          store_first(to + (row * kPackedFields + field) * stride + head, x, shape.group());
        };
        pack(kScore, load_first<8>(s + own, heads));
        pack(kTop, load_first<8>(kept + row * 2 * shape.heads + head, heads));
        pack(kInverse, load_first<8>(kept + (row * 2 + 1) * shape.heads + head, heads));
        pack(kDelta, head_dots(g + head * shape.width, out + base, heads, shape.width));
        store_first(d + own, head_dots(g + head * shape.width, leans + base, heads, shape.width) * float(1 - slope),
                    heads);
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
