"""What the loaders share: epochs, ranks, the order of seeds, and fetching ahead."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from hetkern.graph.indexing import whole_number
from hetkern.ops.plain.draws import draws, key_of
from hetkern.sampling.features import Fetcher

_STEPS_AHEAD = 2


class Loader[Batch](IterableDataset[Batch]):
    """An iterable of batches, each of which is a pure function of (seed, epoch, rank, step).

    Each pass is the next epoch, unless `set_epoch` says otherwise. Every rank has the same number of steps, and
    `world_size` ranks together draw what one process draws with `world_size` times the batch size.
    """

    steps: int

    def __init__(self, batch_size: int, seed: int, rank: int, world_size: int, device: torch.device) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.world_size = whole_number("world_size", world_size, 1)
        self.rank = whole_number("rank", rank, 0, world_size - 1)
        self.seed, self.device = key_of("loader", seed), device
        self._next = 0, 0

    def __len__(self) -> int:
        return self.steps

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Makes the next pass this epoch, from step `start` on."""
        self._next = whole_number("epoch", epoch, 0), whole_number("start", start, 0, len(self))

    def batch(self, epoch: int, step: int) -> Batch:
        """The batch of any step."""
        epoch, step = whole_number("epoch", epoch, 0), whole_number("step", step, 0, len(self) - 1)
        return self._start(epoch, step, Fetcher(self.device))()

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:  # each worker would repeat every batch, and no epoch would advance
            raise ValueError("hetkern's loaders use threads of their own; give the DataLoader num_workers=0")
        (epoch, start), self._next = self._next, (self._next[0] + 1, 0)
        return self._batches(epoch, start)

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        with ThreadPoolExecutor(1, "hetkern-features") as pool:
            fetcher = Fetcher(self.device, pool)
            started: collections.deque[Callable[[], Batch]] = collections.deque()
            for step in range(start, len(self)):
                started.append(self._start(epoch, step, fetcher))
                if len(started) > _STEPS_AHEAD:
                    yield started.popleft()()
            while started:
                yield started.popleft()()

    def _start(self, epoch: int, step: int, fetcher: Fetcher) -> Callable[[], Batch]:
        """Samples a batch and starts to fetch its features. The call returned finishes it."""
        raise NotImplementedError


class SeedLoader[Batch](Loader[Batch]):
    """A loader whose epoch is one pass over some nodes, the seeds."""

    def _set_seeds(self, seeds: dict[str, Tensor], shuffle: bool) -> None:
        self._types, self._ids, self._shuffle = list(seeds), torch.cat(list(seeds.values())), shuffle
        self._bounds = self._ids.new_tensor([len(ids) for ids in seeds.values()]).cumsum(0)
        self._order: tuple[int, Tensor] | None = None
        self.steps = -(-len(self._ids) // (self.batch_size * self.world_size))

    def _seeds(self, epoch: int, step: int) -> tuple[dict[str, Tensor], int]:
        """This rank's seeds of each type, and the number that all ranks have together."""
        size = self.batch_size * self.world_size
        places = self._places(epoch)[step * size : (step + 1) * size]
        own = places.tensor_split(self.world_size)[self.rank]
        ids = self._ids.index_select(0, own)
        if len(self._types) == 1:
            return {self._types[0]: ids}, len(places)
        kinds = torch.bucketize(own, self._bounds, right=True)
        return {kind: ids[kinds == nth] for nth, kind in enumerate(self._types)}, len(places)

    def _places(self, epoch: int) -> Tensor:
        if self._order is None or self._order[0] != epoch:
            count, device = len(self._ids), self._ids.device
            if self._shuffle:  # unlike randperm, the same on every device
                self._order = epoch, draws(key_of("shuffle", self.seed, epoch), count, device).argsort()
            else:
                self._order = epoch, torch.arange(count, device=device)
        return self._order[1]
