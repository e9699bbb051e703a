"""The HetGNN paper's five evaluations, on its authors' academic graph."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hetkern.data.academic import CLASSES, PUBLISHED_IN, WRITES, Lists, Tasks
from hetkern.graph.hetero import HeteroGraph
from hetkern.training.hetgnn.links import HeldOut, link_logits, link_scores, recommendation_scores
from hetkern.training.hetgnn.logistic import fit_logistic
from hetkern.training.metrics import f1_scores, kmeans_scores

# From Zhang et al., KDD 2019, for the 2012 split. Their model also had each paper's title and abstract.
PUBLISHED = {
    "classification": {"macro_f1": 0.978},
    "clustering": {"nmi": 0.901, "ari": 0.932},
    "collaboration": {"balanced_accuracy": 0.701, "f1": 0.642},
    "citation": {"balanced_accuracy": 0.775, "f1": 0.757},
    "venues": {"recall@3": 0.606, "precision@3": 0.264},
    "new_authors": {"macro_f1": 0.962},
}


def with_test_period(graph: HeteroGraph, tasks: Tasks) -> HeteroGraph:
    """The graph in which new authors are embedded, by a model that has been trained without it."""
    edges = {relation: torch.cat([own, tasks.held_out[relation]], 1) for relation, own in graph.edges.items()}
    return dataclasses.replace(graph, edges=edges)


def academic_scores(
    graph: HeteroGraph, tasks: Tasks, embeddings: Mapping[str, Tensor], later_authors: Tensor, seed: int
) -> dict[str, dict[str, float]]:
    """Each task's scores. `later_authors` holds the authors' embeddings in `with_test_period`."""
    authors, venues = embeddings["author"], HeldOut(*(rows.T for rows in tasks.venues))
    labelled, new = torch.cat(tasks.classes).to(authors.device), _new_authors(graph, tasks).to(authors.device)
    seen = {
        kind: torch.zeros(graph.num_nodes[kind], dtype=torch.bool).index_fill_(0, ids, True)
        for kind, ids in zip(WRITES[::2], graph.edges[WRITES], strict=True)
    }
    train, test = (rows.to(authors.device) for rows in tasks.classes)

    def links(kind: str, rows: Lists) -> dict[str, float]:
        logits, labels = link_logits(authors, embeddings[kind], *rows), rows.test[:, 2]
        # Only negative rows name nodes that training never saw, which makes those rows easy.
        fair = seen["author"][rows.test[:, 0]] & seen[kind][rows.test[:, 1]]
        return link_scores(logits, labels) | {"auc_seen_nodes": link_scores(logits[fair], labels[fair])["auc"]}

    return {
        "classification": _classified(authors, train, test),
        "clustering": kmeans_scores(authors[labelled[:, 0]], labelled[:, 1], seed),
        "collaboration": links("author", tasks.collaborations),
        "citation": links("paper", tasks.citations),
        "venues": recommendation_scores(authors, embeddings["venue"], venues, 3),
        "new_authors": _classified(later_authors, train, new) if len(new) else {},
    }


def side_by_side(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """From the scores of each method, those of each task, with the paper's last."""
    return {task: {name: own[task] for name, own in {**scores, "published": PUBLISHED}.items()} for task in PUBLISHED}


def _classified(authors: Tensor, train: Tensor, test: Tensor) -> dict[str, float]:
    weight, bias = fit_logistic((authors[train[:, 0]], train[:, 1]), len(CLASSES))
    return f1_scores(torch.addmm(bias, authors[test[:, 0]], weight.T).argmax(1), test[:, 1])


def _new_authors(graph: HeteroGraph, tasks: Tasks) -> Tensor:
    """Rows of (author, class) for authors with no training paper.

    The folder has no labels for them, so they get theirs by its own rule: the area of the venue where they published
    most. A venue's area, if it has one, is read from the labelled authors.
    """
    earlier, later = _top_venues(graph, graph.edges), _top_venues(graph, tasks.held_out)
    votes = torch.zeros(graph.num_nodes["venue"], 1 + len(CLASSES), dtype=torch.int64)
    votes.index_put_((earlier[earlier >= 0], 1 + graph.y["author"][earlier >= 0]), torch.tensor(1), accumulate=True)
    authors = ((earlier < 0) & (later >= 0)).nonzero().flatten()
    rows = torch.stack([authors, votes.argmax(1)[later[authors]] - 1], 1)
    return rows[rows[:, 1] >= 0]


def _top_venues(graph: HeteroGraph, edges: Mapping[Any, Tensor]) -> Tensor:
    """Where each author has most papers; -1 for an author with none."""
    (authors, papers), (published, venues) = edges[WRITES], edges[PUBLISHED_IN]
    column = torch.zeros(graph.num_nodes["paper"], dtype=torch.int64).index_copy_(0, published, venues + 1)
    counts = torch.zeros(graph.num_nodes["author"], 1 + graph.num_nodes["venue"], dtype=torch.int64)
    return counts.index_put_((authors, column[papers]), (column[papers] > 0).long(), accumulate=True).argmax(1) - 1
