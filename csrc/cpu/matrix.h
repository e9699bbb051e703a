// Views of floats by row and column, and the memory that kernels work in.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/common.h"

namespace hetkern {

constexpr int64_t kLineFloats = 16;

// A width filled up to whole cache lines, and so to whole vectors.
constexpr int64_t padded(int64_t width) { return (width + kLineFloats - 1) & -kLineFloats; }

// The fewest rows of this width that are worth a thread, for work as light as a copy.
constexpr int64_t rows_for_a_thread(int64_t width) { return (1 << 15) / (width + 1) + 1; }

struct Matrix {
  float* first;
  int64_t stride;

  static Matrix of(const Tensor& contiguous) { return {data<float>(contiguous), contiguous.size(1)}; }

  HETKERN_INLINE float* operator[](int64_t row) const { return first + row * stride; }
  HETKERN_INLINE Matrix from(int64_t row, int64_t column = 0) const { return {first + row * stride + column, stride}; }
  void clear(int64_t rows) const { std::fill_n(first, rows * stride, 0.f); }
};

// What is read one number at a time may as well be transposed.
struct Strided {
  const float* first;
  int64_t down, across;

  static Strided of(const Tensor& tensor) { return {data<float>(tensor), tensor.stride(0), tensor.stride(1)}; }

  HETKERN_INLINE float at(int64_t row, int64_t column) const { return first[row * down + column * across]; }
  HETKERN_INLINE Strided from(int64_t row, int64_t column) const {
    return {first + row * down + column * across, down, across};
  }
  HETKERN_INLINE Strided transposed() const { return {first, across, down}; }
};

HETKERN_INLINE Strided strided(Matrix a) { return {a.first, a.stride, 1}; }

// A matrix that owns its memory, and starts as zeros. Its rows are padded, and lie an odd number of cache lines apart,
// which spreads a column over all of the cache's sets.
class Buffer : public Matrix {
 public:
  Buffer(int64_t height, int64_t width)
      : Matrix{nullptr, padded(width) | kLineFloats}, lines_(new Line[height * stride / kLineFloats]()) {
    first = reinterpret_cast<float*>(lines_.get());
  }

  Buffer(int64_t height, int64_t width, Strided values) : Buffer(height, width) {
    parallel_for(0, height, rows_for_a_thread(width), [&](int64_t row, int64_t end) {
      for (; row < end; ++row)
        for (int64_t at = 0; at < width; ++at) (*this)[row][at] = values.at(row, at);
    });
  }

  // One row: the contiguous `vector`, or else zeros.
  Buffer(int64_t width, const OptionalTensor& vector) : Buffer(1, width) {
    if (vector) std::copy_n(data<float>(vector), width, first);
  }

 private:
  struct alignas(64) Line {
    float floats[kLineFloats];
  };

  std::unique_ptr<Line[]> lines_;
};

}  // namespace hetkern
