"""The edge digest in C++."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetkern.ops.edge_digest import EdgeList


def edge_digest_fwd(lists: Sequence[EdgeList], table: Tensor, key: int, packed: Tensor | None) -> Tensor:
    summary = table.new_empty(3)
    torch.ops.hetkern_cpu.edge_digest(table, key, summary, packed)
    return summary
