// The tree that groups destinations by the first middle nodes of their lists.
#pragma once

#include <cstdint>
#include <limits>

namespace hetkern {

// The destinations order[first:last] all start with the same `depth` middle nodes, the last of which has this
// `rank`. The root has parent -1.
struct TreeNode {
  int32_t first, last, parent, depth, rank;
};

// The rank of a middle node with too few destinations to be worth grouping by.
constexpr int32_t kUnranked = std::numeric_limits<int32_t>::max();

}  // namespace hetkern
