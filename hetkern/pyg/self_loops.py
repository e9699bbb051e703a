"""GATConv's rule for loops: exactly one on each of the first `count` nodes."""

import torch
from torch import Tensor

from hetkern.graph.indexing import group_by, owners, pair_keys
from hetkern.graph.layout import Layout


def with_new_loops(edges: Tensor, count: int, may_have_loops: bool = True) -> Tensor:
    """The [2, edges] that are not loops, then the loops: PyG's order."""
    if may_have_loops:
        edges = edges[:, edges[0] != edges[1]]
    return torch.cat([edges, torch.arange(count, dtype=edges.dtype, device=edges.device).expand(2, -1)], 1)


def with_missing_loops(layout: Layout, count: int) -> Layout:
    """The same rule for a layout that holds no pair twice. It keeps the bicliques, and not PyG's order."""
    src, dst = layout.indices, owners(layout.indptr, layout.num_explicit)
    lacks = torch.ones(count, dtype=torch.bool, device=layout.device)
    lacks[dst[src == dst]] = False
    if (blocks := layout.bicliques) is not None:
        on_both_sides = torch.isin(_members(blocks.dst_ptr, blocks.dst), _members(blocks.src_ptr, blocks.src))
        lacks[blocks.dst[on_both_sides]] = False
    missing = lacks.nonzero()[:, 0].int()
    if not len(missing):
        return layout
    indptr, order = group_by(torch.cat([dst, missing]), layout.num_dst)
    indices = torch.cat([src, missing])[order]
    return Layout(layout.num_src, indptr, indices, blocks, distinct=True, symmetric=layout.symmetric)


def _members(ptr: Tensor, nodes: Tensor) -> Tensor:
    """Each (block, node) as one number."""
    return pair_keys(owners(ptr, len(nodes)), nodes)
