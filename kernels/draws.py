"""Random numbers from a key and a counter: the twin of `hetkern.ops.plain.draws`, which explains them."""

import triton
import triton.language as tl

from hetkern.ops.plain import draws

SHUFFLE_ROUNDS = tl.constexpr(draws.SHUFFLE_ROUNDS)


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def draw(key: tl.tensor, n: tl.tensor) -> tl.tensor:
    return mix((tl.cast(n, tl.uint64) + 1) * 0x9E3779B97F4A7C15 + key)


@triton.jit
def unsigned(key: tl.tensor) -> tl.tensor:
    """A key from Python as `draw` takes it."""
    return key.to(tl.int64).to(tl.uint64)


@triton.jit
def below(bits: tl.tensor, count: tl.tensor) -> tl.tensor:
    return ((bits >> 32) * count.to(tl.uint32) >> 32).to(tl.int32)


@triton.jit
def shuffled(key: tl.tensor, rank: tl.tensor, count: tl.tensor) -> tl.tensor:
    for turn in range(SHUFFLE_ROUNDS + 1):
        bits = draw(key, turn)
        partner = below(bits, count) - rank
        partner += tl.where(partner < 0, count, 0)
        swaps = draw(bits, tl.maximum(rank, partner)).to(tl.int64) < 0
        rank = tl.where(swaps | (turn == SHUFFLE_ROUNDS), partner, rank)
    return rank


@triton.jit
def neighbour_range(indptr: tl.tensor, node: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each node's neighbours start, and how many they are: none where it is not `present`."""
    first = tl.load(indptr + node, mask=present, other=0)
    return first, (tl.load(indptr + node + 1, mask=present, other=0) - first).to(tl.int32)
