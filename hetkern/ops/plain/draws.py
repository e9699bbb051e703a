"""Random numbers that are a pure function of a key and a counter, and so the same on every backend.

`draw(key, n)` is the n-th output of SplitMix64 (Steele, Lea and Flood, 2014) started at `key`. A draw serves as the
key of further draws. Its 64 bits are held in a signed integer, which wraps as an unsigned one does.
"""

import hashlib
import operator

import torch
from torch import Tensor

# After r rounds of `shuffled`, two ranks still move together with a probability of about 2^-r.
SHUFFLE_ROUNDS = 8


def key_of(purpose: str, seed: int, *counters: int) -> int:
    """The key for one use of a seed. Keys of different purposes or counters are unrelated."""
    try:
        words = [operator.index(word) for word in (seed, *counters)]
    except TypeError:
        raise TypeError(f"seed must be an integer, got {seed!r}") from None
    return int.from_bytes(hashlib.blake2b(f"{purpose}{words}".encode(), digest_size=8).digest(), signed=True)


def draw(key: Tensor | int, n: Tensor) -> Tensor:
    """int64: 64 random bits for each key and counter."""
    return mix((n.long() + 1) * _signed(0x9E3779B97F4A7C15) + key)


def mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function, which sends no two words to the same one."""
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shifted(bits, 31)


def draws(key: int, count: int, device: torch.device) -> Tensor:
    """The first `count` draws of a key. No two are equal."""
    return draw(key, torch.arange(count, device=device))


def below(bits: Tensor, count: Tensor | int) -> Tensor:
    """A uniform integer in [0, count), from the upper half of the bits. `count` is under 2^31."""
    return _shifted(bits, 32) * count >> 32


def shuffled(key: Tensor, rank: Tensor, count: Tensor) -> Tensor:
    """Where a random permutation of [0, count) sends `rank`, at a cost that does not depend on `count`.

    The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), then a reflection that makes each place equally likely.
    """
    for turn in torch.arange(SHUFFLE_ROUNDS + 1, device=key.device):
        bits = draw(key, turn)
        partner = (below(bits, count) - rank) % count
        swaps = draw(bits, torch.maximum(rank, partner)) < 0
        rank = torch.where(swaps | (turn == SHUFFLE_ROUNDS), partner, rank)
    return rank


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
