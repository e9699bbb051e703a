// Sums a biclique's columns for each of its rows without visiting its edges.
//
// With x = s + t, exp(LeakyReLU(x)) is exp(s) exp(t) where t > -s and exp(slope s) exp(slope t) elsewhere. Once the
// columns are sorted by score, a row needs one suffix sum and one prefix sum. Each is summed from its own end, so a
// small side is not lost in a large one, and all factors are taken against the top source score, so none exceeds 1.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cpu/rows.h"
#include "cpu/work_queue.h"

namespace hetkern {
namespace {

// Sorts by the upper 32 bits.
void sort_keys(std::vector<uint64_t>& keys, std::vector<uint64_t>& spare) {
  if (keys.size() <= 48) return std::sort(keys.begin(), keys.end());
  uint32_t starts[4][256] = {};
  for (const uint64_t key : keys)
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][key >> (32 + 8 * digit) & 255];
  spare.resize(keys.size());
  for (int digit = 0; digit < 4; ++digit) {
    uint32_t total = 0;
    for (uint32_t& start : starts[digit]) total += std::exchange(start, total);
    for (const uint64_t key : keys) spare[starts[digit][key >> (32 + 8 * digit) & 255]++] = key;
    keys.swap(spare);
  }
}

// Bits that order as the floats do.
HETKERN_INLINE uint64_t sortable(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return uint64_t(bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u)) << 32;
}

struct ScanTensors {
  Features values;            // [columns, heads, width]
  const float* column_stats;  // forward, s_src; backward, the destinations' packed fields
  const float* row_scores;
};

// Scans one head of one biclique at a time, and keeps its buffers from one to the next.
class Scanner {
 public:
  Scanner(const Rows& rows, const ScanTensors& tensors, const Scanned& out, Shape shape, float slope, bool backward)
      : rows_(rows), t_(tensors), out_(out), shape_(shape), slope_(slope), backward_(backward) {}

  HETKERN_INLINE void run(int64_t block, int64_t head) {
    sort_columns(block, head);
    const float top_row = find_cuts(block, head);
    const float peak = std::max(kLowestTop, backward_ ? top_row : scores_[count_ - 1]);
    out_.peak[block * shape_.heads + head] = peak;
    weigh(peak, head);
    for (int side = 0; side < 2; ++side) {
      sum_from_end(side, head);
      write(block, side, head);
    }
  }

 private:
  HETKERN_INLINE float stat(int64_t column, int field, int64_t head) const {
    return t_.column_stats[(column * (backward_ ? kPackedFields : 1) + field) * padded_heads_ + head];
  }

  HETKERN_INLINE int64_t column(int64_t k) const { return uint32_t(keys_[k]); }

  HETKERN_INLINE void sort_columns(int64_t block, int64_t head) {
    count_ = rows_.ptr[block + 1] - rows_.ptr[block];
    const int32_t* columns = rows_.indices + rows_.ptr[block];
    keys_.resize(count_);
    for (int64_t k = 0; k < count_; ++k) keys_[k] = sortable(stat(columns[k], kScore, head)) | columns[k];
    sort_keys(keys_, spare_);
    scores_.resize(count_ + 8);
    for (int64_t k = 0; k < count_; ++k) scores_[k] = stat(column(k), kScore, head);
  }

  // Sets each column's factor on either side, and its scalar.
  HETKERN_INLINE void weigh(float peak, int64_t head) {
    for (auto* buffer : {&weights_[0], &weights_[1], &scalars_}) buffer->resize(count_ + 8);
    for (int64_t first = 0; first < count_; first += 8) {
      Floats<8> x = load<8>(&scores_[first]), top{}, inverse = splat<8>(1.f), scalar = inverse;
      x += backward_ ? peak : -peak;
      for (int64_t lane = 0; backward_ && lane < std::min<int64_t>(8, count_ - first); ++lane) {
        const int64_t i = column(first + lane);
        top[lane] = stat(i, kTop, head), inverse[lane] = stat(i, kInverse, head), scalar[lane] = stat(i, kDelta, head);
      }
      store(&weights_[0][first], exponential(x - top) * inverse);
      store(&weights_[1][first], exponential(minimum(x * slope_, top) - top) * inverse);
      store(&scalars_[first], scalar);
    }
  }

