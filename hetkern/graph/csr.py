"""A hop, or several multiplied out, as lists of neighbours."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hetkern.graph.fields import edge_set
from hetkern.graph.indexing import group_by, owners, starts_of, take_spans, transpose
from hetkern.graph.path import Hop

if TYPE_CHECKING:
    from hetkern.graph.hetero import HeteroGraph


class Csr(NamedTuple):
    """Row r lists the columns `indices[indptr[r]:indptr[r + 1]]`, in any order and perhaps with repeats."""

    indptr: Tensor  # int64 [rows + 1]
    indices: Tensor  # int32
    num_columns: int

    @staticmethod
    def of(rows: Tensor, columns: Tensor, num_rows: int, num_columns: int) -> "Csr":
        """From pairs in any order, which each row keeps."""
        indptr, order = group_by(rows.int(), num_rows)
        return Csr(indptr, columns.int().index_select(0, order), num_columns)

    @staticmethod
    def identity(size: int, device: torch.device) -> "Csr":
        indptr = torch.arange(size + 1, device=device)
        return Csr(indptr, indptr[:-1].int(), size)

    @property
    def num_rows(self) -> int:
        return self.indptr.shape[0] - 1

    def to(self, device: torch.device | str) -> "Csr":
        return Csr(self.indptr.to(device), self.indices.to(device), self.num_columns)

    def rows(self) -> Tensor:
        """int32: the row of each place in `indices`."""
        return owners(self.indptr, len(self.indices))

    def transposed(self) -> "Csr":
        return Csr(*transpose(self.indptr, self.indices, self.num_columns), self.num_rows)

    def select(self, rows: Tensor, degrees: Tensor | None = None, total: int | None = None) -> "Csr":
        """These rows, in this order. `degrees` keeps only so many of each row's columns; `total` is the result's."""
        start = self.indptr.index_select(0, rows)
        lengths = self.indptr[1:].index_select(0, rows) - start if degrees is None else degrees.index_select(0, rows)
        return Csr(*take_spans(self.indices, start, lengths, total), self.num_columns)


def hop_csr(graph: "HeteroGraph", hop: Hop) -> Csr:
    """For each node at the hop's destination, the distinct nodes that it gathers from, in rising order.

    The result is on the graph's device, and shares no memory with the graph. Use `hop.flipped()` to walk forwards.
    """
    first, _, last = hop.key
    # Checked again, because a graph's edges can be edited after it is made.
    edges = edge_set(
        f"relation {'/'.join(hop.key)}", graph.edges[hop.key], graph.num_nodes[first], graph.num_nodes[last]
    )
    if hop.reverse:  # the order that edges are stored in
        return Csr(starts_of(edges[0], graph.num_nodes[first]), edges[1].int(), graph.num_nodes[last])
    return Csr.of(edges[1], edges[0], graph.num_nodes[last], graph.num_nodes[first])
