"""The graph that attention runs on."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import exact_device
from hetkern.graph.edge_softmax import edge_softmax
from hetkern.graph.handle import handle_of
from hetkern.graph.indexing import MAX_NODES, check_ids, check_integers, group_by
from hetkern.graph.layout import Layout, block_diagonal


class Adjacency:
    """Directed edges from `num_src` sources to `num_dst` destinations.

    Make one with `from_edge_index`, `from_csr` or `HeteroGraph.metapath`. It is checked once and never changes,
    and it keeps its transpose and its GPU schedule after their first use, so reuse it from step to step.

    Attributes:
        num_src, num_dst: the node counts.
        num_edges: the true number of edges, however they are stored.
        device: where the edges are.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.handle = layout, handle_of(layout)
        self.num_src, self.num_dst, self.num_edges = layout.num_src, layout.num_dst, layout.num_edges
        self.device = layout.device

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, size: tuple[int, int]) -> "Adjacency":
        """From integer [2, edges] with sources in row 0, as in PyG. `size` is (num_src, num_dst).

        Edges may come in any order, and parallel edges each count.
        """
        num_src, num_dst = _checked_size(size)
        edge_index = check_integers("edge_index", edge_index, dims=2)
        if edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, edges], got {list(edge_index.shape)}")
        check_ids(edge_index, {"a source in edge_index": num_src, "a destination in edge_index": num_dst})
        src, dst = edge_index.int()
        indptr, order = group_by(dst, num_dst)
        return cls(Layout(num_src, indptr, src.index_select(0, order), order=order))

    @classmethod
    def from_csr(cls, indptr: Tensor, indices: Tensor, size: tuple[int, int]) -> "Adjacency":
        """From CSR: destination i's sources are `indices[indptr[i]:indptr[i + 1]]`. `size` is (num_src, num_dst)."""
        num_src, num_dst = _checked_size(size)
        indptr, indices = check_integers("indptr", indptr, dims=1), check_integers("indices", indices, dims=1)
        if indptr.device != indices.device:
            raise ValueError(f"indptr is on {indptr.device}, but indices is on {indices.device}")
        if len(indptr) != num_dst + 1:
            raise ValueError(f"indptr must have num_dst + 1 = {num_dst + 1} elements, got {len(indptr)}")
        indptr = indptr.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
        first, last, falls = torch.stack([indptr[0], indptr[-1], (indptr[1:] < indptr[:-1]).sum()]).tolist()
        if first != 0 or last != len(indices):
            raise ValueError(f"indptr must run from 0 to len(indices) = {len(indices)}, got {first} to {last}")
        if falls:
            raise ValueError(f"indptr must not decrease, but does at {falls} of its elements")
        check_ids(indices[None], {"a source in indices": num_src})
        return cls(Layout(num_src, indptr, indices.to(torch.int32, copy=True).contiguous()))

    @classmethod
    def block_diagonal(cls, adjacencies: Sequence["Adjacency"]) -> "Adjacency":
        """Several graphs as one, each numbering its sources and destinations on from the one before.

        The edges keep their order, unless a graph has bicliques: then all go by destination.
        """
        devices = {str(adjacency.device) for adjacency in adjacencies}
        if len(devices) != 1:
            raise ValueError(f"adjacencies must be one or more on one device, got devices {sorted(devices)}")
        _checked_size((sum(a.num_src for a in adjacencies), sum(a.num_dst for a in adjacencies)))
        return cls(block_diagonal([adjacency.layout for adjacency in adjacencies]))

    @property
    def size(self) -> tuple[int, int]:
        """(num_src, num_dst)."""
        return self.num_src, self.num_dst

    @property
    def nbytes(self) -> int:
        """The bytes that hold the edges. Training adds about as much again for the transpose."""
        layout = self.layout
        held = layout.indptr, layout.by_dst.indices, layout.order, layout.given_salts
        tensors = (*held, *(layout.bicliques or ()), *(layout.by_dst.shared or ()))
        return sum({t.data_ptr(): t.nbytes for t in tensors if t is not None and t.numel()}.values())

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Adjacency":
        """This adjacency on a device; itself if it is there already. The copy always blocks."""
        device = exact_device(device)
        return self if device == self.device else Adjacency(self.layout.to(device))

    def expanded(self) -> "Adjacency":
        """The same edges as plain CSR, at 4 bytes each."""
        return self if self.layout.bicliques is None else Adjacency(self.layout.expanded())

    def select(self, rows: Tensor | Sequence[int]) -> "Adjacency":
        """The edges into these destinations, which are numbered 0, 1, ... in the order given."""
        return Adjacency(self.layout.select(self._checked_rows(rows)))

    def degrees(self) -> Tensor:
        """int64 [num_dst]: the number of edges into each destination."""
        return self.layout.by_dst.degrees()

    def edge_index(self) -> Tensor:
        """int64 [2, num_edges], in the order that per-edge terms and weights follow.

        That is the order given to `from_edge_index` or `from_csr`, and otherwise by destination.
        """
        return self.layout.edge_index()

    def neighbours(self, rows: Tensor | Sequence[int]) -> list[Tensor]:
        """The int64 sources of each of these destinations."""
        chosen = self.select(rows)
        return list(chosen.edge_index()[0].split(chosen.degrees().tolist())) if chosen.num_dst else []

    def attention_weights(
        self, rows: Tensor | Sequence[int], s_src: Tensor, s_dst: Tensor, negative_slope: float = 0.2
    ) -> list[Tensor]:
        """For each of these destinations, the [neighbours, heads] weights of its `neighbours`.

        `s_src` [num_src, heads] and `s_dst` [num_dst, heads] are the scores that `hetkern.attention` takes.
        """
        heads = s_src.shape[-1]
        if s_src.shape != (self.num_src, heads) or s_dst.shape != (self.num_dst, heads):
            raise ValueError(
                f"s_src and s_dst must have shapes [{self.num_src}, heads] and [{self.num_dst}, heads], "
                f"got {list(s_src.shape)} and {list(s_dst.shape)}"
            )
        rows = self._checked_rows(rows)
        chosen = self.layout.select(rows)
        weights = edge_softmax(chosen.edge_index(), s_src, s_dst[rows], negative_slope).to(s_src.dtype)
        return list(weights.split(chosen.by_dst.degrees().tolist())) if len(rows) else []

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Adjacency, (self.layout,)

    def __repr__(self) -> str:
        counts = f"num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges}"
        return f"Adjacency({counts}, device='{self.device}')"

    def _checked_rows(self, rows: Tensor | Sequence[int]) -> Tensor:
        rows = torch.as_tensor(rows, device=self.device)
        rows = check_integers("rows", rows if rows.numel() else rows.long(), dims=1).long()
        check_ids(rows[None], {"a destination in rows": self.num_dst})
        return rows


def _checked_size(size: tuple[int, int]) -> tuple[int, int]:
    try:
        num_src, num_dst = map(operator.index, size)
    except (TypeError, ValueError):
        raise TypeError(f"size must be two integers, (num_src, num_dst), got {size!r}") from None
    if not (0 <= num_src <= MAX_NODES and 0 <= num_dst <= MAX_NODES):
        raise ValueError(f"size must be two node counts from 0 to {MAX_NODES:,}, got {size!r}")
    return num_src, num_dst
