"""Reads the edge lists of many relations in one pass: hashes them, checks their ids and packs them together.

Every backend's `edge_digest` module offers `edge_digest_fwd(lists, table, key, packed) -> summary`.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hetkern.backend import choose, kernels
from hetkern.graph.indexing import sent

# Drawn for each process, so that no pair of graphs collides by construction.
_KEY = random.SystemRandom().randrange(2**62 + 1, 2**63, 2)


class Ids(NamedTuple):
    """One end of each edge of a relation."""

    ids: Tensor  # int32 or int64 [edges], with any stride
    num_nodes: int
    shift: int  # added to each id when it is packed


class EdgeList(NamedTuple):
    src: Ids
    dst: Ids


class Summary(NamedTuple):
    digest: int
    out_of_range: int  # edges with a bad id
    loops: int  # edges whose two ids are equal


class EdgeDigest:
    """Sums mix(source * 2^32 + destination + place * key) over all edges, modulo 2^64.

    `mix` is SplitMix64's, a bijection. So a change to one edge always changes the digest, and any other change
    escapes with a chance of about 2^-64.

    The kernels find the lists through a table of addresses, which an instance keeps while they stay the same. Its
    rows hold (address, stride, bytes an id, num_nodes, shift) for each end, the edge count and the first place.
    """

    def __init__(self, backend: str | None = None) -> None:
        self._backend = backend
        self._last: tuple[list[tuple[int, ...]], Tensor] | None = None

    def __call__(self, lists: Sequence[EdgeList], packed: Tensor | None = None) -> Tensor:
        """The `Summary` as int64 [3] on the lists' device. Also fills `packed`, contiguous int32 [2, all edges]."""
        device, rows, first = lists[0].src.ids.device, [], 0
        for src, dst in lists:
            if src.ids.device != device:
                raise ValueError(f"all edges must be on one device, got {device} and {src.ids.device}")
            count = src.ids.shape[0]
            rows.append((*_located(src), *_located(dst), count, first))
            first += count
        last = self._last
        if last is None or last[0] != rows:
            self._last = last = rows, sent(rows, device)
        backend = choose(self._backend, device, offered=("triton", "cpu", "torch"))
        return kernels(backend, "edge_digest").edge_digest_fwd(lists, last[1], _KEY, packed)


def _located(end: Ids) -> tuple[int, ...]:
    ids, num_nodes, shift = end
    return ids.data_ptr(), ids.stride(0), ids.element_size(), num_nodes, shift
