// Attention's weight on each edge, and its gradients. A row is a destination, and the layout has no bicliques.
#include "cpu/rows.h"
#include "cpu/work_queue.h"

namespace hetkern {
namespace {

using Heads = Floats<8>;
typedef double WideHeads __attribute__((vector_size(64)));  // for sums over a row, which may be long

HETKERN_INLINE WideHeads wide(Heads x) { return __builtin_convertvector(x, WideHeads); }
HETKERN_INLINE Heads narrow(WideHeads x) { return __builtin_convertvector(x, Heads); }

// `scoring.edge_ids` is null where the caller's order is that of `indices`.
struct Graph {
  Rows rows;
  Scoring scoring;
  const float *s_src, *s_dst, *source_factor;
  int64_t num_dst, heads;

  static Graph read(const Tensors& rows, const Tensors& scoring, const Tensors& nodes, double slope, double scale,
                    int64_t threshold) {
    TensorReader next(nodes);
    const Scoring settings = Scoring::read(scoring, slope, scale, threshold);
    return {Rows::read(rows), settings, next, next, next, nodes[1]->size(0), nodes[1]->size(1)};
  }

  HETKERN_INLINE int64_t place(int64_t edge) const { return scoring.edge_ids ? scoring.edge_ids[edge] : edge; }
};

// The softmax over one row, for up to 8 heads.
class Softmax {
 public:
  HETKERN_INLINE Softmax(const Graph& graph, int64_t row, int64_t first_head)
      : first(graph.rows.indptr[row]),
        last(graph.rows.indptr[row + 1]),
        row(row),
        graph_(graph),
        first_head_(first_head),
        heads_(lanes_left<8>(first_head, graph.heads)),
        s_dst_(read(graph.s_dst, row)) {
    for (int64_t edge = first; edge < last; ++edge) top_ = maximum(top_, leaky_relu(score(edge), graph.scoring.slope));
    WideHeads total{};
    for (int64_t edge = first; edge < last; ++edge) total += wide(share(score(edge)));
    inverse_ = narrow(total) == 0.f ? Heads{} : 1.f / narrow(total);
  }

  // Before the LeakyReLU. The terms are added in the order of the attention kernels, to agree on each sign.
  HETKERN_INLINE Heads score(int64_t edge) const {
    return s_dst_ + (read(graph_.s_src, graph_.rows.indices[edge]) + term(graph_.scoring.edge_score, edge, 0.f));
  }

  HETKERN_INLINE Heads share(Heads score) const {
    return exponential(leaky_relu(score, graph_.scoring.slope) - top_) * inverse_;
  }

  // The factor that dropout of either kind puts on the edge.
  HETKERN_INLINE Heads dropout(int64_t edge) const {
    const Scoring& scoring = graph_.scoring;
    const uint32_t source = graph_.rows.indices[edge];
    if (!scoring.seed) return graph_.source_factor ? read(graph_.source_factor, source) : splat<8>(1.f);
    const Dropout mask(scoring.seed, false);
    const auto heads = (Simd<8>::Words)(lane_numbers<8>() + int32_t(first_head_));
    const uint32_t column = mask.column_key<uint32_t>(source, scoring.salts ? scoring.salts[edge] : 0);
    const auto hash = (Ints<8>)Dropout::hash(mask.row_key(row, heads, 0) + column);
    return hash >= scoring.threshold ? splat<8>(scoring.scale) : Heads{};
  }

  HETKERN_INLINE Heads edge_weight(int64_t edge) const { return term(graph_.scoring.edge_weight, edge, 1.f); }

  HETKERN_INLINE Heads read(const float* table, int64_t at) const {
    return load_first<8>(table + at * graph_.heads + first_head_, heads_);
  }

  HETKERN_INLINE void write(float* table, int64_t at, Heads x) const {
    store_first(table + at * graph_.heads + first_head_, x, heads_);
  }

  const int64_t first, last, row;

 private:
  HETKERN_INLINE Heads term(const float* table, int64_t edge, float absent) const {
    return table ? read(table, graph_.place(edge)) : splat<8>(absent);
  }

