"""Meta-path neighbours in plain torch. Every backend's module has this function, with the same results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetkern.ops.plain.draws import draw, shuffled


def metapath_neighbours(
    indptrs: Sequence[Tensor],
    indices: Sequence[Tensor],
    seeds: Tensor,
    fanout: int,
    walkers: int,
    self_loops: bool,
    key: int,
) -> Tensor:
    """int32 [seeds, fanout]: the first distinct nodes that each seed's walkers end at, then -1.

    Each hop is CSR, with int64 pointers and at least one int32 index, and they come in walking order. Walkers that
    have come the same way hold ranks 0, 1, ... and are dealt in turn to the shuffled neighbours of their node. With
    `self_loops`, the int64 seed itself comes first.
    """
    node = seeds[:, None].expand(-1, walkers)
    rank = torch.arange(walkers, device=seeds.device).expand_as(node)
    keys: Tensor | int = key
    for indptr, columns in zip(indptrs, indices, strict=True):
        keys = draw(keys, node)
        first = indptr[node.clamp(min=0)]
        degree = indptr[node + 1] - first
        moves, degree = degree > 0, degree.clamp(min=1)
        node = torch.where(moves, columns[(first + shuffled(keys, rank % degree, degree)) * moves], -1)
        rank = rank // degree
    if self_loops:
        node = torch.cat([seeds[:, None].int(), node], 1)
    found = []
    for _ in range(fanout):
        found.append(node.gather(1, (node >= 0).byte().argmax(1, keepdim=True)))
        node = node.masked_fill(node == found[-1], -1)
    return torch.cat(found, 1)
