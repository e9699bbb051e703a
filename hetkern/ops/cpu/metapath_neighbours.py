"""Meta-path neighbours in threaded C++. `hetkern.ops.plain.metapath_neighbours` says what it computes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def metapath_neighbours(
    indptrs: Sequence[Tensor],
    indices: Sequence[Tensor],
    seeds: Tensor,
    fanout: int,
    walkers: int,
    self_loops: bool,
    key: int,
) -> Tensor:
    found = seeds.new_empty(len(seeds), fanout, dtype=torch.int32)
    torch.ops.hetkern_cpu.metapath_neighbours(indptrs, indices, seeds, walkers, self_loops, key, found)
    return found
