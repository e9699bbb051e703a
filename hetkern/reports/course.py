"""How training went, and what the model came to weigh."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from hetkern.reports.figures import COLOURS, picture, shaded_grid
from hetkern.reports.names import legible

_MOST_ROWS = 20


def draw_curves(history: Sequence[Mapping[str, float]], kept_epoch: int, path: Path) -> None:
    panels = {"Loss": {"training": "loss", "validation": "val_loss"}, "Accuracy": {"validation": "val_accuracy"}}
    if "val_accuracy" not in history[0]:
        panels = {"Loss": {"training": "loss"}}
    epochs, marker = range(1, len(history) + 1), "." if len(history) <= 30 else None
    with picture(path, 1.5 + 3.75 * len(panels), 3.4) as figure:
        for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            for name, key in lines.items():
                colour = COLOURS[name == "validation"]
                axes.plot(epochs, [row[key] for row in history], color=colour, label=name, marker=marker)
            axes.axvline(kept_epoch, color="grey", linestyle=":", label=f"kept: epoch {kept_epoch:,}")
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
            axes.locator_params("y", nbins=5)
            axes.grid()
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def draw_path_weights(weights: Mapping[str, float], path: Path) -> None:
    ranked = sorted(weights, key=lambda name: -weights[name])[:_MOST_ROWS]
    with picture(path, 7.5, 0.9 + 0.45 * len(ranked)) as figure:
        axes = figure.subplots()
        bars = axes.barh(range(len(ranked)), [weights[name] for name in ranked], 0.7, color=COLOURS[0])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        numbers = [list(weights).index(name) for name in ranked]
        axes.set_yticks(range(len(ranked)), legible(ranked, numbers, width=40, lines=2))
        axes.set(xticks=[], xlim=(0, 1.1 * weights[ranked[0]]), ylim=(len(ranked) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)
        some = "" if len(ranked) == len(weights) else f" (the {len(ranked)} heaviest of {len(weights)})"
        figure.suptitle(f"The weight of each meta-path{some}")


def draw_type_weights(weights: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`weights[c][t]` is the mean weight that the nodes of type c give to t."""
    rows = list(weights)[:_MOST_ROWS]
    columns = list(weights[rows[0]])[: _MOST_ROWS + 1]
    shares = np.array([[weights[row][column] for column in columns] for row in rows])
    with shaded_grid(path, shares / shares.max(), np.char.mod("%.2f", shares), legible(rows), legible(columns)) as axes:
        axes.set(ylabel="nodes of type", xlabel="own content, and neighbours by type")
        axes.figure.suptitle("The mean weight that nodes give to each type")
