// Shares uneven work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/common.h"

namespace hetkern {

// Hands out [0, count) to threads a `grain` at a time, for work whose items differ much in cost. Each thread starts on
// a share of its own, so that from one kernel to the next it finds the same rows in its cache, then helps the others.
class WorkQueue {
 public:
  WorkQueue(int64_t count, int64_t grain)
      : grain_(grain), shares_(std::min<int64_t>((count + grain - 1) / grain, torch::stable::get_num_threads())) {
    for (size_t k = 0; k < shares_.size(); ++k)
      shares_[k].next = count * k / shares_.size(), shares_[k].end = count * (k + 1) / shares_.size();
  }

  // Runs worker() once on each thread that has something to do; the worker calls `each`.
  template <typename Worker>
  void run(const Worker& worker) {
    parallel_for(0, shares_.size(), 1, [&](int64_t share, int64_t) {
      own_share_ = share;
      worker();
    });
  }

  template <typename Visit>
  HETKERN_INLINE void each(const Visit& visit) {
    for (size_t k = 0; k < shares_.size(); ++k) {
      Share& share = shares_[(own_share_ + k) % shares_.size()];
      for (int64_t item; (item = share.next.fetch_add(grain_, std::memory_order_relaxed)) < share.end;)
        for (const int64_t end = std::min(item + grain_, share.end); item < end; ++item) visit(item);
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  const int64_t grain_;
  std::vector<Share> shares_;
  static inline thread_local size_t own_share_ = 0;
};

}  // namespace hetkern
