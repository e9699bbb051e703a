// What every CUDA kernel needs. Python validates, allocates, selects the device and passes the stream as an integer.
#pragma once

#include <cuda_runtime.h>
#include <torch/headeronly/util/Exception.h>

#include <cstdint>

#include "tensor.h"

namespace hetkern {

constexpr int kBlock = 128;

// Runs the kernel on at least this many threads, in blocks of kBlock.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t threads, int64_t stream, Arguments... arguments) {
  if (threads == 0) return;
  const int64_t blocks = (threads + kBlock - 1) / kBlock;
  STD_TORCH_CHECK(blocks <= INT32_MAX, "too much work for one CUDA launch: ", threads, " threads");
  kernel<<<blocks, kBlock, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  STD_TORCH_CHECK(error == cudaSuccess, "a CUDA kernel could not start: ", cudaGetErrorString(error));
}

__device__ __forceinline__ int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }

}  // namespace hetkern
