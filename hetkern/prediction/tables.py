"""Predictions and embeddings as data frames, with a row for each node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hetkern.data.files import notice
from hetkern.graph.hetero import HeteroGraph
from hetkern.prediction.applied import Report
from hetkern.prediction.classes import SETS, Classes
from hetkern.prediction.opening import DataLike, RunLike, apply, check_embedded, open_run
from hetkern.training import metrics

_LOGITS_AT_ONCE = 1 << 20


class Predictions(NamedTuple):
    """What `predict` returns.

    Attributes:
        table: id, predicted, confidence, label and split of each node, in the graph's order.
        scores: for each of "train", "val", "test" and "new" that has labelled nodes, their count and F1.
    """

    table: pd.DataFrame
    scores: dict[str, dict[str, float]]


@torch.no_grad()
def predict(
    run: RunLike,
    data: DataLike = None,
    *,
    probabilities: bool = False,
    device: str | None = None,
    mmap: bool = False,
    report: Report = None,
) -> Predictions:
    """Classifies every node of the type that a run was trained on.

    Args:
        run: a run's folder, or what `load_run` made of it.
        data: a graph, or anything that `hetkern.load` reads; it may have new nodes. Without it, the nodes of training
            are classified from their stored embeddings.
        probabilities: adds a column "p(CLASS)" for each class.
        device: "cpu", "cuda" or "cuda:N"; by default a GPU where there is one.
        mmap: leaves the features of an uncompressed .npz file on disk.
        report: takes lines of progress where a meta-path is so large that it is built in pieces.
    """
    run = open_run(run)
    applied = None if data is None else apply(run, data, device, mmap, report)
    graph = applied.graph if applied else run.nodes
    classes = Classes(run, graph)
    if classes.absent:
        notice(
            "the graph lacks %d of the run's %s nodes, so they are no one's neighbours", classes.absent, classes.kind
        )
    embeddings = (applied.embed([classes.kind]) if applied else run.embeddings)[classes.kind]
    answers, confidences, kept = [], [], []
    for chunk in embeddings.split(1 + _LOGITS_AT_ONCE // len(classes.names)):
        logits = run.classify(chunk)
        p = classes.probabilities(logits)
        answers.append(metrics.predict(logits, classes.multi_label))
        confidences.append(torch.maximum(p, 1 - p).prod(1) if classes.multi_label else p.amax(1))
        kept += [p] if probabilities else []
    predicted = torch.cat(answers)
    columns = {
        "id": graph.node_names(classes.kind),
        "predicted": classes.spelt(predicted),
        "confidence": torch.cat(confidences).numpy(),
        "label": classes.spelt(classes.y),
        "split": np.array(SETS, dtype=object)[classes.sets.numpy()],
    }
    table = _frame(columns, kept, [f"p({name})" for name in classes.names])
    return Predictions(table, _scores(classes, predicted))


@torch.no_grad()
def embed(
    run: RunLike,
    data: DataLike = None,
    *,
    types: Sequence[str] = (),
    device: str | None = None,
    mmap: bool = False,
    report: Report = None,
) -> pd.DataFrame:
    """The type, id and embedding (z0, z1, ...) of every node of these `types`; by default all that the run embeds.

    The other arguments are those of `predict`.
    """
    run, types = open_run(run), [types] if isinstance(types, str) else types
    check_embedded(run, types)
    applied = None if data is None else apply(run, data, device, mmap, report)
    graph = applied.graph if applied else run.nodes
    kinds = _present(graph, list(dict.fromkeys(types or run.embeddings)))
    embeddings = applied.embed(kinds) if applied else run.embeddings
    columns = {
        "type": np.array(kinds, dtype=object).repeat([graph.num_nodes[kind] for kind in kinds]),
        "id": np.concatenate([graph.node_names(kind) for kind in kinds]),
    }
    blocks = [embeddings[kind] for kind in kinds]
    return _frame(columns, blocks, [f"z{nth}" for nth in range(blocks[0].shape[1])])


def _present(graph: HeteroGraph, kinds: list[str]) -> list[str]:
    if present := [kind for kind, count in graph.num_nodes.items() if count and kind in kinds]:
        return present
    raise ValueError(f"the graph has no nodes of the types {kinds}; it has {list(graph.num_nodes)}")


def _frame(columns: dict[str, np.ndarray], blocks: list[Tensor], names: list[str]) -> pd.DataFrame:
    """These columns, and then those of a matrix that comes as blocks of rows."""
    if not blocks:
        return pd.DataFrame(columns)
    # Files are written a column at a time, so each column is made contiguous, in pieces that fit the cache.
    matrix = torch.cat([rows.T for block in blocks for rows in block.split(1024)], 1).numpy()
    return pd.DataFrame(columns | dict(zip(names, matrix, strict=True)), copy=False)


def _scores(classes: Classes, predicted: Tensor) -> dict[str, dict[str, float]]:
    chosen = {name: (classes.sets == nth) & classes.labelled() for nth, name in enumerate(SETS) if name}
    return {
        name: {"nodes": int(rows.sum()), **metrics.f1_scores(predicted[rows], classes.y[rows])}
        for name, rows in chosen.items()
        if rows.any()
    }
