"""The pictures of a run. They are drawn from seeded samples, so their cost does not grow with the graph."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hetkern.reports.confusion import draw_confusion, draw_label_errors
from hetkern.reports.course import draw_curves, draw_path_weights, draw_type_weights
from hetkern.reports.embedding_map import draw_map
from hetkern.training.labels import Labels
from hetkern.training.metrics import predict
from hetkern.training.run import CONFUSION, CURVES, MAP, WEIGHTS, Run

Drawing = Callable[[Path], None]
_MOST_POINTS, _MOST_CLASSIFIED, _MOST_LOGITS = 3000, 50_000, 1 << 24


def drawings(run: Run) -> dict[str, Drawing]:
    """For each file that the run has something for, what draws it."""
    labels, metrics = run.labels, run.metrics
    found: dict[str, Drawing] = {CURVES: partial(draw_curves, run.history, metrics["training"]["kept_epoch"])}
    if "semantic_weights" in metrics:
        found[WEIGHTS] = partial(draw_path_weights, metrics["semantic_weights"])
    if "type_weights" in metrics:
        found[WEIGHTS] = partial(draw_type_weights, metrics["type_weights"])
    if labels:
        found |= {CONFUSION: partial(_confusion, run, labels), MAP: partial(_map_by_class, run, labels)}
    elif run.embeddings:
        found[MAP] = partial(_map_by_type, run)
    return found


def _confusion(run: Run, labels: Labels, path: Path) -> None:
    names, (train, val, test) = run.nodes.class_names(labels.target), labels.split
    part, every = next(pair for pair in (("test", test), ("validation", val), ("training", train)) if len(pair[1]))
    rows = every[_sample(len(every), min(_MOST_CLASSIFIED, 1 + _MOST_LOGITS // len(names)))]
    y, title = labels.y[rows], f"{_some(len(rows), len(every))} {part} nodes"
    predicted = predict(run.classify(run.embeddings[labels.target][rows]), y.dim() == 2).cpu()
    (draw_confusion if y.dim() == 1 else draw_label_errors)(predicted.numpy(), y.numpy(), names, title, path)


def _map_by_class(run: Run, labels: Labels, path: Path) -> None:
    every, names = run.nodes.labelled(labels.target).nonzero().flatten(), run.nodes.class_names(labels.target)
    rows = every[_sample(len(every), _MOST_POINTS)]
    groups = labels.y[rows].numpy()
    if groups.ndim == 2:
        sets, groups = np.unique(groups, axis=0, return_inverse=True)
        names = [" + ".join(names[nth] for nth in np.flatnonzero(own)) or "no class" for own in sets]
    title = f"{_some(len(rows), len(every))} labelled nodes, by class"
    draw_map(run.embeddings[labels.target][rows].cpu(), groups.ravel(), names, title, path)


def _map_by_type(run: Run, path: Path) -> None:
    """Every type gets as many points, so that a rare one shows."""
    parts = [z[_sample(len(z), _MOST_POINTS // len(run.embeddings))].cpu() for z in run.embeddings.values()]
    groups = np.arange(len(parts)).repeat([len(part) for part in parts])
    title = f"{_some(len(groups), sum(map(len, run.embeddings.values())))} nodes, by type"
    draw_map(torch.cat(parts), groups, list(run.embeddings), title, path)


def _sample(count: int, most: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _some(count: int, of: int) -> str:
    return f"{of:,}" if count == of else f"{count:,} of {of:,}"
