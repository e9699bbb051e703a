"""Groups a product's destinations by their largest middle nodes."""

import numpy as np
import torch
from torch import Tensor

from hetkern.graph.csr import Csr
from hetkern.graph.indexing import MAX_NODES, sent
from hetkern.graph.layout import Bicliques
from hetkern.graph.product import Product


class PrefixTree:
    """Middle nodes are ranked, most instances first. A node of the tree holds the destinations whose lists of them
    are the same up to its rank, where there are more than `few`. See csrc/cpu/prefix_tree.cpp.

    The tables are small and on the host, where NumPy's calls cost a tenth of torch's.

    Attributes:
        ranks: int32 [middle nodes]; MAX_NODES for those with too few destinations to be worth grouping by.
        order, home: int32 [destinations]: an order in which each node's stand together, and the deepest node of each.
        nodes: int32 [nodes, 5], as csrc/cpu/prefix_tree.h has them. Parents come before their children.
        first, members, parent, rank: the same, one by one.
    """

    def __init__(self, product: Product, few: int) -> None:
        destinations, sources = product.destinations.cpu().numpy(), product.sources.cpu().numpy()
        ranked = np.flatnonzero(destinations > few).astype(np.int32)
        ranked = ranked[np.argsort(-destinations[ranked] * sources[ranked], kind="stable")]
        self.ranks = np.full(len(sources), MAX_NODES, np.int32)
        self.ranks[ranked] = np.arange(len(ranked))
        self.order, self.home = np.empty((2, product.left.num_rows), np.int32)
        nodes = np.empty((product.left.num_rows, 5), np.int32)
        lists = (product.by_middle if len(ranked) else Csr.identity(0, product.device)).to("cpu")
        outputs = map(torch.from_numpy, (self.order, self.home, nodes))
        self.nodes = nodes[: torch.ops.hetkern_cpu.prefix_tree(*lists[:2], torch.from_numpy(ranked), few, *outputs)]
        self.first, last, self.parent, _, self.rank = self.nodes.T
        self.members = last - self.first

    def entries(self, block_sources: np.ndarray) -> int:
        """The sources and destinations of all blocks, given the number of sources in each node's."""
        return int((block_sources + self.members)[block_sources > 0].sum())

    def bicliques(self, block_sources: np.ndarray, src: Tensor) -> Bicliques:
        """The blocks whose sources are these, node after node, on their device."""
        chosen = np.flatnonzero(block_sources)
        src_ptr, dst_ptr = (np.append(0, np.cumsum(sizes[chosen])) for sizes in (block_sources, self.members))
        dst = np.concatenate([self.order[first:last] for first, last in self.nodes[chosen, :2].tolist()])
        return Bicliques(sent(src_ptr, src.device), src, sent(dst_ptr, src.device), sent(dst, src.device))
