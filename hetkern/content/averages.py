"""Means over a node's neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hetkern.graph.fields import check_type
from hetkern.graph.indexing import offsets, spans
from hetkern.ops.checks import check_tensor
from hetkern.sampling.walks import WalkGraph


def neighbour_mean(walker: WalkGraph, values: Tensor, source: str, kind: str) -> Tensor:
    """For each node of type `kind`, the mean of `values` over its neighbours of type `source`; zeros if it has none.

    `values` is [nodes of type `source`, width], and the result is on its device.
    """
    check_type("source", source, walker.num_nodes)
    check_type("kind", kind, walker.num_nodes)
    check_tensor("values", values, (walker.num_nodes[source], "width"), values.device)
    indptr = walker.indptr[walker.first[kind] :][: walker.num_nodes[kind] + 1]
    columns = walker.indices[indptr[0] : indptr[-1]] - walker.first[source]
    return _means(values, indptr - indptr[0], columns, (columns >= 0) & (columns < len(values)))


def spread(walker: WalkGraph, values: Tensor, known: Tensor, hops: int = 4) -> Tensor:
    """`values` [walker.size, width], in which nodes that are not `known` take the mean of their known neighbours.

    Those then count as known, for up to `hops` rounds. Nodes farther from a known one keep their values.
    """
    check_tensor("values", values, (walker.size, "width"), values.device)
    check_tensor("known", known, (walker.size,), values.device, (torch.bool,))
    known, degrees, filled = known.to(walker.device, copy=True), walker.degrees(), values
    for _ in range(hops):
        rows = (~known & (degrees > 0)).nonzero().flatten()
        if not len(rows):
            break
        at, owner = spans(walker.indptr[rows], degrees[rows])
        columns = walker.indices[at]
        usable = known[columns]
        means, reached = _means(filled, offsets(degrees[rows]), columns, usable), owner[usable].unique_consecutive()
        filled = filled.index_copy(0, rows[reached].to(values.device), means[reached.to(values.device)])
        known[rows[reached]] = True
    return filled


def _means(values: Tensor, indptr: Tensor, columns: Tensor, usable: Tensor) -> Tensor:
    """The mean over the usable columns of each CSR row, summed in a fixed order."""
    columns, indptr = columns[usable].to(values.device).long(), offsets(usable)[indptr].to(values.device)
    if not len(columns):
        return values.new_zeros(len(indptr) - 1, values.shape[1])
    return embedding_bag(columns, values, indptr, mode="mean", include_last_offset=True)
