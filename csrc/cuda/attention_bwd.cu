// Attention's backward pass. kernels/attention_backward.py gives the formulas and the same kernels in Triton.
#include "cuda/attention_lanes.h"

namespace hetkern {
namespace {

// What a source reads of a destination, for one head.
struct alignas(16) Destination {
  float score, top, inverse, delta;

  __device__ float softmax_weight(float x, float slope) const { return __expf(leaky_relu(x, slope) - top) * inverse; }
};

template <typename T>
struct Backward {
  const T *grad, *h;
  const float *s_src, *s_dst, *exact, *lean, *stats;
  Destination* packed;
  float *d_dst, *d_edge_score, *d_edge_weight;
  T* d_h;
  float *d_src, *parts, *part_scores;
};

template <typename T>
__global__ void attention_bwd_nodes_kernel(Backward<T> t, int64_t num_dst, float slope, Shape shape) {
  const Lane<T> lane(shape);
  if (lane.item >= num_dst) return;
  const int64_t line = lane.item * shape.heads + lane.head, pair = lane.item * 2 * shape.heads + lane.head;
  float delta = 0, along = 0;
  for (int64_t at = line * shape.width + lane.first; at < (line + 1) * shape.width; at += lane.step) {
    const Vector<T> g = load<T>(t.grad + at);
    delta += g.dot(load<T>(t.exact + at)), along += g.dot(load<T>(t.lean + at));
  }
  t.d_dst[line] = (1 - slope) * lane.head_sum(along);
  t.packed[line] = {t.s_dst[line], t.stats[pair], t.stats[pair + shape.heads], lane.head_sum(delta)};
}

template <typename T>
__device__ void edge_gradients(const Backward<T>& t, const Pass& pass, const Scoring& scoring, Shape shape,
                               const Lane<T>& lane, const Segment& segment) {
  const int64_t own = segment.row * shape.heads + lane.head;
  for (int nth = 0; nth < segment.length; ++nth) {
    const int32_t column = pass.indices[segment.start + nth];
    const int64_t line = int64_t(column) * shape.heads + lane.head;
    float along = 0;
    for (int d = lane.first; d < shape.width; d += lane.step)
      along += load<T>(t.grad + line * shape.width + d).dot(load<T>(t.h + own * shape.width + d));
    const Destination to = t.packed[line];
    const float x =
        to.score + (t.s_src[own] + segment.term(scoring.edge_score, scoring, nth, shape.heads, lane.head, 0));
    const float alpha = to.softmax_weight(x, scoring.slope);
    along = lane.head_sum(along) * alpha * segment.dropout_factor(scoring, column, nth);
    const float d_x =
        along * segment.term(scoring.edge_weight, scoring, nth, shape.heads, lane.head, 1) - alpha * to.delta;
    const int64_t edge = scoring.edge_ids[segment.start + nth] * shape.heads + lane.head;
    if (t.d_edge_weight) t.d_edge_weight[edge] = along;
    if (t.d_edge_score) t.d_edge_score[edge] = x > 0 ? d_x : d_x * scoring.slope;
  }
}

// kPlain promises no dropout and no per-edge terms.
template <typename T, bool kPlain>
__global__ void __launch_bounds__(kBlock) attention_bwd_kernel(Backward<T> t, Pass pass, Scoring scoring, Shape shape) {
  const Lane<T> lane(shape);
  if (lane.item >= pass.count) return;
  const Segment segment(pass, scoring, lane.item, lane.head, true);
  const int heads = shape.heads, features = heads * shape.width;
  const int64_t own = segment.row * heads + lane.head, piece = segment.slot * heads + lane.head;
  const float s = t.s_src[own];
  const Destination* packed = t.packed + lane.head;
  float d_score = 0;
  for (int d = lane.first; d < shape.width; d += lane.step) {
    const T* grad = t.grad + lane.head * shape.width + d;
    Vector<T> total, tilted;
    float offset = 0;
    int32_t coming[kUnroll];
    segment.columns(pass, 0, coming);
    for (int done = 0; done < segment.length; done += kUnroll) {
      int32_t column[kUnroll];
      Packet<T> g[kUnroll];
      Destination to[kUnroll] = {};
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        column[u] = coming[u];
        if (column[u] >= 0) g[u].load(grad + int64_t(column[u]) * features);
        if (column[u] >= 0) to[u] = packed[int64_t(column[u]) * heads];
      }
      segment.columns(pass, done + kUnroll, coming);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        float x = s, factor = 1;
        if (!kPlain && column[u] >= 0) {
          x += segment.term(scoring.edge_score, scoring, done + u, heads, lane.head, 0);
          factor = segment.dropout_factor(scoring, column[u], done + u) *
                   segment.term(scoring.edge_weight, scoring, done + u, heads, lane.head, 1);
        }
        x += to[u].score;
        const float alpha = column[u] >= 0 ? to[u].softmax_weight(x, scoring.slope) : 0;
        const float tilt = x > 0 ? 1 : scoring.slope;
        total.add(alpha * factor, g[u].floats());
        tilted.add(alpha * factor * tilt, g[u].floats());
        offset += alpha * tilt * to[u].delta;
      }
    }
    if (segment.length) d_score += tilted.dot(load<T>(t.h + own * shape.width + d)) - (d == 0 ? offset : 0);
    segment.slot < 0 ? store(t.d_h + own * shape.width + d, total) : store(t.parts + piece * shape.width + d, total);
  }
  (segment.slot < 0 ? t.d_src[own] : t.part_scores[piece]) = lane.head_sum(d_score);
  if (!kPlain && scoring.edge_ids) edge_gradients(t, pass, scoring, shape, lane, segment);
}