  const Graph& graph_;
  const int64_t first_head_;
  const int heads_;
  const Heads s_dst_;
  Heads top_ = splat<8>(kLowestTop), inverse_ = splat<8>(1.f);
};

template <typename Visit>
void each_softmax(const Graph& graph, const Visit& visit) {
  WorkQueue queue(graph.num_dst, rows_a_grain(graph.num_dst, graph.rows.places));
  queue.run([&] {
    queue.each([&](int64_t row) {
      for (int64_t head = 0; head < graph.heads; head += 8) visit(Softmax(graph, row, head));
    });
  });
}

void attention_weights_fwd(Tensors rows, Tensors scoring, Tensors nodes, double slope, double scale, int64_t threshold,
                           Tensor weights) {
  const Graph graph = Graph::read(rows, scoring, nodes, slope, scale, threshold);
  float* to = data<float>(weights);
  prefer_huge_pages(weights);
  each_softmax(graph, [&](const Softmax& row) {
    for (int64_t edge = row.first; edge < row.last; ++edge)
      row.write(to, graph.place(edge), row.share(row.score(edge)) * row.dropout(edge) * row.edge_weight(edge));
  });
}

// One thread adds them all, in a fixed order: a transpose would cost a new graph more than it saves.
void sum_by_source(const Graph& graph, const float* by_edge, const Tensor& by_source) {
  std::vector<double> sums(by_source.numel());
  const int64_t edges = graph.rows.indptr[graph.num_dst], heads = graph.heads;
  for (int64_t edge = 0; edge < edges; ++edge) {
    const float* from = by_edge + graph.place(edge) * heads;
    double* to = sums.data() + graph.rows.indices[edge] * heads;
    for (int64_t head = 0; head < heads; ++head) to[head] += from[head];
  }
  std::copy(sums.begin(), sums.end(), data<float>(by_source));
}

// With weight = share * factor and delta = the row's sum of grad * weight: d score = grad * weight - share * delta.
// `gradients` are those of s_src, s_dst, edge_score and edge_weight. Only the last may be missing.
void attention_weights_bwd(Tensors rows, Tensors scoring, Tensors nodes, double slope, double scale, int64_t threshold,
                           Tensor grad, Tensors gradients) {
  const Graph graph = Graph::read(rows, scoring, nodes, slope, scale, threshold);
  const float* given = data<float>(grad);
  TensorReader next(gradients, 1);
  float *d_dst = next, *d_edge_score = next, *d_edge_weight = next;
  prefer_huge_pages(gradients[2], gradients[3]);
  each_softmax(graph, [&](const Softmax& row) {
    WideHeads delta{}, d_row{};
    for (int64_t edge = row.first; edge < row.last; ++edge) {
      const int64_t place = graph.place(edge);
      const Heads along = row.read(given, place) * row.share(row.score(edge)) * row.dropout(edge);
      if (d_edge_weight) row.write(d_edge_weight, place, along);
      row.write(d_edge_score, place, along * row.edge_weight(edge));
      delta += wide(along * row.edge_weight(edge));
    }
    for (int64_t edge = row.first; edge < row.last; ++edge) {
      const Heads x = row.score(edge), d = row.read(d_edge_score, graph.place(edge)) - row.share(x) * narrow(delta);
      const Heads d_x = x > 0.f ? d : d * graph.scoring.slope;
      row.write(d_edge_score, graph.place(edge), d_x);
      d_row += wide(d_x);
    }
    row.write(d_dst, row.row, narrow(d_row));
  });
  sum_by_source(graph, d_edge_score, *gradients[0]);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "attention_weights_fwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] nodes, float slope, float scale, int "
      "threshold, Tensor(a!) weights) -> ()");
  m.def(
      "attention_weights_bwd(Tensor?[] rows, Tensor?[] scoring, Tensor?[] nodes, float slope, float scale, int "
      "threshold, Tensor grad, Tensor(a!)?[] gradients) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("attention_weights_fwd", TORCH_BOX(&attention_weights_fwd));
  m.impl("attention_weights_bwd", TORCH_BOX(&attention_weights_bwd));
}

}  // namespace hetkern
