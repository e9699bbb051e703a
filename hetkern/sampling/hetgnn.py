"""HetGNN's mini-batches: skip-gram triples, or seeds with labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from hetkern.graph.fields import check_type
from hetkern.graph.indexing import whole_number
from hetkern.ops.plain.draws import key_of
from hetkern.sampling.checks import Device, Ids, device_or, typed_ids
from hetkern.sampling.features import Fetcher, check_features
from hetkern.sampling.loader import Loader, SeedLoader
from hetkern.sampling.table import NeighbourBlock, NeighbourTable
from hetkern.sampling.triples import TripleSampler

Content = Mapping[str, Sequence[Tensor]]
# Triples are drawn for many steps at once, about this many over all ranks.
_TRIPLES_A_ROUND = 1 << 17


class HetGNNBatch(NamedTuple):
    """One rank's share of a step. The first three fields are the arguments of `hetkern.nn.HetGNN`.

    Attributes:
        content: each type's items, with a row for each of its `nodes`.
        neighbours, centres, nodes: as in `NeighbourBlock`.
        triples: int64 [3, n] centre, context and negative, as rows of the embeddings of all types' centres, joined
            in order. None from a `HetGNNLoader`.
        seeds: the ids of the centres. None from a `SkipGramLoader`.
        total: the number of triples or seeds in this step on all ranks.
    """

    content: dict[str, list[Tensor]]
    neighbours: dict[str, dict[str, Tensor]]
    centres: dict[str, Tensor]
    nodes: dict[str, Tensor]
    triples: Tensor | None
    seeds: dict[str, Tensor] | None
    total: int


class HetGNNLoader(SeedLoader[HetGNNBatch]):
    """Passes over the seeds in batches, for training with labels or for inference.

    Args:
        table: every node's neighbours.
        content: each type's items, dense or CSR. Those in host memory or in a memory map are fetched ahead.
        seeds: the ids of each type to pass over.
        batch_size: seeds in a step on one rank.
        device: where batches arrive; by default the table's.
        static: as in `NeighbourTable.block`.
    """

    def __init__(
        self,
        table: NeighbourTable,
        content: Content,
        seeds: Mapping[str, Ids],
        batch_size: int = 1024,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: Device = None,
        static: bool = False,
    ) -> None:
        super().__init__(batch_size, seed, rank, world_size, device_or(table.walker.device, device))
        self._set_seeds(typed_ids("seeds", seeds, table.walker.num_nodes, table.walker.device), shuffle)
        self.table, self.content, self.static = table, _checked(content, table), static

    def _start(self, epoch: int, step: int, fetcher: Fetcher) -> Callable[[], HetGNNBatch]:
        seeds, total = self._seeds(epoch, step)
        block = self.table.block_checked(seeds, self.static)
        return _with_content(block, self.content, self.static, fetcher, None, seeds, total)


class SkipGramLoader(Loader[HetGNNBatch]):
    """Batches of skip-gram triples, equally many for each pair of types.

    Args:
        table, content, device: as in `HetGNNLoader`.
        batch_size: triples for each pair of types in a step on one rank.
        steps: in an epoch; by default enough for as many triples as the graph has nodes.
        length, window, power: of the walks, the pairs and the negatives, as in `TripleSampler`.
        static: keeps every shape the same from step to step, and then embeds a repeated centre again. The default
            is True on a GPU.
    """

    def __init__(
        self,
        table: NeighbourTable,
        content: Content,
        batch_size: int = 200,
        steps: int | None = None,
        *,
        length: int = 30,
        window: int = 5,
        power: float = 0.75,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        device: Device = None,
        static: bool | None = None,
    ) -> None:
        walker = table.walker
        super().__init__(batch_size, seed, rank, world_size, device_or(walker.device, device))
        self.table, self.content = table, _checked(content, table)
        self.static = self.device.type == "cuda" if static is None else static
        self.sampler = TripleSampler(walker, length, window, power, self.seed)
        self._total = len(self.sampler.type_pairs) * self.batch_size * self.world_size
        self.steps = -(-walker.size // self._total) if steps is None else whole_number("steps", steps, 1)
        self._round: tuple[int, Tensor] | None = None
        # Each place in a step's triples always holds the same type, so one order groups them by type.
        centres, contexts = zip(*(map(walker.types.index, pair) for pair in self.sampler.type_pairs), strict=True)
        kinds = torch.tensor([*centres, *contexts, *contexts]).repeat_interleave(self.batch_size)
        self._counts = {walker.types[at]: count for at, count in enumerate(kinds.bincount().tolist()) if count}
        self._by_type = kinds.argsort(stable=True).to(walker.device)
        self._triples = self._by_type.argsort().view(3, -1)

    def _start(self, epoch: int, step: int, fetcher: Fetcher) -> Callable[[], HetGNNBatch]:
        walker, drawn = self.table.walker, self._drawn(epoch * self.steps + step)
        if self.static:
            nodes, triples, counts = drawn.index_select(0, self._by_type), self._triples, list(self._counts.values())
        else:
            nodes, triples = drawn.view(3, -1).unique(return_inverse=True)
            counts = [count for count in walker.type_of(nodes).bincount().tolist() if count]
        parts = zip(self._counts, nodes.split(counts), strict=True)
        block = self.table.block_checked({kind: ids - walker.first[kind] for kind, ids in parts}, self.static)
        return _with_content(block, self.content, self.static, fetcher, triples, None, self._total)

    def _drawn(self, step: int) -> Tensor:
        """[3 * type pairs * batch_size]: this rank's triples at a step that is counted over all epochs."""
        steps = max(1, _TRIPLES_A_ROUND // self._total)
        nth, within = divmod(step, steps)
        if self._round is None or self._round[0] != nth:
            drawn = self.sampler(steps * self.world_size * self.batch_size, key_of("round", self.seed, nth))
            own = drawn.view(-1, steps, self.world_size, self.batch_size)[:, :, self.rank]
            self._round = nth, own.transpose(0, 1).flatten(1)
        return self._round[1][within]


def _checked(content: Content, table: NeighbourTable) -> dict[str, list[Tensor]]:
    for kind, items in content.items():
        check_type("content", kind, table.walker.num_nodes)
        if not isinstance(items, Sequence):
            raise TypeError(f"content[{kind!r}] must be a list of tensors, got {type(items).__name__}")
        for nth, item in enumerate(items):
            check_features(f"content[{kind!r}][{nth}]", item, table.walker.num_nodes[kind])
    return {kind: list(items) for kind, items in content.items()}


def _with_content(
    block: NeighbourBlock,
    content: Content,
    static: bool,
    fetcher: Fetcher,
    triples: Tensor | None,
    seeds: dict[str, Tensor] | None,
    total: int,
) -> Callable[[], HetGNNBatch]:
    rows = {}
    for kind, items in content.items():
        ids = block.nodes[kind]
        # A static block that has as many nodes as their type lists them all, in order.
        rows[kind] = [fetcher.start(item, ids, is_all=static and len(ids) == item.shape[0]) for item in items]
    structure = block.neighbours, block.centres, block.nodes, triples, seeds
    if next(iter(block.nodes.values())).device != fetcher.device:
        structure = tree_map(lambda ids: ids if ids is None else ids.to(fetcher.device), structure)
    return lambda: HetGNNBatch({kind: [item() for item in items] for kind, items in rows.items()}, *structure, total)
