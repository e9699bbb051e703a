// Splits the distinct pairs of a product into edge-disjoint bicliques and explicit edges, without listing the pairs.
//
// Going down the prefix tree, each node adds the sources of its middle nodes to a set. The sources that no block above
// holds become a block with the node's destinations if that saves work, and otherwise pass down. Those left at the
// bottom are a destination's explicit edges. Each choice depends only on the way down from the root, so a thread can
// start anywhere and the result is the same for any number of threads.
#include "cpu/prefix_tree.h"
#include "cpu/source_set.h"
#include "cpu/work_queue.h"

namespace hetkern {
namespace {

struct Product {
  const int64_t* ptr;  // each destination's range of `middles`
  const int32_t *middles, *order, *home;
  const TreeNode* nodes;
  int64_t entry_cost, stride;
};

struct Counts {
  int64_t *explicit_edges, *edges, *block_sources;

  void block(int32_t node, const int32_t* first, const int32_t* last) const { block_sources[node] = last - first; }
  void row(int32_t row, const int32_t* first, const int32_t* last, int64_t in_blocks) const {
    explicit_edges[row] = last - first;
    edges[row] = last - first + in_blocks;
  }
};

struct Sources {
  const int64_t *indptr, *block_ptr;
  int32_t *indices, *block_sources;

  void block(int32_t node, const int32_t* first, const int32_t* last) const {
    std::copy(first, last, block_sources + block_ptr[node]);
  }
  void row(int32_t row, const int32_t* first, const int32_t* last, int64_t) const {
    std::copy(first, last, indices + indptr[row]);
  }
};

// One thread's way down the tree. It visits places of `order` in any order, and neighbouring ones cheaply.
struct Descent {
  struct Step {
    int32_t node, depth;
    int64_t size, in_blocks;  // of the set here; its first `in_blocks` sources are held by blocks
  };
  SourceSet set;
  std::vector<Step> steps{{-1, 0, 0, 0}};
  std::vector<int32_t> to_enter;

  explicit Descent(const SourceLists& lists) : set(lists) {}

  template <typename Output>
  void visit(const Product& product, int64_t place, const Output& output) {
    const int32_t row = product.order[place];
    const int32_t* middles = product.middles + product.ptr[row];
    // A block is written on entering its node at the node's first place, so there the node is always entered anew.
    const auto is_first = [&](const TreeNode& node) { return place - product.stride < node.first; };
    const auto stays_in = [&](const TreeNode& node) { return !is_first(node) && place < node.last; };
    while (steps.size() > 1 && !stays_in(product.nodes[steps.back().node])) steps.pop_back();
    set.shrink_to(steps.back().size);
    for (int32_t id = product.home[place]; id != steps.back().node; id = product.nodes[id].parent)
      to_enter.push_back(id);

    for (; !to_enter.empty(); to_enter.pop_back()) {
      const TreeNode& node = product.nodes[to_enter.back()];
      set.add(middles + steps.back().depth, middles + node.depth);
      const int64_t above = steps.back().in_blocks, sources = set.size() - above, destinations = node.last - node.first;
      const bool pays = sources * destinations > product.entry_cost * (sources + destinations);
      if (pays && is_first(node)) output.block(to_enter.back(), set.sources() + above, set.sources() + set.size());
      steps.push_back({to_enter.back(), node.depth, set.size(), pays ? set.size() : above});
    }
    set.add(middles + steps.back().depth, product.middles + product.ptr[row + 1]);
    const int64_t in_blocks = steps.back().in_blocks;
    output.row(row, set.sources() + in_blocks, set.sources() + set.size(), in_blocks);
  }
};

// `factors` are the left indptr and middles, the right indptr and indices, and the tree's order, home and nodes.
template <typename Output>
void traverse(const std::vector<Tensor>& factors, int64_t num_src, int64_t entry_cost, int64_t stride, Output output) {
  const Tensor &indptr = factors[0], &middles = factors[1], &right_indptr = factors[2], &sources = factors[3];
  const Tensor &order = factors[4], &home = factors[5], &nodes = factors[6];
  const Product product{data<int64_t>(indptr),
                        data<int32_t>(middles),
                        data<int32_t>(order),
                        data<int32_t>(home),
                        data<TreeNode>(nodes),
                        entry_cost,
                        stride};
  const SourceLists lists(data<int64_t>(right_indptr), data<int32_t>(sources), right_indptr.numel() - 1, num_src);
  WorkQueue queue((order.numel() + stride - 1) / stride, stride == 1 ? 64 : 4);
  queue.run([&] {
    Descent descent(lists);
    queue.each([&](int64_t nth) { descent.visit(product, nth * stride, output); });
  });
}

// Counts for every `stride`-th destination in the tree's order, and for the nodes above those. The rest are untouched.
void cover_count(std::vector<Tensor> factors, int64_t num_src, int64_t entry_cost, int64_t stride,
                 Tensor explicit_edges, Tensor edges, Tensor block_sources) {
  const Counts counts{data<int64_t>(explicit_edges), data<int64_t>(edges), data<int64_t>(block_sources)};
  traverse(factors, num_src, entry_cost, stride, counts);
}

// The pointers are the running sums of what cover_count gave at the same cost.
void cover_fill(std::vector<Tensor> factors, int64_t num_src, int64_t entry_cost, Tensor indptr, Tensor block_ptr,
                Tensor indices, Tensor block_sources) {
  const Sources sources{data<int64_t>(indptr), data<int64_t>(block_ptr), data<int32_t>(indices),
                        data<int32_t>(block_sources)};
  prefer_huge_pages(indices, block_sources);
  traverse(factors, num_src, entry_cost, 1, sources);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "cover_count(Tensor[] factors, int num_src, int entry_cost, int stride, Tensor(a!) explicit_edges, "
      "Tensor(b!) edges, Tensor(c!) block_sources) -> ()");
  m.def(
      "cover_fill(Tensor[] factors, int num_src, int entry_cost, Tensor indptr, Tensor block_ptr, Tensor(a!) indices, "
      "Tensor(b!) block_sources) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("cover_count", TORCH_BOX(&cover_count));
  m.impl("cover_fill", TORCH_BOX(&cover_fill));
}

}  // namespace hetkern
