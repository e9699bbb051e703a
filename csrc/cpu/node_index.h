// Numbers distinct nodes in order of appearance.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/common.h"

namespace hetkern {

// A hash table with linear probing, kept sparse so that a probe seldom goes on.
class NodeIndex {
 public:
  explicit NodeIndex(int64_t capacity) {
    while ((int64_t{1} << (32 - shift_)) < 8 * capacity) --shift_;
    slots_.resize(size_t{1} << (32 - shift_));
  }

  // The node's number: `size()` before the call if the node is new.
  HETKERN_INLINE int32_t insert(int32_t node) {
    size_t at = static_cast<uint32_t>(node) * 0x9E3779B1 >> shift_;
    while ((slots_[at].age == age_) & (slots_[at].node != node)) at = (at + 1) & (slots_.size() - 1);
    const bool is_new = slots_[at].age != age_;
    const int32_t number = is_new ? size_ : slots_[at].number;
    slots_[at] = {age_, node, number};
    size_ += is_new;
    return number;
  }

  int32_t size() const { return size_; }

  void clear() { ++age_, size_ = 0; }

 private:
  struct Slot {
    uint64_t age;  // the slot is empty unless this is the table's
    int32_t node, number;
  };
  std::vector<Slot> slots_;
  uint64_t age_ = 1;
  int32_t size_ = 0;
  int shift_ = 31;
};

}  // namespace hetkern
