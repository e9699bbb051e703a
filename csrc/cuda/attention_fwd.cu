// Attention's forward pass. kernels/attention_forward.py describes the same kernels in Triton.
#include "cuda/attention_lanes.h"

namespace hetkern {
namespace {

template <typename T>
struct Forward {
  const T* h;
  const float *s_src, *s_dst;
  T* out;
  float *exact, *lean, *stats, *parts, *part_stats;  // null where the call has no use for them
};

// The top score so far and, against it, the weights and weighted features of positive scores (0) and the rest (1).
template <typename T>
struct Running {
  float top = kLowestTop, mass[2] = {};
  Vector<T> sum[2];

  __device__ void raise_top(float new_top) {
    const float shrink = __expf(top - new_top);
    top = new_top;
    for (int side = 0; side < 2; ++side) mass[side] *= shrink, sum[side] = sum[side] * shrink;
  }

  // Writes a whole row's results, or leaves a piece of a row in its scratch slot.
  __device__ void finish(const Forward<T>& t, Shape shape, int64_t row, int64_t slot, int head, int d) {
    const int64_t heads = shape.heads;
    if (!t.lean) mass[0] += mass[1], mass[1] = 0, sum[0].add(1.f, sum[1]), sum[1] = {};
    if (slot >= 0) {
      float* stats = t.part_stats + slot * 3 * heads + head;
      stats[0] = top, stats[heads] = mass[0], stats[2 * heads] = mass[1];
      float* part = t.parts + ((t.lean ? 2 : 1) * slot * heads + head) * shape.width + d;
      store(part, sum[0]);
      if (t.lean) store(part + heads * shape.width, sum[1]);
      return;
    }
    const float total = mass[0] + mass[1], inverse = total == 0 ? 0 : 1 / total;
    const int64_t at = (row * heads + head) * shape.width + d;
    Vector<T> mean = sum[0] * inverse, lean = sum[0] * (mass[1] * inverse * inverse);
    mean.add(inverse, sum[1]);
    lean.add(-mass[0] * inverse * inverse, sum[1]);
    store(t.out + at, mean);
    if (t.exact) store(t.exact + at, mean);
    if (!t.lean) return;
    store(t.lean + at, lean);
    t.stats[row * 2 * heads + head] = top, t.stats[(row * 2 + 1) * heads + head] = inverse;
  }
};

// kPlain promises no dropout and no per-edge terms.
template <typename T, bool kPlain>
__global__ void __launch_bounds__(kBlock) attention_fwd_kernel(Forward<T> t, Pass pass, Scoring scoring, Shape shape) {
  const Lane<T> lane(shape);
  if (lane.item >= pass.count) return;
  const Segment segment(pass, scoring, lane.item, lane.head, false);
  const int heads = shape.heads, features = heads * shape.width;
  const float s = t.s_dst[segment.row * heads + lane.head], *s_src = t.s_src + lane.head;
  for (int d = lane.first; d < shape.width; d += lane.step) {
    const T* h = t.h + lane.head * shape.width + d;
    Running<T> running;
    int32_t coming[kUnroll];
    segment.columns(pass, 0, coming);
    for (int done = 0; done < segment.length; done += kUnroll) {
      int32_t column[kUnroll];
      Packet<T> v[kUnroll];
      float x[kUnroll] = {}, score[kUnroll], top = running.top;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        column[u] = coming[u];
        if (column[u] >= 0) v[u].load(h + int64_t(column[u]) * features);
        if (column[u] >= 0) x[u] = __ldg(s_src + int64_t(column[u]) * heads);
      }
      segment.columns(pass, done + kUnroll, coming);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (!kPlain && column[u] >= 0) x[u] += segment.term(scoring.edge_score, scoring, done + u, heads, lane.head, 0);
        x[u] += s;
        score[u] = column[u] >= 0 ? leaky_relu(x[u], scoring.slope) : -INFINITY;
        top = fmaxf(top, score[u]);
      }
      running.raise_top(top);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const float p = __expf(score[u] - top);
        float weight = p;
        if (!kPlain && column[u] >= 0)
          weight *= segment.dropout_factor(scoring, column[u], done + u) *
                    segment.term(scoring.edge_weight, scoring, done + u, heads, lane.head, 1);
        const bool positive = x[u] > 0;
        running.mass[0] += positive ? p : 0, running.mass[1] += positive ? 0 : p;
        running.sum[0].add(positive ? weight : 0, v[u].floats());
        running.sum[1].add(positive ? 0 : weight, v[u].floats());
      }
    }
    running.finish(t, shape, segment.row, segment.slot, lane.head, d);
  }
}

template <typename T>
__global__ void attention_fwd_merge_kernel(Forward<T> t, Pass pass, Shape shape) {
  const Lane<T> lane(shape);
  if (lane.item >= pass.cuts) return;
  const int64_t heads = shape.heads, first = pass.cut_slots[lane.item], last = first + pass.cut_pieces[lane.item];
  const float* stats = t.part_stats + lane.head;
  for (int d = lane.first; d < shape.width; d += lane.step) {
    Running<T> running;
    for (int64_t slot = first; slot < last; ++slot) running.top = fmaxf(running.top, stats[slot * 3 * heads]);
#pragma unroll 4
    for (int64_t slot = first; slot < last; ++slot) {
      const float weight = __expf(stats[slot * 3 * heads] - running.top);
      const float* part = t.parts + ((t.lean ? 2 : 1) * slot * heads + lane.head) * shape.width + d;
      for (int side = 0; side < 2; ++side) running.mass[side] += weight * stats[(slot * 3 + 1 + side) * heads];
      running.sum[0].add(weight, load<T>(part));
      if (t.lean) running.sum[1].add(weight, load<T>(part + heads * shape.width));
    }
    running.finish(t, shape, pass.cut_rows[lane.item], -1, lane.head, d);
  }
}

void attention_fwd(Tensors walk, Tensors by_edge, Tensors tensors, double slope, double scale, int64_t threshold,
                   int64_t count, int64_t stream) {
  const Shape shape = Shape::of(*tensors[0]);
  const Pass pass = Pass::read(walk, count);
  const Scoring scoring = Scoring::read(by_edge, slope, scale, threshold);
  with_type(*tensors[0], [&](auto zero) {
    using T = decltype(zero);
    TensorReader next(tensors);
    const Forward<T> t{next, next, next, next, next, next, next, next, next};
    const auto kernel =
        scoring.seed || scoring.edge_ids ? attention_fwd_kernel<T, false> : attention_fwd_kernel<T, true>;
    launch(kernel, shape.threads(count), stream, t, pass, scoring, shape);
    launch(attention_fwd_merge_kernel<T>, shape.threads(pass.cuts), stream, t, pass, shape);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cuda, m) {
  m.def(
      "attention_fwd(Tensor?[] walk, Tensor?[] by_edge, Tensor(a!)?[] tensors, float slope, float scale, int "
      "threshold, int count, int stream) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cuda, CUDA, m) { m.impl("attention_fwd", TORCH_BOX(&attention_fwd)); }

}  // namespace hetkern
