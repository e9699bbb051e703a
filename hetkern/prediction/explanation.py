"""What carried the weight in one node's embedding."""

import difflib
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from hetkern.graph.hetero import HeteroGraph
from hetkern.prediction.applied import Part
from hetkern.prediction.classes import SETS, Classes
from hetkern.prediction.opening import DataLike, RunLike, apply, check_embedded, open_run
from hetkern.training.metrics import predict

_MOST_COMPARED = 20_000  # names of each type, for the hint about an unknown node


class Explanation(NamedTuple):
    """What `explain` returns.

    Attributes:
        kind, id: the node.
        predicted, label, split: as in the table of `predict`; empty where the run does not classify the node's type.
        probabilities: of each class, the largest first.
        parts: the part, weight and number of neighbours of each meta-path (HAN) or node type (HetGNN), the heaviest
            first. The weights sum to 1.
        neighbours: the part, type, id, weight and label of each neighbour, the most important of a part first. For HAN
            the weight is its share of the part, as a mean over heads. HetGNN reads a type's neighbours together, so
            it gives them no weight, and the most visited comes first.
    """

    kind: str
    id: str
    predicted: str
    label: str
    split: str
    probabilities: dict[str, float]
    parts: pd.DataFrame
    neighbours: pd.DataFrame


@torch.no_grad()
def explain(
    run: RunLike,
    node: str | int,
    data: DataLike = None,
    *,
    kind: str | None = None,
    device: str | None = None,
    mmap: bool = False,
) -> Explanation:
    """The meta-paths or types, and the neighbours, that a run's last layer weighs for one node.

    Args:
        node: its id, or its number where its type has no ids.
        data: as in `predict`, but by default the training data is read again, since a run holds no edges.
        kind: its type; by default the run's target type, or else the one type that has such a node.
    """
    run = open_run(run)
    kinds = list(run.embeddings) if kind is None else [kind]
    check_embedded(run, kinds)
    applied, labels = apply(run, data, device, mmap), run.labels
    graph, target = applied.graph, labels.target if labels else None
    kind, row = _find(graph, str(node), kinds, target)
    embedding, parts = applied.explain(kind, row)
    parts.sort(key=lambda part: -part.weight)
    classes = Classes(run, graph) if target and graph.num_nodes.get(target) else None
    predicted, label, split, probabilities = "", "", "", {}
    if classes and kind == target:
        logits = run.classify(embedding)
        predicted, label = classes.spelt(torch.cat([predict(logits, classes.multi_label), classes.y[[row]]]))
        split, p = SETS[classes.sets[row]], classes.probabilities(logits)[0].tolist()
        probabilities = dict(sorted(zip(classes.names, p, strict=True), key=lambda pair: -pair[1]))
    summary = [(part.name, part.weight, len(part.neighbours)) for part in parts]
    return Explanation(
        *(kind, _names(graph, kind, np.array([row]))[0], predicted, label, split, probabilities),
        parts=pd.DataFrame(summary, columns=["part", "weight", "neighbours"]),
        neighbours=pd.concat([_neighbours(graph, part, classes) for part in parts], ignore_index=True),
    )


def _find(graph: HeteroGraph, name: str, kinds: Sequence[str], target: str | None) -> tuple[str, int]:
    """The type and the row of a node. The readers trim and compose names, so a name is also tried in that form."""
    for spelling in name, unicodedata.normalize("NFC", name.strip()):
        found = {kind: row for kind in kinds if (row := _row(graph, kind, spelling)) is not None}
        if target in found:
            return target, found[target]
        if len(found) > 1:
            raise ValueError(f"the types {list(found)} each have a node {name!r}; choose one with --type")
        if found:
            return found.popitem()
    if others := [kind for kind in graph.ids if _row(graph, kind, name) is not None]:
        raise ValueError(f"{name!r} is of type {others[0]!r}, not {' or '.join(map(repr, kinds))}")
    names = {own.lower(): own for kind in kinds for own in graph.ids.get(kind, [])[:_MOST_COMPARED]}
    # A spreadsheet shows the id 007 as 7.
    padded = [own for own in names if own.lstrip("0") == name]
    close = padded or difflib.get_close_matches(name[:100].lower(), names, 1, 0.8)
    hint = f"; did you mean {names[close[0]]!r}?" if close else "" if names else "; nodes without ids count from 0"
    raise ValueError(f"there is no {' or '.join(kinds)} {name!r}{hint}")


def _row(graph: HeteroGraph, kind: str, name: str) -> int | None:
    if kind in graph.ids:
        return next(iter(np.flatnonzero(graph.ids[kind] == name).tolist()), None)
    return int(name) if name.isdecimal() and int(name) < graph.num_nodes.get(kind, 0) else None


def _names(graph: HeteroGraph, kind: str, rows: np.ndarray) -> list[str]:
    return graph.ids[kind][rows].tolist() if kind in graph.ids else list(map(str, rows))


def _neighbours(graph: HeteroGraph, part: Part, classes: Classes | None) -> pd.DataFrame:
    columns = {
        "part": part.name,
        "type": part.kind,
        "id": pd.array(_names(graph, part.kind, part.neighbours.numpy()), dtype=str),
        "weight": np.nan if part.shares is None else part.shares.numpy(),
        "label": classes.spelt(classes.y[part.neighbours]) if classes and classes.kind == part.kind else "",
    }
    return pd.DataFrame(columns)
