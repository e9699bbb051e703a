"""The edge digest in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetkern.ops.edge_digest import EdgeList


def edge_digest_fwd(lists: Sequence[EdgeList], table: Tensor, key: int, packed: Tensor | None) -> Tensor:
    summary, first = table.new_zeros(3), 0
    for src, dst in lists:
        s, d, last = src.ids.long(), dst.ids.long(), first + len(src.ids)
        x = (s << 32) + d + torch.arange(first, last, device=s.device) * key
        x = _fold(_fold(x, 30) * (0xBF58476D1CE4E5B9 - 2**64), 27) * (0x94D049BB133111EB - 2**64)
        bad = (s < 0) | (s >= src.num_nodes) | (d < 0) | (d >= dst.num_nodes)
        summary += torch.stack([_fold(x, 31).sum(), bad.sum(), (s == d).sum()])
        if packed is not None:
            packed[0, first:last], packed[1, first:last] = s + src.shift, d + dst.shift
        first = last
    return summary


def _fold(x: Tensor, bits: int) -> Tensor:
    """x ^ (x >> bits), as for an unsigned x."""
    return x ^ ((x >> bits) & ((1 << (64 - bits)) - 1))
