// Finds the entries of a matrix that is nearly all zeros, in one read of it. See hetkern/graph/sparse_features.py.
//
// Bit k of marks[row, word] tells whether x[row, 32 * word + k] is other than 0, as a NaN is.
#include <algorithm>

#include "cpu/common.h"

namespace hetkern {
namespace {

constexpr int64_t kGrain = 1 << 16;  // elements

HETKERN_INLINE uint32_t mark(const float* values, uint32_t count) {
  uint32_t bits = 0;
#pragma GCC unroll 1  // unrolled first, it would not be vectorised
  for (uint32_t k = 0; k < count; ++k) bits |= uint32_t(values[k] != 0) << k;
  return bits;
}

void mark_nonzeros(Tensor x, Tensor marks, Tensor counts) {
  const int64_t width = x.size(1), words = marks.size(1);
  const float* values = data<float>(x);
  uint32_t* bits = data<uint32_t>(marks);
  int64_t* found = data<int64_t>(counts);
  parallel_for(0, x.size(0), kGrain / width + 1, [=](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const float* own = values + row * width;
      int64_t count = 0;
      for (int64_t word = 0, left = width; word < words; ++word, own += 32, left -= 32)
        count += __builtin_popcount(bits[row * words + word] = left >= 32 ? mark(own, 32) : mark(own, left));
      found[row] = count;
    }
  });
}

void list_nonzeros(Tensor x, Tensor marks, Tensor indptr, Tensor indices, Tensor values, Tensor bag) {
  const int64_t width = x.size(1), words = marks.size(1), *ptr = data<int64_t>(indptr);
  const float* from = data<float>(x);
  const uint32_t* bits = data<uint32_t>(marks);
  int32_t *columns = data<int32_t>(indices), *rows = data<int32_t>(bag);
  float* to = data<float>(values);
  parallel_for(0, x.size(0), kGrain / width + 1, [=](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row)
      for (int64_t word = 0, at = ptr[row]; word < words; ++word)
        for (uint32_t left = bits[row * words + word]; left; left &= left - 1, ++at)
          rows[at] = row, columns[at] = 32 * word + __builtin_ctz(left);
    // In a loop without branches, many of these reads can miss the cache at once.
    for (int64_t at = ptr[first]; at < ptr[last]; ++at) to[at] = from[rows[at] * width + columns[at]];
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("mark_nonzeros(Tensor x, Tensor(a!) marks, Tensor(b!) counts) -> ()");
  m.def(
      "list_nonzeros(Tensor x, Tensor marks, Tensor indptr, Tensor(a!) indices, Tensor(b!) values, Tensor(c!) bag) "
      "-> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("mark_nonzeros", TORCH_BOX(&mark_nonzeros));
  m.impl("list_nonzeros", TORCH_BOX(&list_nonzeros));
}

}  // namespace hetkern
