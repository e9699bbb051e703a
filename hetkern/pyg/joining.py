"""Runs several destination types as one, such that a type which the loss ignores leaves no trace in a gradient."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.ops.paths import Wiring
from hetkern.ops.stacked import stacked, unstacked
from hetkern.pyg.levels import BothLevels
from hetkern.pyg.step import Kept, Tensors


class Joined(NamedTuple):
    """`BothLevels` as a step with a result for each type, and an input for each table and each relation's vectors."""

    levels: BothLevels

    def forward(self, seed: Tensor | None, inputs: Tensors, train: bool) -> tuple[Tensors, Kept]:
        stacks = [*map(stacked, self._lists(inputs)), *inputs[-3:]]
        results, kept = self.levels.forward(seed, stacks, train)
        return unstacked(results[0], self._counts()), [stacks, *kept]

    def backward(self, seed: Tensor | None, inputs: Tensors, kept: Kept, grads: Tensors) -> Tensors:
        reached = [grad is not None for grad in grads]
        if all(reached):
            return self._unstacked(*self.levels.backward(seed, kept[0], kept[1:], [stacked(grads)]))
        zeros = next(compress(grads, reached)).new_zeros(max(self._counts()), inputs[0].shape[1])
        grad = torch.cat([zeros[:rows] if x is None else x for x, rows in zip(grads, self._counts(), strict=True)])
        # A gradient of 0 adds 0 or NaN to what the types share: the tables, and the scorer, whose weight shows any NaN.
        # Where finding out takes no wait, it is tried first.
        found = self.levels.backward(seed, kept[0], kept[1:], [grad]) if grad.is_cpu else ()
        if not (found and math.isfinite(found[0].sum().item() + found[3].sum().item())):
            levels, stacks = self._silenced(reached, inputs)
            found = levels.backward(seed, stacks, levels.forward(seed, stacks, True)[1], [grad])
            found = found[0][: sum(self._wiring.sizes)], *found[1:]
        # An optimiser skips a parameter without a gradient, but decays one whose gradient is 0.
        return [x if used else None for x, used in zip(self._unstacked(*found), self._used(reached), strict=True)]

    def twin(self, seed: Tensor | None, reached: Sequence[bool], *inputs: Tensor) -> Tensors:
        levels, stacks = self._silenced(reached, inputs)
        return list(compress(levels.twin(seed, [True], *stacks)[0].split(self._counts()), reached))

    @property
    def _wiring(self) -> Wiring:
        return self.levels.node_level.wiring

    def _counts(self) -> list[int]:
        return [group.nodes for group in self.levels.groups]

    def _lists(self, inputs: Tensors) -> Sequence[Tensors]:
        """The tables, the source vectors and the destination vectors."""
        tables, relations = len(self._wiring.sizes), len(self._wiring.sources)
        return inputs[:tables], inputs[tables : tables + relations], inputs[tables + relations : tables + 2 * relations]

    def _unstacked(self, d_h: Tensor, d_src: Tensor, d_dst: Tensor, *d_scorer: Tensor) -> Tensors:
        sizes, ones = self._wiring.sizes, [1] * d_src.shape[0]
        return *d_h.split_with_sizes(sizes), *d_src.split_with_sizes(ones), *d_dst.split_with_sizes(ones), *d_scorer

    def _used(self, reached: Sequence[bool]) -> list[bool]:
        """Whether a reached type depends on each input."""
        wiring = self._wiring
        relations = [own for own, group in zip(reached, self.levels.groups, strict=True) for _ in range(group.paths)]
        tables = {*compress(wiring.sources, relations), *compress(wiring.destinations, relations)}
        return [*(table in tables for table in range(len(wiring.sizes))), *relations, *relations, True, True, True]

    def _silenced(self, reached: Sequence[bool], inputs: Tensors) -> tuple[BothLevels, Tensors]:
        """The same computation and its inputs, but the relations into the other types read nothing but zeros.

        They do so from a second set of tables, since a reached type may share one with them.
        """
        wiring, used = self._wiring, self._used(reached)
        tables, sources, destinations = self._lists(inputs)
        is_read, is_heard, _ = self._lists(used)
        zeros, zero = tables[0].new_zeros(sum(wiring.sizes), tables[0].shape[1]), torch.zeros_like(sources[0])
        h = torch.cat([*(x if read else x.detach() for x, read in zip(tables, is_read, strict=True)), zeros])
        atts = [
            torch.cat([x if heard else zero for x, heard in zip(own, is_heard, strict=True)])
            for own in (sources, destinations)
        ]
        ends = [
            tuple([table if heard else table + len(tables) for table, heard in zip(own, is_heard, strict=True)])
            for own in (wiring.sources, wiring.destinations)
        ]
        node_level = self.levels.node_level._replace(wiring=Wiring(2 * wiring.sizes, ends[0], ends[1], wiring.num_dst))
        return self.levels._replace(node_level=node_level), [h, *atts, *inputs[-3:]]
