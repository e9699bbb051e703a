// What the dense ops share: a split of rows into parts, and loops over a row of any width.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace hetkern {

using Numbers = std::vector<int64_t>;

constexpr int64_t kTileRows = 48;

// An equal number of parts for each thread. The split is fixed, so sums repeat bit for bit.
struct Parts {
  // Fewer rows are not worth a thread, and more would let the rounding errors of a float32 sum grow.
  static constexpr int64_t kFewestRows = 2 * kTileRows, kMostRows = 8192;

  explicit Parts(int64_t rows, int64_t most_threads = INT64_MAX) {
    const int64_t worthwhile = std::min(rows / kFewestRows, most_threads);
    const int64_t threads = std::clamp<int64_t>(worthwhile, 1, torch::stable::get_num_threads());
    count = threads * (rows / (threads * kMostRows) + 1);
  }

  int64_t first(int64_t part, int64_t rows) const { return rows * part / count; }

  // Calls work(part) for each part.
  template <typename Work>
  void run(const Work& work) const {
    parallel_for(0, count, 1, [&](int64_t part, int64_t end) {
      for (; part < end; ++part) work(part);
    });
  }

  // Covers the part's share of so many rows with calls of visit(first row, rows).
  template <typename Visit>
  void each_tile(int64_t part, int64_t rows, const Visit& visit) const {
    for (int64_t row = first(part, rows), end = first(part + 1, rows); row < end; row += kTileRows)
      visit(row, std::min(kTileRows, end - row));
  }

  int64_t count;
};

// Covers [0, width) with calls of step(lanes, at): whole vectors, then single floats.
template <int Lanes = kLanes, typename Step>
HETKERN_INLINE void across(int64_t width, const Step& step) {
  int64_t at = 0;
  for (; at + Lanes <= width; at += Lanes) step(std::integral_constant<int, Lanes>{}, at);
  for (; at < width; ++at) step(std::integral_constant<int, 1>{}, at);
}

// For short rows, where a call of memcpy would take longer than the copy.
HETKERN_INLINE void copy(float* to, const float* from, int64_t width) {
  across(width, [&](auto n, int64_t at) { store(to + at, load<n>(from + at)); });
}

template <int Lanes = kLanes>
HETKERN_INLINE void add_scaled(float* to, float scale, const float* from, int64_t width) {
  across<Lanes>(width, [&](auto n, int64_t at) { store(to + at, load<n>(to + at) + scale * load<n>(from + at)); });
}

HETKERN_INLINE float dot(const float* a, const float* b, int64_t width) {
  Floats<8> products{};
  int64_t at = 0;
  for (; at + 8 <= width; at += 8) products += load<8>(a + at) * load<8>(b + at);
  float total = sum(products);
  for (; at < width; ++at) total += a[at] * b[at];
  return total;
}

// A matrix of sums that each part adds to on its own.
class PartialSums {
 public:
  PartialSums(const Parts& parts, int64_t height, int64_t width) : height_(height), width_(width), sums_(parts.count) {
    parts.run([&](int64_t part) { sums_[part].emplace(height, width); });
  }

  Matrix of(int64_t part) const { return *sums_[part]; }

  // `totals` is contiguous.
  void write_totals(float* totals) const {
    parallel_for(0, height_, rows_for_a_thread(width_ * sums_.size()), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        copy(totals + row * width_, of(0)[row], width_);
        for (size_t part = 1; part < sums_.size(); ++part)
          add_scaled(totals + row * width_, 1.f, of(part)[row], width_);
      }
    });
  }

 private:
  const int64_t height_, width_;
  std::vector<std::optional<Buffer>> sums_;
};

}  // namespace hetkern
