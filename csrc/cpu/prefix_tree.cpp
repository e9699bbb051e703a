// Groups the destinations whose lists of middle nodes, sorted by rank, start alike.
#include "cpu/prefix_tree.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/common.h"

namespace hetkern {
namespace {

// Lays the nodes' ranges inside their parents', and then the destinations at the end of their homes' ranges.
void lay_out(TreeNode* nodes, int32_t count, const std::vector<int32_t>& home_of, int32_t* order, int32_t* home) {
  std::vector<int32_t> next(count);
  for (int32_t id = 1; id < count; ++id) {
    TreeNode& node = nodes[id];
    next[id] = node.first = next[node.parent];
    next[node.parent] = node.last += node.first;
  }
  for (size_t row = 0; row < home_of.size(); ++row) {
    const int32_t place = next[home_of[row]]++;
    order[place] = row;
    home[place] = home_of[row];
  }
}

// Each of the `ranked` middle nodes in turn splits its destinations off their groups. More than `few` (at least 1) of
// a group go on as a new node, and fewer stop where they are. Returns the number of nodes: at most one for each
// destination. `home` gets the deepest node that holds each place of `order`.
int64_t prefix_tree(Tensor indptr, Tensor destinations, Tensor ranked, int64_t few, Tensor order, Tensor home,
                    Tensor nodes_) {
  const int64_t* ptr = data<int64_t>(indptr);
  const int32_t *members = data<int32_t>(destinations), *middles = data<int32_t>(ranked), rows = order.numel();
  const int32_t ranks = ranked.numel();
  TreeNode* nodes = data<TreeNode>(nodes_);
  std::vector<int32_t> home_of(rows), movers(rows), moving(rows), target(rows);
  std::vector<uint8_t> goes_on(rows, 1);
  int32_t count = 0;
  nodes[count++] = {0, rows, -1, 0, -1};  // until the nodes are laid out, `last` is a size
  for (int32_t rank = 0; rank < ranks; ++rank) {
    int32_t* end = movers.data();
    for (int64_t at = ptr[middles[rank]]; at < ptr[middles[rank] + 1]; ++at) end += goes_on[*end = members[at]];
    for (const int32_t* row = movers.data(); row < end; ++row) ++moving[home_of[*row]];
    for (const int32_t* row = movers.data(); row < end; ++row) {
      const int32_t id = home_of[*row];
      if (const int32_t size = std::exchange(moving[id], 0)) {
        target[id] = size == nodes[id].last ? id : size > few ? count++ : -1;
        if (target[id] >= 0)
          nodes[target[id]] = {0, size, target[id] == id ? nodes[id].parent : id, nodes[id].depth + 1, rank};
      }
      if (target[id] >= 0)
        home_of[*row] = target[id];
      else
        goes_on[*row] = 0;
    }
  }
  lay_out(nodes, count, home_of, data<int32_t>(order), data<int32_t>(home));
  return count;
}

// Puts each destination's ranked middle nodes first, in order.
void sort_by_rank(Tensor indptr, Tensor ranks, Tensor middles_) {
  const int64_t* ptr = data<int64_t>(indptr);
  const int32_t* rank = data<int32_t>(ranks);
  int32_t* middles = data<int32_t>(middles_);
  parallel_for(0, indptr.numel() - 1, 1024, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      int32_t* begin = middles + ptr[row];
      int32_t* end = std::partition(begin, middles + ptr[row + 1], [&](int32_t m) { return rank[m] != kUnranked; });
      std::sort(begin, end, [&](int32_t a, int32_t b) { return rank[a] < rank[b]; });
    }
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "prefix_tree(Tensor indptr, Tensor destinations, Tensor ranked, int few, Tensor(a!) order, Tensor(b!) home, "
      "Tensor(c!) nodes) -> int");
  m.def("sort_by_rank(Tensor indptr, Tensor ranks, Tensor(a!) middles) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("prefix_tree", TORCH_BOX(&prefix_tree));
  m.impl("sort_by_rank", TORCH_BOX(&sort_by_rank));
}

}  // namespace hetkern
