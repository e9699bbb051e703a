// What the dense ops around attention share: a split of rows into parts, and loops over a row of any width.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/simd.h"

namespace hetkern {

using Numbers = std::vector<int64_t>;

// The split follows from the sizes alone, so sums repeat bit for bit on any number of threads.
struct Parts {
  explicit Parts(int64_t rows) : count(std::clamp<int64_t>(rows / 1024, 1, 256)) {}

  int64_t first(int64_t part, int64_t rows) const { return rows * part / count; }

  // Calls work(part) for each part.
  template <typename Work>
  void run(const Work& work) const {
    parallel_for(0, count, 1, [&](int64_t part, int64_t end) {
      for (; part < end; ++part) work(part);
    });
  }

  const int64_t count;
};

// Sums that each part adds to on its own.
class PartialSums {
 public:
  PartialSums(const Parts& parts, int64_t size) : parts_(parts.count), size_(size), sums_(parts_ * size) {}

  float* of(int64_t part) { return sums_.data() + part * size_; }

  void write_totals(float* totals) const {
    for (int64_t at = 0; at < size_; ++at) {
      double total = 0;
      for (int64_t part = 0; part < parts_; ++part) total += sums_[part * size_ + at];
      totals[at] = total;
    }
  }

 private:
  const int64_t parts_, size_;
  std::vector<float> sums_;
};

// Covers [0, width) with calls of step(lanes, at): whole vectors, then single floats.
template <int Lanes = kLanes, typename Step>
HETKERN_INLINE void across(int64_t width, const Step& step) {
  int64_t at = 0;
  for (; at + Lanes <= width; at += Lanes) step(std::integral_constant<int, Lanes>{}, at);
  for (; at < width; ++at) step(std::integral_constant<int, 1>{}, at);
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

}  // namespace hetkern
