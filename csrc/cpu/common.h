// What every CPU kernel needs. Python validates and allocates; the kernels fill their outputs.
//
// An error thrown inside parallel_for loses its message, so a kernel never throws.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define HETKERN_INLINE inline __attribute__((always_inline))

namespace hetkern {

using torch::stable::parallel_for;

// For large outputs that nothing has touched yet, whose 4 KiB page faults can cost as much as the kernel.
template <typename... Outputs>
void prefer_huge_pages(const Outputs&... outputs) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  for (const OptionalTensor& output : {OptionalTensor(outputs)...}) {
    const uintptr_t bytes = output ? output->numel() * output->element_size() : 0;
    if (bytes < 4 * kPage) continue;
    const uintptr_t start = reinterpret_cast<uintptr_t>(output->data_ptr()), skipped = -start % kPage;
    madvise(reinterpret_cast<void*>(start + skipped), (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace hetkern
