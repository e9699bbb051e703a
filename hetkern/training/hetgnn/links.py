"""Keeps test edges out of training, and scores embeddings by how well they foretell them."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph, Relation
from hetkern.graph.indexing import pair_keys
from hetkern.training.hetgnn.logistic import fit_logistic
from hetkern.training.metrics import f1_scores

_HELD_OUT_SUFFIXES = ("_test", "_val", "_valid")
_MOST_PAIRS, _MOST_RANKED, _SCORES_AT_ONCE = 100_000, 5000, 1 << 24


class HeldOut(NamedTuple):
    """A relation's edges [2, edges] that training saw, and those that it did not."""

    train: Tensor
    test: Tensor


def split_edges(
    graph: HeteroGraph, hold_out: Sequence[str] = (), seed: int = 0
) -> tuple[HeteroGraph, dict[Relation, HeldOut]]:
    """The graph to train on, and what was kept from it.

    A relation named as another with "_test", "_val" or "_valid" added, or in place of "_train", is left out whole. So
    is a seeded tenth of each relation in `hold_out`. Their pairs also leave every other relation, in both directions.
    """
    tests, edges = {}, dict(graph.edges)
    for source, name, end in graph.edges:
        for stem, suffix in itertools.product((name, name.removesuffix("_train")), _HELD_OUT_SUFFIXES):
            if (test := (source, stem + suffix, end)) in edges:
                tests[test] = (source, name, end), edges.pop(test)
    for relation in dict.fromkeys(_relation(name, list(edges)) for name in hold_out):
        order = torch.randperm(edges[relation].shape[1], generator=torch.Generator().manual_seed(seed))
        tests[relation] = relation, edges[relation][:, order[: len(order) // 10]]
    for (source, _, end), (_, pairs) in tests.items():
        for relation in edges:
            for ends, keys in ((source, end), pair_keys(*pairs)), ((end, source), pair_keys(*pairs.flip(0))):
                if relation[::2] == ends:
                    edges[relation] = edges[relation][:, ~torch.isin(pair_keys(*edges[relation]), keys)]
    held = {name: HeldOut(edges[relation], pairs) for name, (relation, pairs) in tests.items() if relation in edges}
    return dataclasses.replace(graph, edges=edges) if tests else graph, held


def held_out_key(relation: Relation) -> str:
    """The name of a relation's held-out pairs among a run's extras."""
    return f"held_out.{'/'.join(relation)}"


def held_out_scores(sources: Tensor, ends: Tensor, held: HeldOut, same_type: bool, seed: int) -> dict[str, float]:
    """Link prediction against pairs with another end drawn uniformly, and recommendation of the top 10."""
    generator, linked = torch.Generator().manual_seed(seed), pair_keys(*torch.cat(held, 1))

    def examples(edges: Tensor) -> Tensor:
        true = edges[:, torch.randperm(edges.shape[1], generator=generator)[:_MOST_PAIRS]]
        false = torch.stack([true[0], torch.randint(len(ends), true[0].shape, generator=generator)])
        false = false[:, ~torch.isin(pair_keys(*false), linked)]
        return torch.cat([torch.nn.functional.pad(x.T, (0, 1), value=label) for label, x in enumerate([false, true])])

    train, test = map(examples, held)
    if any(len(rows[:, 2].unique()) < 2 for rows in (train, test)):
        return {}
    known = held.train
    if same_type:
        known = torch.cat([known, known.flip(0), torch.arange(len(ends)).expand(2, -1)], 1)
    links = link_scores(link_logits(sources, ends, train, test), test[:, 2])
    return links | recommendation_scores(sources, ends, HeldOut(known, held.test), 10)


def link_logits(sources: Tensor, ends: Tensor, train: Tensor, test: Tensor) -> Tensor:
    """For rows of (source, end, 1 or 0): a logistic regression's logits, from the two embeddings' product."""

    def products(rows: Tensor) -> Tensor:
        return sources[rows[:, 0]].mul_(ends[rows[:, 1]])

    weight, bias = fit_logistic((products(train), train[:, 2:].to(sources.device)), 1)
    return (products(test) @ weight[0] + bias).cpu()


def link_scores(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The paper's "AUC" is of hard predictions, which makes it the balanced accuracy. "auc" is the true one."""
    from sklearn.metrics import roc_auc_score

    predicted = (logits > 0).long()
    return {
        "balanced_accuracy": float(roc_auc_score(labels, predicted)),
        "f1": f1_scores(predicted[:, None], labels[:, None])["micro_f1"],
        "auc": float(roc_auc_score(labels, logits)),
    }


def recommendation_scores(sources: Tensor, ends: Tensor, held: HeldOut, k: int) -> dict[str, float]:
    """The mean recall and precision of each source's top k ends by inner product, less those it had in training."""
    asking, wanted = held.test[0].unique(return_counts=True)
    chosen = torch.randperm(len(asking), generator=torch.Generator().manual_seed(0))[:_MOST_RANKED].sort().values
    asking, wanted, found = asking[chosen], wanted[chosen], []
    known = held.train[:, torch.isin(held.train[0], asking)]
    for rows in asking.split(1 + _SCORES_AT_ONCE // len(ends)):
        scores, seen = sources[rows] @ ends.T, known[:, (known[0] >= rows[0]) & (known[0] <= rows[-1])]
        scores[torch.searchsorted(rows, seen[0]), seen[1]] = -torch.inf
        found.append(scores.topk(min(k, len(ends))).indices.cpu())
    top = torch.cat(found)
    hits = torch.isin(pair_keys(asking[:, None], top), pair_keys(*held.test)).sum(1).double()
    return {f"recall@{k}": float((hits / wanted).mean()), f"precision@{k}": float(hits.mean()) / k}


def link_metrics(embeddings: Mapping[str, Tensor], held: Mapping[Relation, HeldOut], seed: int) -> dict[str, dict]:
    return {
        f"{source}/{name}/{end}": held_out_scores(embeddings[source], embeddings[end], edges, source == end, seed)
        for (source, name, end), edges in held.items()
    }


def _relation(name: str, relations: list[Relation]) -> Relation:
    matches = [relation for relation in relations if name in (relation[1], "/".join(relation))]
    if len(matches) != 1:
        known = ", ".join(map("/".join, matches or relations))
        raise ValueError(f"the relation to hold out must be one of {known}, got {name!r}")
    return matches[0]
