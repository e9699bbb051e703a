"""Gives the nodes of a batch row numbers, in time that follows the batch and not the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor


def renumber(own: Tensor, found: Sequence[Tensor], count: int, padded: bool = False) -> tuple[Tensor, list[Tensor]]:
    """The int64 nodes that a batch needs, and each tensor of `found` as int32 rows of them.

    The nodes are `own` as it is, then each other node of `found` once, in order of appearance. Ids are in [0, count),
    and -1 in `found` stays. With `padded`, node 0 fills up the nodes to one for each id given, and nothing waits for
    the GPU.
    """
    ids = torch.cat([own.new_full((1,), -1), own, *(part.flatten() for part in found)]).add_(1)
    place = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    # Only the entries that are written are read, so the table needs no clearing.
    table = place.new_empty(count + 1).scatter_reduce_(0, ids, place, "amin", include_self=False)
    first = table.index_select(0, ids)
    is_new = first == place
    is_new[: len(own) + 1] = True
    row_of_new = is_new.cumsum(0, dtype=torch.int32).sub_(2)
    rows = row_of_new.index_select(0, first[len(own) + 1 :])
    if padded:
        at = torch.cat([row_of_new[: len(own) + 1], rows]).add_(1)
        nodes = torch.ones_like(ids).index_put_((at,), ids)
    else:
        nodes = ids.masked_select(is_new)
    parts = rows.split([part.numel() for part in found])
    return nodes[1:].sub_(1), [rows.view(part.shape) for rows, part in zip(parts, found, strict=True)]
