// Sorts each destination's middle nodes by rank, then groups the destinations whose lists start alike.
#include "cpu/prefix_tree.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/common.h"

namespace hetkern {
namespace {

void sort_by_rank(const int64_t* ptr, int64_t rows, const int32_t* rank, int32_t* middles) {
  parallel_for(0, rows, 1024, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      int32_t* begin = middles + ptr[row];
      int32_t* end = std::partition(begin, middles + ptr[row + 1], [&](int32_t m) { return rank[m] != kUnranked; });
      std::sort(begin, end, [&](int32_t a, int32_t b) { return rank[a] < rank[b]; });
    }
  });
}

// Makes a node of each group of more than `few` (at least 1) destinations, and returns how many it made: at most one
// for each destination. `home` gets the deepest node that holds each place of `order`.
int64_t prefix_tree(Tensor indptr, Tensor ranks, int64_t few, Tensor middles_, Tensor order_, Tensor home_,
                    Tensor nodes_) {
  const int64_t* ptr = data<int64_t>(indptr);
  const int32_t *rank = data<int32_t>(ranks), rows = order_.numel();
  int32_t *middles = data<int32_t>(middles_), *order = data<int32_t>(order_), *home = data<int32_t>(home_);
  TreeNode* nodes = data<TreeNode>(nodes_);
  sort_by_rank(ptr, rows, rank, middles);
  std::iota(order, order + rows, 0);

  std::vector<std::pair<int32_t, int32_t>> next(rows);  // the rank of a destination's next middle node, and its id
  const auto all_go_on_alike = [&](const TreeNode& node) {
    bool alike = node.first < node.last;
    for (int32_t place = node.first; place < node.last; ++place) {
      const int32_t row = order[place];
      const int64_t at = ptr[row] + node.depth;
      next[place] = {at < ptr[row + 1] ? rank[middles[at]] : kUnranked, row};
      alike &= next[place].first != kUnranked && next[place].first == next[node.first].first;
    }
    return alike;
  };

  int32_t count = 0;
  nodes[count++] = {0, rows, -1, 0};
  for (int32_t id = 0; id < count; ++id) {
    TreeNode& node = nodes[id];
    while (all_go_on_alike(node)) ++node.depth;
    std::sort(next.begin() + node.first, next.begin() + node.last);
    for (int32_t first = node.first, last = first; first < node.last; first = last) {
      for (; last < node.last && next[last].first == next[first].first; ++last) {
        order[last] = next[last].second;
        home[last] = id;
      }
      if (next[first].first != kUnranked && last - first > few) nodes[count++] = {first, last, id, node.depth + 1};
    }
  }
  return count;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "prefix_tree(Tensor indptr, Tensor ranks, int few, Tensor(a!) middles, Tensor(b!) order, Tensor(c!) home, "
      "Tensor(d!) nodes) -> int");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("prefix_tree", TORCH_BOX(&prefix_tree)); }

}  // namespace hetkern
