// Takes the place of csrc/cuda/common.h, so that a C++ compiler builds the CUDA kernels for the CPU.
// Each of a warp's 32 lanes is a thread, which runs that lane of every warp in turn.
#pragma once

#include <strings.h>
#include <torch/headeronly/util/Exception.h>

#include <cassert>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <queue>
#include <thread>
#include <vector>

#include "tensor.h"

#define CUDA CPU  // the dispatch key
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __ldg(pointer) (*(pointer))
#define __ffs ffs
#define __expf expf

namespace hetkern {

constexpr int kBlock = 128, kWarp = 32;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct Index {
  uint32_t x;
};

inline thread_local Index blockIdx, threadIdx;

inline int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }

// What one lane has sent to another.
class Mailbox {
 public:
  void send(float x) {
    const std::lock_guard lock(mutex_);
    values_.push(x);
    arrival_.notify_one();
  }

  float receive() {
    std::unique_lock lock(mutex_);
    const bool arrived = arrival_.wait_for(lock, std::chrono::seconds(60), [&] { return !values_.empty(); });
    assert(arrived && "a lane left out a shuffle that its partner made");
    const float x = values_.front();
    values_.pop();
    return x;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrival_;
  std::queue<float> values_;
};

inline float __shfl_xor_sync(uint32_t members, float x, int distance) {
  static Mailbox boxes[kWarp][kWarp];
  const int lane = threadIdx.x % kWarp, partner = lane ^ distance;
  assert((members >> lane & members >> partner & 1) && "a shuffle's mask leaves out one of its lanes");
  boxes[lane][partner].send(x);
  return boxes[partner][lane].receive();
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t threads, int64_t /*stream*/, Arguments... arguments) {
  const int64_t in_whole_blocks = (threads + kBlock - 1) / kBlock * kBlock;
  std::vector<std::thread> lanes;
  for (int lane = 0; lane < kWarp; ++lane)
    lanes.emplace_back([=] {
      for (int64_t index = lane; index < in_whole_blocks; index += kWarp) {
        blockIdx.x = index / kBlock, threadIdx.x = index % kBlock;
        kernel(arguments...);
      }
    });
  for (std::thread& lane : lanes) lane.join();
}

}  // namespace hetkern
