// Input dropout and projection of dense features, and of sparse ones. See hetkern/ops/project.py.
// The mask is attention's hash, with nodes for destinations, features for sources and copies for heads.
#include "attention.h"
#include "cpu/linear.h"
#include "cpu/work_queue.h"

namespace hetkern {
namespace {

constexpr int64_t kBatch = 256;  // entries that are masked, then summed, together

// One copy's mask on dense features. Without a seed, the threshold keeps everything.
struct Mask {
  Mask(const OptionalTensor& seed, double scale, int64_t threshold, int64_t copy)
      : dropout(seed ? Dropout(data<int32_t>(seed), false) : Dropout()),
        scale(scale),
        threshold(threshold),
        copy(copy) {}

  // Masks the features of so many nodes from `node` on. `to` may be `from`.
  void apply(Matrix to, Matrix from, int64_t node, int64_t rows, int64_t features) const {
    const Mask own = *this;  // which no store can change
    for (int64_t row = 0; row < rows; ++row) {
      uint32_t key = own.dropout.row_key<uint32_t>(node + row, copy, 0);
      for (int64_t at = 0; at < features; ++at, key += own.dropout.by_column)
        to[row][at] = from[row][at] * (int32_t(Dropout::hash(key)) >= own.threshold ? own.scale : 0.f);
    }
  }

  Dropout dropout;
  float scale;
  int32_t threshold;
  uint32_t copy;
};

// out = dropout(x) weight' + bias, for one copy.
void project_fwd(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor seed, double scale, int64_t threshold,
                 int64_t nth, Tensor out) {
  const Mask mask(seed, scale, threshold, nth);
  const Linear layer(weight, bias);
  const Matrix features = Matrix::of(x), results = Matrix::of(out);
  const int64_t nodes = x.size(0);
  const Parts parts(nodes);
  prefer_huge_pages(out);
  parts.run([&](int64_t part) {
    const Buffer masked(kTileRows, layer.inputs), y(kTileRows, layer.outputs);
    parts.each_tile(part, nodes, [&](int64_t first, int64_t rows) {
      mask.apply(masked, features.from(first), first, rows, layer.inputs);
      layer.apply(y, masked, rows);
      for (int64_t row = 0; row < rows; ++row) copy(results[first + row], y[row], layer.outputs);
    });
  });
}

// Writes one copy's gradients, but adds its share of `d_x` to those of the copies before it.
void project_bwd(Tensor x, Tensor weight, Tensor grad, OptionalTensor seed, double scale, int64_t threshold,
                 int64_t nth, OptionalTensor d_x, Tensor d_weight, Tensor d_bias) {
  const Mask mask(seed, scale, threshold, nth);
  const int64_t nodes = x.size(0), width = x.size(1);
  const Matrix features = Matrix::of(x), grads = Matrix::of(grad), results{data<float>(d_x), width};
  const Parts parts = LinearGradients::parts_for(nodes, weight);
  const auto back = d_x ? std::optional(Linear::back(weight)) : std::nullopt;
  LinearGradients gradients(parts, weight);
  if (d_x && nth == 0) fill_with_zeros(*d_x);
  parts.run([&](int64_t part) {
    const Buffer masked(kTileRows, width);
    parts.each_tile(part, nodes, [&](int64_t first, int64_t rows) {
      mask.apply(masked, features.from(first), first, rows, width);
      gradients.add(part, grads.from(first), masked, rows);
      if (!back) return;
      back->apply(masked, grads.from(first), rows);
      mask.apply(masked, masked, first, rows, width);
      for (int64_t row = 0; row < rows; ++row) add_scaled(results[first + row], 1.f, masked[row], width);
    });
  });
  gradients.write(d_weight, d_bias);
}

// out[0:Lanes * Count] += the sum of weights[k] * table[rows[k]], held in registers meanwhile.
template <int Lanes, int Count>
HETKERN_INLINE void add_rows(float* out, const float* table, int64_t width, const int32_t* rows, const float* weights,
                             int64_t count) {
  Floats<Lanes> sums[Count] = {};
  for (int64_t k = 0; k < count; ++k)
    for (int part = 0; part < Count; ++part)
      sums[part] += weights[k] * load<Lanes>(table + rows[k] * width + part * Lanes);
  for (int part = 0; part < Count; ++part) store(out + part * Lanes, load<Lanes>(out + part * Lanes) + sums[part]);
}

// out[copy, bag] = bias[copy] + the sum over the bag's entries of dropout(value) * table[copy, index].
void sum_bags(Tensor indptr, Tensor indices, Tensor values, Tensor table, OptionalTensor bias, OptionalTensor seed,
              double scale, int64_t threshold, bool by_node, Tensor out) {
  const int64_t bags = out.size(1), width = out.size(2), table_size = table.size(1) * width;
  const int64_t* ptr = data<int64_t>(indptr);
  const int32_t *index = data<int32_t>(indices), least = seed ? threshold : INT32_MIN;
  const float *value = data<float>(values), *tables = data<float>(table), *biases = data<float>(bias), factor = scale;
  float* results = data<float>(out);
  const Dropout dropout = seed ? Dropout(data<int32_t>(seed), !by_node) : Dropout();
  WorkQueue queue(out.size(0) * bags, 64);
  queue.run([&] {
    int32_t hashes[kBatch], rows[kBatch];
    float weights[kBatch];
    queue.each([&](int64_t item) {
      const int64_t copy = item / bags, bag = item % bags;
      const uint32_t key = dropout.row_key<uint32_t>(bag, copy, 0);
      const float* own = tables + copy * table_size;
      float* result = results + item * width;
      for (int64_t at = 0; at < width; ++at) result[at] = biases ? biases[copy * width + at] : 0.f;
      for (int64_t first = ptr[bag]; first < ptr[bag + 1]; first += kBatch) {
        const int64_t count = std::min(kBatch, ptr[bag + 1] - first);
        for (int64_t k = 0; k < count; ++k) hashes[k] = Dropout::hash(key + index[first + k] * dropout.by_column);
        int64_t kept = 0, at = 0;
        for (int64_t k = 0; k < count; ++k) {  // without a branch, which no predictor could guess
          rows[kept] = index[first + k], weights[kept] = value[first + k] * factor;
          kept += hashes[k] >= least;
        }
        for (; at + 64 <= width; at += 64)
          add_rows<kLanes, 64 / kLanes>(result + at, own + at, width, rows, weights, kept);
        across<8>(width - at, [&](auto lanes, int64_t rest) {
          add_rows<lanes, 1>(result + at + rest, own + at + rest, width, rows, weights, kept);
        });
      }
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "project_fwd(Tensor x, Tensor weight, Tensor? bias, Tensor? seed, float scale, int threshold, int copy, "
      "Tensor(a!) out) -> ()");
  m.def(
      "project_bwd(Tensor x, Tensor weight, Tensor grad, Tensor? seed, float scale, int threshold, int copy, "
      "Tensor(a!)? d_x, Tensor(b!) d_weight, Tensor(c!) d_bias) -> ()");
  m.def(
      "sum_bags(Tensor indptr, Tensor indices, Tensor values, Tensor table, Tensor? bias, Tensor? seed, float scale, "
      "int threshold, bool by_node, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("project_fwd", TORCH_BOX(&project_fwd));
  m.impl("project_bwd", TORCH_BOX(&project_bwd));
  m.impl("sum_bags", TORCH_BOX(&sum_bags));
}

}  // namespace hetkern
