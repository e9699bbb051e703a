// The arguments and arithmetic that attention shares between the CPU and CUDA.
#pragma once

#include <cfloat>
#include <cstdint>
#include <vector>

#include "tensor.h"

#ifdef __CUDACC__
#define HETKERN_ANYWHERE __host__ __device__ __forceinline__
#else
#define HETKERN_ANYWHERE inline __attribute__((always_inline))
#endif

namespace hetkern {

// A row's top score is never lower, so that scores of -inf get weight 0 and not NaN.
constexpr float kLowestTop = -FLT_MAX;

// Written as a choice, so that the product cannot fuse with the subtraction of the top score. Fused, the top
// edge's exponent is the product's rounding error, which overflows for a mask such as -1e30.
template <typename Scores>
HETKERN_ANYWHERE Scores leaky_relu(Scores x, float slope) {
  return x > 0.f ? x : x * slope;
}

// The dropout mask, bit for bit that of `kept` in hetkern/ops/plain/attention.py. An edge's key is a sum, so a
// kernel forms the part for its row and head once.
struct Dropout {
  uint32_t by_row = 0, by_column = 0, by_head = 0, by_salt = 0, offset = 0;

  Dropout() = default;

  HETKERN_ANYWHERE Dropout(const int32_t* seed, bool rows_are_sources)
      : by_row(seed[rows_are_sources] | 1),
        by_column(seed[!rows_are_sources] | 1),
        by_head(seed[2] | 1),
        by_salt(seed[3] | 1),
        offset(seed[4]) {}

  template <typename Words>
  HETKERN_ANYWHERE Words row_key(uint32_t row, Words head, uint32_t salt) const {
    return head * by_head + (row * by_row + salt * by_salt + offset);
  }

  template <typename Words>
  HETKERN_ANYWHERE Words column_key(Words column, Words salt) const {
    return column * by_column + salt * by_salt;
  }

  // The edge is kept where this, read as a signed number, is at least the threshold.
  template <typename Words>
  static HETKERN_ANYWHERE Words hash(Words key) {
    key = (key ^ (key >> 16)) * 0x21F0AAADu;
    return (key ^ (key >> 15)) * 0x735A2D97u;
  }
};

using Tensors = std::vector<OptionalTensor>;

// Reads a list of optional tensors in order, as the types of the pointers that they initialise.
class TensorReader {
 public:
  explicit TensorReader(const Tensors& tensors, int first = 0) : next_(tensors.begin() + first) {}

  template <typename T>
  operator T*() {
    return data<T>(*next_++);
  }

 private:
  Tensors::const_iterator next_;
};

// `Scoring` of hetkern/ops/scoring.py for one side of the graph. A pointer is null where the call has no use for it.
struct Scoring {
  const int32_t* seed;
  const int32_t* salts;     // for each place of `indices`
  const int64_t* edge_ids;  // the same: where the edge's terms stand
  const float* edge_score;
  const float* edge_weight;
  float slope, scale;
  int32_t threshold;

  static Scoring read(const Tensors& tensors, double slope, double scale, int64_t threshold) {
    TensorReader next(tensors);
    return {next, next, next, next, next, float(slope), float(scale), int32_t(threshold)};
  }
};

}  // namespace hetkern
