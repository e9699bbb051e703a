"""Sorts a list of edges into a layout."""

from functools import cached_property

from torch import Tensor

from hetkern.graph.indexing import group_by
from hetkern.graph.layout import Layout, Sided
from hetkern.graph.rows import Rows

# Up to here, preparing a graph costs more than a step on it, and a sampled graph lives for one step.
_SMALL_GRAPH = 1 << 20
# Up to here, no row can be long enough to repay waiting for the GPU to find out.
_TINY_GRAPH = 1 << 12


def sorted_layout(edges: Tensor, num_src: int, num_dst: int) -> Layout:
    """From int32 [2, edges], whose ids are known to be in range."""
    src, dst = edges.unbind()
    indptr, order = group_by(dst, num_dst)
    indices = src.index_select(0, order)
    if order.shape[0] > _SMALL_GRAPH:
        return Layout(num_src, indptr, indices, order=order)
    return _ListedLayout(num_src, indptr, indices, order, src, dst)


class _ListedLayout(Layout):
    """Keeps the list, to sort it again for the transpose. An edge's place in it is its salt as well as its id.

    That spares the search for parallel edges, but the kernels read a salt for every edge.
    """

    order: Tensor

    def __init__(self, num_src: int, indptr: Tensor, indices: Tensor, order: Tensor, src: Tensor, dst: Tensor) -> None:
        super().__init__(num_src, indptr, indices, order=order)
        self._src, self._dst = src, dst

    @cached_property
    def by_src(self) -> Rows:
        indptr, order = self._grouped_by_src
        return self._rows(indptr, self._dst.index_select(0, order), by_dst=False)

    @cached_property
    def salts(self) -> Sided:
        return Sided(self.order, self._grouped_by_src[1])

    @cached_property
    def edge_ids(self) -> Sided:
        return Sided(*(order.long() for order in self.salts))

    def _rows(self, indptr: Tensor, indices: Tensor, by_dst: bool) -> Rows:
        rows = super()._rows(indptr, indices, by_dst)
        if self.num_edges <= _TINY_GRAPH:
            rows.walk = None
        return rows

    @cached_property
    def _grouped_by_src(self) -> tuple[Tensor, Tensor]:
        return group_by(self._src, self.num_src)
