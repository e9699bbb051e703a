"""Lets several results be computed as one, while an input that feeds only unused results still gets no gradient.

An optimiser skips a parameter without a gradient, but decays one whose gradient is zero.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


class Joint:
    """The two ends of one such computation. The backward pass tells the first which results it came through."""

    def __init__(self) -> None:
        # It only grows, since a pass for second derivatives starts between the two ends.
        self._reached: set[int] = set()

    def stack(self, lists: Sequence[Sequence[Tensor]], feeds: Sequence[Collection[int]]) -> tuple[Tensor, ...]:
        """Concatenates each list. `feeds` names, for every tensor in turn, the results that depend on it."""
        ends = list(accumulate(map(len, lists), initial=0))
        return _Stack.apply(self._reached, feeds, ends, *(tensor for tensors in lists for tensor in tensors))

    def split(self, rows: Tensor, counts: Sequence[int]) -> tuple[Tensor, ...]:
        """The results, as copies that the caller may edit in place."""
        return _Split.apply(self._reached, counts, rows)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reached: set[int], feeds: Any, ends: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        lists = [tensors[first:last] for first, last in pairwise(ends)]
        ctx.reached, ctx.feeds, ctx.counts = reached, feeds, [[x.shape[0] for x in own] for own in lists]
        return tuple(map(torch.cat, lists))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = [part for grad, counts in zip(grads, ctx.counts, strict=True) for part in grad.split(counts)]
        kept = (None if ctx.reached.isdisjoint(fed) else part for part, fed in zip(parts, ctx.feeds, strict=True))
        return None, None, None, *kept


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reached: set[int], counts: Sequence[int], rows: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reached, ctx.counts = reached, counts
        parts = [rows.new_empty(count, *rows.shape[1:]) for count in counts]
        torch._foreach_copy_(parts, rows.split(counts))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {nth: grad for nth, grad in enumerate(grads) if grad is not None}
        ctx.reached.update(given)
        if not given:
            return None, None, None
        if len(given) < len(grads):
            like = next(iter(given.values()))
            zeros = like.new_zeros(sum(ctx.counts), *like.shape[1:]).split(ctx.counts)
            given = dict(enumerate(zeros)) | given
        return None, None, torch.cat(list(given.values()))
