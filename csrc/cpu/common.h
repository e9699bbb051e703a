// What every CPU kernel needs. Python validates and allocates; the kernels fill their outputs.
//
// An error thrown inside parallel_for loses its message, so a kernel never throws.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define HETKERN_INLINE inline __attribute__((always_inline))

namespace hetkern {

using torch::stable::parallel_for;

// For large memory that nothing has touched yet, whose 4 KiB page faults can cost as much as the kernel.
inline void advise_huge_pages(const void* memory, uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes < 4 * kPage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory), skipped = -start % kPage;
  madvise(reinterpret_cast<void*>(start + skipped), (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

template <typename... Outputs>
void prefer_huge_pages(const Outputs&... outputs) {
  for (const OptionalTensor& output : {OptionalTensor(outputs)...})
    if (output) advise_huge_pages(output->data_ptr(), output->numel() * output->element_size());
}

// Readies an untouched output of floats for a kernel that adds to it.
inline void fill_with_zeros(const Tensor& output) {
  prefer_huge_pages(output);
  float* floats = data<float>(output);
  parallel_for(0, output.numel(), 1 << 15,
               [=](int64_t first, int64_t last) { std::fill(floats + first, floats + last, 0.f); });
}

}  // namespace hetkern
