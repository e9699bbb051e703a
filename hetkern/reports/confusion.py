"""Which classes a classifier gets wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hetkern.reports.figures import COLOURS, GREY, picture, shaded_grid
from hetkern.reports.names import legible

MOST_CLASSES = 12


def draw_confusion(predicted: np.ndarray, y: np.ndarray, names: Sequence[str], nodes: str, path: Path) -> None:
    """Counts, shaded by their share of the row. Past `MOST_CLASSES`, the rarer classes share a row and a column."""
    shown = _commonest(np.bincount(y, minlength=len(names)))
    ticks = legible([names[nth] for nth in shown], shown)
    if others := len(names) - len(shown):
        ticks.append(f"{others:,} others")
    place = np.full(len(names), len(shown))
    place[shown] = range(len(shown))
    counts = np.bincount(place[y] * len(ticks) + place[predicted], minlength=len(ticks) ** 2).reshape(len(ticks), -1)
    totals, texts = counts.sum(1, keepdims=True).clip(1), np.where(counts, counts.astype(str), "")
    if others:  # this cell is on the diagonal, but one rare class taken for another is not right
        counts[-1, -1] = np.sum((predicted == y) & (place[y] == len(shown)))
        texts[-1, -1] = f"{counts[-1, -1]} of\n{texts[-1, -1] or 0}"
    with shaded_grid(path, counts / totals, texts, ticks, ticks) as axes:
        axes.set(xlabel="predicted", ylabel="label")
        axes.figure.suptitle(f"{nodes}: {np.mean(predicted == y):.1%} right")


def draw_label_errors(predicted: np.ndarray, y: np.ndarray, names: Sequence[str], nodes: str, path: Path) -> None:
    """With several labels a node, each class is a yes or no of its own. The arrays are [nodes, classes] of 0 and 1."""
    shown = _commonest(y.sum(0))
    said, true = predicted[:, shown] > 0, y[:, shown] > 0
    outcomes = {"found": said & true, "missed": true & ~said, "wrongly given": said & ~true}
    counts = np.array([outcome.sum(0) for outcome in outcomes.values()])
    f1 = 2 * counts[0] / (counts.sum(0) + counts[0]).clip(1)
    with picture(path, 7.5, 1.5 + 0.33 * len(shown)) as figure:
        axes, rows = figure.subplots(), range(len(shown))
        for name, own, end, colour in zip(
            outcomes, counts, counts.cumsum(0), (COLOURS[0], GREY, COLOURS[1]), strict=True
        ):
            bars = axes.barh(rows, own, 0.7, end - own, color=colour, label=name)
        axes.bar_label(bars, [f"F1 {score:.2f}" for score in f1], padding=3)
        axes.set_yticks(rows, legible([names[nth] for nth in shown], shown))
        axes.set(xlabel="nodes", xlim=(0, 1.18 * max(counts.sum(0).max(), 1)), ylim=(len(shown) - 0.5, -0.5))
        some = "" if len(shown) == len(names) else f": the {len(shown)} commonest of {len(names):,} classes"
        figure.suptitle(nodes + some)
        figure.legend(loc="outside lower center", ncols=3)


def _commonest(counts: np.ndarray) -> list[int]:
    """All classes in their own order, if they fit."""
    if len(counts) <= MOST_CLASSES + 1:
        return list(range(len(counts)))
    return np.argsort(-counts, kind="stable")[:MOST_CLASSES].tolist()
