"""The attention scores of several paths in plain torch."""

import torch
from torch import Tensor

from hetkern.ops.paths import Wiring
from hetkern.ops.stacked import stacked


def path_scores(h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring) -> tuple[Tensor, Tensor, Tensor]:
    """Each path's sources, their scores and its destinations' scores, path after path."""
    tables = h.flatten(1).split(wiring.sizes) if len(wiring.sizes) > 1 else [h.flatten(1)]
    sources = [tables[table] for table in wiring.sources]
    destinations = [
        tables[table] if count == wiring.sizes[table] else tables[table][:count]
        for table, count in zip(wiring.destinations, wiring.num_dst, strict=True)
    ]
    if wiring.copies_sources:
        h = stacked(sources).unflatten(1, h.shape[1:])
    return h, _scores(sources, att_src), _scores(destinations, att_dst)


def _scores(rows: list[Tensor], att: Tensor) -> Tensor:
    # A product with a block-diagonal matrix is many times faster than sums over a head's few columns.
    heads = torch.eye(att.shape[1], dtype=att.dtype, device=att.device)
    matrices = (att[..., None] * heads[:, None]).flatten(1, 2)
    with torch.autocast(att.device.type, enabled=False):
        dtype = torch.promote_types(att.dtype, torch.float32)
        return stacked([own.to(dtype) @ matrix for own, matrix in zip(rows, matrices.to(dtype), strict=True)])