  // For each row, the number of columns whose score with it is not positive. Eight searches run side by side.
  // Returns the rows' top score.
  HETKERN_INLINE float find_cuts(int64_t block, int64_t head) {
    float least_bound = INFINITY;
    const int32_t* rows = rows_.row + rows_.row_ptr[block];
    const int64_t num_rows = rows_.row_ptr[block + 1] - rows_.row_ptr[block];
    cuts_.resize(num_rows + 8);
    for (int64_t first = 0; first < num_rows; first += 8) {
      float bound[8];
      int64_t cut[8] = {};
      for (int k = 0; k < 8; ++k)
        bound[k] = -t_.row_scores[rows[std::min(first + k, num_rows - 1)] * shape_.heads + head];
      for (int64_t left = count_; left > 1; left -= left / 2)
        for (int k = 0; k < 8; ++k) cut[k] += left / 2 * (scores_[cut[k] + left / 2 - 1] <= bound[k]);
      for (int k = 0; k < 8; ++k) cuts_[first + k] = cut[k] + (scores_[cut[k]] <= bound[k]);
      for (int k = 0; k < 8; ++k) least_bound = std::min(least_bound, bound[k]);
    }
    return -least_bound;
  }

  // Line c of the tables becomes the side's sum for a cut at c: of the columns from c on, or of those before it.
  HETKERN_INLINE void sum_from_end(int side, int64_t head) {
    const int64_t width = shape_.width, step = side ? 1 : -1, start = side ? 0 : count_;
    table_.resize((count_ + 1) * line_floats_);
    scalar_table_.resize(count_ + 1);
    for (int64_t cell = 0; cell < width; cell += 8) {
      // Runs of 64 are summed from zero, which keeps the rounding error of a large biclique small.
      Floats<8> done{}, run{};
      double scalar = 0;
      for (int64_t taken = 0, line = start;; line += step) {
        store(&table_[line * line_floats_ + cell], done + run);
        scalar_table_[line] = scalar;
        if (taken == count_) break;
        if (++taken % 64 == 0) done += run, run = Floats<8>{};
        const int64_t k = side ? line : line - 1;
        run += weights_[side][k] *
               part<8>(t_.values.read((column(k) * shape_.heads + head) * width + cell, t_.values.type));
        scalar += weights_[side][k] * scalars_[k];
      }
    }
  }

  HETKERN_INLINE void write(int64_t block, int side, int64_t head) const {
    const int64_t first = rows_.row_ptr[block], width = shape_.width;
    for (int64_t entry = first; entry < rows_.row_ptr[block + 1]; ++entry) {
      const int64_t cut = cuts_[entry - first];
      float* to = out_.sums.floats() + ((entry * 2 + side) * shape_.heads + head) * width;
      for (int64_t cell = 0; cell < width; cell += 8)
        store_first(to + cell, load<8>(&table_[cut * line_floats_ + cell]), lanes_left<8>(cell, width));
      out_.scalars[(entry * 2 + side) * shape_.heads + head] = scalar_table_[cut];
    }
  }

  const Rows rows_;
  const ScanTensors t_;
  const Scanned out_;
  const Shape shape_;
  const int64_t padded_heads_ = shape_.padded_heads(), line_floats_ = (shape_.width + 7) & ~7;
  const float slope_;
  const bool backward_;
  int64_t count_ = 0;
  std::vector<uint64_t> keys_, spare_;
  std::vector<float> scores_, weights_[2], scalars_, table_, scalar_table_;
  std::vector<int32_t> cuts_;
};

void biclique_scan(Tensors rows, Tensors scanned, Tensor values, Tensor column_stats, Tensor row_scores, double slope,
                   bool backward) {
  const Shape shape = Shape::of(values);
  const ScanTensors tensors{OptionalTensor(values), data<float>(column_stats), data<float>(row_scores)};
  const Rows graph = Rows::read(rows);
  const Scanned out = Scanned::read(scanned);
  const int64_t blocks = scanned[0]->size(0), threads = torch::stable::get_num_threads();
  prefer_huge_pages(scanned[1]);
  // Heads share cache lines, so a thread takes all of a biclique's heads unless there are few bicliques.
  WorkQueue queue(blocks * shape.heads, std::clamp<int64_t>(blocks * shape.heads / (4 * threads), 1, shape.heads));
  queue.run([&] {
    Scanner scanner(graph, tensors, out, shape, slope, backward);
    queue.each([&](int64_t task) { scanner.run(task / shape.heads, task % shape.heads); });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "biclique_scan(Tensor?[] rows, Tensor(a!)?[] scanned, Tensor values, Tensor column_stats, Tensor row_scores, "
      "float slope, bool backward) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("biclique_scan", TORCH_BOX(&biclique_scan)); }

}  // namespace hetkern
