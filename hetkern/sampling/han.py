"""HAN's mini-batches."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from hetkern.graph.fields import check_type
from hetkern.ops.plain.draws import key_of
from hetkern.sampling.checks import Device, Ids, device_or, typed_ids
from hetkern.sampling.features import Fetcher, check_features
from hetkern.sampling.loader import SeedLoader
from hetkern.sampling.metapath import Block, MetapathSampler


class HANBatch(NamedTuple):
    """One rank's share of a step.

    Attributes:
        blocks: one for each layer, the input layer first.
        x: the features of `blocks[0].nodes`, for the types that have them.
        seeds: the ids of the last block's destinations. In an epoch's last step a rank may have none.
        total: the number of seeds in this step on all ranks.
    """

    blocks: list[Block]
    x: dict[str, Tensor]
    seeds: dict[str, Tensor]
    total: int


class HANLoader(SeedLoader[HANBatch]):
    """Passes over the seeds in batches, each with newly sampled neighbours and their features.

    Args:
        sampler: draws the blocks, on its own device.
        seeds: the ids of each type to pass over.
        batch_size: seeds in a step on one rank.
        x: each type's features, dense or CSR. Those in host memory or in a memory map are fetched ahead.
        device: where batches arrive; by default the sampler's.
        static: pads the sources to the most that a batch can have, so that shapes repeat, nothing waits for the GPU,
            and the step can be captured in a CUDA graph. The results are the same. It takes one layer.
    """

    def __init__(
        self,
        sampler: MetapathSampler,
        seeds: Mapping[str, Ids],
        batch_size: int = 4096,
        x: Mapping[str, Tensor] | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: Device = None,
        static: bool = False,
    ) -> None:
        if static and len(sampler.fanouts) > 1:  # padding would enter an inner layer's semantic mean
            raise ValueError(f"static batches take one layer, got a sampler of {len(sampler.fanouts)}")
        super().__init__(batch_size, seed, rank, world_size, device_or(sampler.device, device))
        self._set_seeds(typed_ids("seeds", seeds, sampler.num_nodes, sampler.device), shuffle)
        self.sampler, self.x, self.static = sampler, dict(x or {}), static
        for kind, features in self.x.items():
            check_type("x", kind, sampler.num_nodes)
            check_features(f"x[{kind!r}]", features, sampler.num_nodes[kind])

    def _start(self, epoch: int, step: int, fetcher: Fetcher) -> Callable[[], HANBatch]:
        seeds, total = self._seeds(epoch, step)
        blocks = self.sampler.sample_checked(seeds, key_of("blocks", self.seed, epoch, step), self.static)
        rows = {kind: fetcher.start(self.x[kind], ids) for kind, ids in blocks[0].nodes.items() if kind in self.x}
        if self.device != self.sampler.device:
            blocks = [block.to(self.device) for block in blocks]
            seeds = {kind: ids.to(self.device) for kind, ids in seeds.items()}
        return lambda: HANBatch(blocks, {kind: fetched() for kind, fetched in rows.items()}, seeds, total)
