"""Some relations of a HANConv, run as one block-diagonal graph."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import Relation
from hetkern.ops.attention import Attention
from hetkern.ops.path_scores import path_scores
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.plain.semantic_attention import Scorer
from hetkern.ops.scoring import draw_seed
from hetkern.ops.semantic_attention import semantic_attention
from hetkern.pyg.replay import run_replayed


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

    def feeds(self) -> list[set[int]]:
        """Which of `kinds` depend on each table, then on each source vector, then on each destination vector."""
        by_table: dict[str, set[int]] = {table: set() for table in self.tables}
        by_relation = [{self.kinds.index(dst)} for _, _, dst in self.relations]
        for (src, _, dst), fed in zip(self.relations, by_relation, strict=True):
            by_table[src] |= fed
            by_table[dst] |= fed
        return [*by_table.values(), *by_relation, *by_relation]

    def combine(self, messages: Tensor, weight: Tensor, bias: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Semantic attention: the types' embeddings, stacked, and the relations' weights, both in q's dtype."""
        scorer = Scorer(weight, bias, q.squeeze(0))
        out, beta = semantic_attention(messages.flatten(1).to(q.dtype), self.groups, scorer, activation="relu")
        return out.to(q.dtype), beta.to(q.dtype)

    def embed(
        self, adjacency: Adjacency, slope: float, dropout: float, caller: int, inputs: Sequence[Tensor]
    ) -> Tensor:
        """The embeddings alone, outside torch.compile, from (h, att_src, att_dst, weight, bias, q)."""
        step, key = partial(self._embed, adjacency, slope, dropout), (caller, self.wiring, self.groups, slope, dropout)
        return run_replayed(step, key, adjacency, draw_seed(adjacency.device) if dropout else None, inputs)

    def _embed(
        self, adjacency: Adjacency, slope: float, dropout: float, seed: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        h, att_src, att_dst, *scorer = inputs
        messages = Attention.apply(adjacency, *path_scores(h, att_src, att_dst, self.wiring), slope, dropout, seed)
        return self.combine(messages, *scorer)[0]


def connected(incoming: Mapping[str, Sequence[Relation]]) -> list[dict[str, Sequence[Relation]]]:
    """The destination types in parts that share no projection, and so may each have a backward pass of their own."""
    parts: list[set[str]] = []
    for kind, relations in incoming.items():
        ends = {kind, *(src for src, _, _ in relations)}
        parts = [part for part in parts if not part & ends] + [ends.union(*(part for part in parts if part & ends))]
    return [{kind: relations for kind, relations in incoming.items() if kind in part} for part in parts]
