"""The edge digest in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetkern.ops.edge_digest import EdgeList
from hetkern.ops.plain.draws import mix


def edge_digest_fwd(lists: Sequence[EdgeList], table: Tensor, key: int, packed: Tensor | None) -> Tensor:
    summary, first = table.new_zeros(3), 0
    for src, dst in lists:
        s, d, last = src.ids.long(), dst.ids.long(), first + len(src.ids)
        hashes = mix((s << 32) + d + torch.arange(first, last, device=s.device) * key)
        bad = (s < 0) | (s >= src.num_nodes) | (d < 0) | (d >= dst.num_nodes)
        summary += torch.stack([hashes.sum(), bad.sum(), (s == d).sum()])
        if packed is not None:
            packed[0, first:last], packed[1, first:last] = s + src.shift, d + dst.shift
        first = last
    return summary
