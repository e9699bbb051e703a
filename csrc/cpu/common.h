// What every CPU kernel needs. Python validates and allocates; the kernels fill their outputs.
//
// An error thrown inside parallel_for loses its message, and one thrown from a cloned function aborts the
// process, so a kernel never throws.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "tensor.h"

// Put this on the function that works through a range of rows, and call that from parallel_for's lambda:
// a lambda inside a cloned function gets no AVX, and neither does a helper without HETKERN_INLINE.
#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__) && __GNUC__ >= 12
#define HETKERN_CLONES __attribute__((target_clones("default", "arch=x86-64-v3", "arch=x86-64-v4")))
#else
#define HETKERN_CLONES
#endif

#define HETKERN_INLINE inline __attribute__((always_inline))

namespace hetkern {
using torch::stable::parallel_for;
}
