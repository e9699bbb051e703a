"""Gives the nodes of a batch row numbers, in time that follows the batch and not the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor


def renumber(own: Tensor, found: Sequence[Tensor], count: int, padded: bool = False) -> tuple[Tensor, list[Tensor]]:
    """The int64 nodes that a batch needs, and each tensor of `found` as int32 rows of them.

    The nodes are `own` as it is, then each other node of `found` once, in order of appearance. Ids are in [0, count),
    and -1 in `found` stays. With `padded`, unused nodes follow, up to the most there could be, and nothing waits for
    the GPU.
    """
    # Shifted up by one, the -1 is a node like any other. It is put first, and so gets row -1.
    ids = torch.cat([own.new_full((1,), -1), own, *(part.flatten() for part in found)]).add_(1)
    head, place = own.shape[0] + 1, torch.arange(ids.shape[0], dtype=torch.int32, device=ids.device)
    # Only the entries that are written are read, so the table needs no clearing.
    first = place.new_empty(count + 1).scatter_reduce_(0, ids, place, "amin", include_self=False).index_select(0, ids)
    is_new = first == place
    is_new[:head].fill_(True)
    rows = is_new.cumsum(0, dtype=torch.int32).sub_(2).index_select(0, first[head:])
    if padded:
        # The unused nodes differ, because a table's gradient is slow where one row is read many times.
        nodes = place[: min(ids.shape[0], head + count)].remainder(max(count, 1)).long().add_(1)
        nodes[:head] = ids[:head]
        nodes = nodes.index_put_((rows + 1,), ids[head:])[1:] - 1
    else:
        nodes = ids.masked_select(is_new)[1:] - 1
    parts = rows.split_with_sizes([part.numel() for part in found])
    return nodes, [rows.view(part.shape) for rows, part in zip(parts, found, strict=True)]
