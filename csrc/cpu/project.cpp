// Input dropout on dense features, and its product with a table on sparse ones. See hetkern/ops/project.py.
// The mask is attention's hash, with nodes for destinations, features for sources and copies for heads.
#include "attention.h"
#include "cpu/dense.h"

namespace hetkern {
namespace {

constexpr int64_t kBatch = 256;  // entries that are masked, then summed, together

// out[row] = dropout(x[row]), where row 0 is the node `first_node`. `out` may be `x`.
void drop_features(Tensor x, int64_t first_node, int64_t copy, Tensor seed, double scale, int64_t threshold,
                   Tensor out) {
  const Dropout dropout(data<int32_t>(seed), false);
  const int64_t features = x.size(1);
  const float* values = data<float>(x);
  float* results = data<float>(out);
  parallel_for(0, x.size(0), (1 << 15) / features + 1, [=](int64_t first, int64_t last) {
    const float factor = scale;
    const int32_t least = threshold;
    for (int64_t row = first; row < last; ++row) {
      uint32_t key = dropout.row_key<uint32_t>(first_node + row, copy, 0);
      for (int64_t at = row * features, end = at + features; at < end; ++at, key += dropout.by_column)
        results[at] = values[at] * (int32_t(Dropout::hash(key)) >= least ? factor : 0.f);
    }
  });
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
      "drop_features(Tensor x, int first_node, int copy, Tensor seed, float scale, int threshold, Tensor(a!) out) "
      "-> ()");
  m.def(
      "sum_bags(Tensor indptr, Tensor indices, Tensor values, Tensor table, Tensor? bias, Tensor? seed, float scale, "
      "int threshold, bool by_node, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("drop_features", TORCH_BOX(&drop_features));
  m.impl("sum_bags", TORCH_BOX(&sum_bags));
}

}  // namespace hetkern
