"""Some relations of a HANConv, run as one block-diagonal graph."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from hetkern.graph.hetero import Relation
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.plain.semantic_attention import Scorer
from hetkern.ops.semantic_attention import semantic_attention
from hetkern.pyg.conversion import Request


class Block(NamedTuple):
    """How the relations into one or more node types lie in stacked tensors."""

    relations: tuple[Relation, ...]  # those into one type stand together
    kinds: tuple[str, ...]  # the destination types
    tables: tuple[str, ...]  # the types at either end
    wiring: Wiring
    groups: tuple[Group, ...]

    @staticmethod
    def of(incoming: Mapping[str, Sequence[Relation]], counts: Mapping[str, int]) -> "Block":
        relations = [relation for own in incoming.values() for relation in own]
        tables = list(dict.fromkeys([src for src, _, _ in relations] + list(incoming)))
        wiring = Wiring(
            tuple([counts[table] for table in tables]),
            tuple([tables.index(src) for src, _, _ in relations]),
            tuple([tables.index(dst) for _, _, dst in relations]),
            tuple([counts[dst] for _, _, dst in relations]),
        )
        groups = [Group(len(own), counts[kind]) for kind, own in incoming.items()]
        return Block(tuple(relations), tuple(incoming), tuple(tables), wiring, tuple(groups))

    def combine(self, messages: Tensor, weight: Tensor, bias: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Semantic attention: the types' embeddings, stacked, and the relations' weights, both in q's dtype."""
        scorer = Scorer(weight, bias, q.squeeze(0))
        out, beta = semantic_attention(messages.flatten(1).to(q.dtype), self.groups, scorer, activation="relu")
        return out.to(q.dtype), beta.to(q.dtype)


def by_destination(relations: Iterable[Relation]) -> dict[str, list[Relation]]:
    incoming: dict[str, list[Relation]] = {}
    for relation in relations:
        incoming.setdefault(relation[2], []).append(relation)
    return incoming


def request_for(blocks: Sequence[Block], flipped: bool, ordered: bool) -> Request:
    """For the graphs of the blocks' relations, in that order."""
    return Request(
        tuple([block.wiring.sizes[table] for block in blocks for table in block.wiring.sources]),
        tuple([count for block in blocks for count in block.wiring.num_dst]),
        tuple([len(block.relations) for block in blocks]),
        "\n".join(["/".join(relation) for block in blocks for relation in block.relations]),
        flipped=flipped,
        ordered=ordered,
    )


@functools.lru_cache(maxsize=64)
def plan(
    relations: tuple[Relation, ...], counts: tuple[tuple[str, int], ...], joined: bool, flipped: bool
) -> tuple[list[Block], Request]:
    """A block for each destination type, or if `joined` for each set of connected ones, and their request."""
    incoming = by_destination(relations)
    parts = _connected(incoming) if joined else [{kind: own} for kind, own in incoming.items()]
    blocks = [Block.of(part, dict(counts)) for part in parts]
    return blocks, request_for(blocks, flipped, ordered=False)


def _connected(incoming: Mapping[str, Sequence[Relation]]) -> Sequence[Mapping[str, Sequence[Relation]]]:
    """The destination types in parts that share no projection, and so may each have a backward pass of their own."""
    parts: list[set[str]] = []
    for kind, relations in incoming.items():
        ends = {kind, *(src for src, _, _ in relations)}
        parts = [part for part in parts if not part & ends] + [ends.union(*(part for part in parts if part & ends))]
    return [{kind: relations for kind, relations in incoming.items() if kind in part} for part in parts]