template <typename T>
__global__ void attention_bwd_merge_kernel(Backward<T> t, Pass pass, Shape shape) {
  const Lane<T> lane(shape);
  if (lane.item >= pass.cuts) return;
  const int64_t heads = shape.heads, first = pass.cut_slots[lane.item], last = first + pass.cut_pieces[lane.item];
  const int64_t own = pass.cut_rows[lane.item] * heads + lane.head;
  for (int d = lane.first; d < shape.width; d += lane.step) {
    Vector<T> total;
    float d_score = 0;
#pragma unroll 4
    for (int64_t slot = first; slot < last; ++slot) {
      total.add(1.f, load<T>(t.parts + (slot * heads + lane.head) * shape.width + d));
      d_score += t.part_scores[slot * heads + lane.head];
    }
    store(t.d_h + own * shape.width + d, total);
    t.d_src[own] = d_score;
  }
}

void attention_bwd(Tensors walk, Tensors by_edge, Tensors tensors, double slope, double scale, int64_t threshold,
                   int64_t count, int64_t stream) {
  const Tensor& grad = *tensors[0];
  const Shape shape = Shape::of(grad);
  const Pass pass = Pass::read(walk, count);
  const Scoring scoring = Scoring::read(by_edge, slope, scale, threshold);
  with_type(grad, [&](auto zero) {
    using T = decltype(zero);
    TensorReader next(tensors);
    const Backward<T> t{next, next, next, next, next, next, next, next, next, next, next, next, next, next, next};
    const auto kernel =
        scoring.seed || scoring.edge_ids ? attention_bwd_kernel<T, false> : attention_bwd_kernel<T, true>;
    launch(attention_bwd_nodes_kernel<T>, shape.threads(grad.size(0)), stream, t, grad.size(0), scoring.slope, shape);
    launch(kernel, shape.threads(count), stream, t, pass, scoring, shape);
    launch(attention_bwd_merge_kernel<T>, shape.threads(pass.cuts), stream, t, pass, shape);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cuda, m) {
  m.def(
      "attention_bwd(Tensor?[] walk, Tensor?[] by_edge, Tensor(a!)?[] tensors, float slope, float scale, int "
      "threshold, int count, int stream) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cuda, CUDA, m) { m.impl("attention_bwd", TORCH_BOX(&attention_bwd)); }

}  // namespace hetkern
