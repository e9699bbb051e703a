"""Skip-gram triples, balanced over the pairs of node types."""

import torch
from torch import Tensor

from hetkern.graph.indexing import group_by, whole_number
from hetkern.ops.plain.draws import below, draws, key_of
from hetkern.sampling.walks import NegativeSampler, WalkGraph, random_walks, window_pairs

# A pool of window pairs has at least this many, and this many for each triple drawn from it.
_SMALLEST_POOL, _POOL_PER_TRIPLE = 1 << 19, 4
_SPARES = 1024


class TripleSampler:
    """Draws (centre, context, negative) triples, equally many for each pair of types that meet in a window.

    Each call makes a pool of window pairs from walks with uniform starts, and draws from it with replacement.

    Attributes:
        type_pairs: the (centre type, context type) pairs. A first pool, which follows from `seed`, decides them.
    """

    def __init__(
        self, walker: WalkGraph, length: int = 30, window: int = 5, power: float = 0.75, seed: int = 0
    ) -> None:
        self.walker, self.negatives = walker, NegativeSampler(walker, power)
        self.length, self.window = whole_number("length", length, 2), whole_number("window", window, 1)
        self._starts = walker.degrees().nonzero().flatten()
        if not len(self._starts):
            raise ValueError("skip-gram pairs come from walks, but the graph has no edges")
        # Some of the first pool is kept, to stand in when a later one has no pair of some rare kind.
        self._spares = {
            kinds: pairs[:, self._picks(key_of("spares", seed), _SPARES, pairs.shape[1])]
            for kinds, pairs in self._pool(_SMALLEST_POOL, key_of("first pool", seed)).items()
        }
        self.type_pairs = list(self._spares)
        if not self.type_pairs:
            raise ValueError("skip-gram pairs come from walks, but the graph's edges only join nodes to themselves")

    def __call__(self, count: int, seed: int = 0) -> Tensor:
        """int64 [3, type pairs, count] global ids."""
        size = _POOL_PER_TRIPLE * whole_number("count", count, 1) * len(self.type_pairs)
        pool = self._spares | self._pool(max(size, _SMALLEST_POOL), key_of("pool", seed))
        chosen = [
            pool[kinds][:, self._picks(key_of("pairs", seed, nth), count, pool[kinds].shape[1])]
            for nth, kinds in enumerate(self.type_pairs)
        ]
        centres, contexts = torch.stack(chosen, 1).long()
        return torch.stack([centres, contexts, self.negatives(contexts, seed)])

    def _pool(self, size: int, key: int) -> dict[tuple[str, str], Tensor]:
        """About `size` window pairs, by their types. A node is never its own context."""
        walker, types = self.walker, self.walker.types
        count = 1 + size // (2 * self.length * min(self.window, self.length))
        starts = self._starts[self._picks(key, count, len(self._starts))]
        pairs = window_pairs(random_walks(walker, starts, self.length, key), self.window)
        centres, contexts = walker.type_of(pairs)
        kinds = (centres * len(types) + contexts).masked_fill_(pairs[0] == pairs[1], len(types) ** 2)
        ptr, order = group_by(kinds, len(types) ** 2 + 1)
        *groups, _ = pairs.gather(1, order.long().expand(2, -1)).split(ptr.diff().tolist(), 1)
        return {(types[at // len(types)], types[at % len(types)]): own for at, own in enumerate(groups) if own.numel()}

    def _picks(self, key: int, count: int, among: int) -> Tensor:
        return below(draws(key, count, self.walker.device), among)
