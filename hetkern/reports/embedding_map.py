"""Embeddings in two dimensions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from torch import Tensor

from hetkern.reports.figures import COLOURS, GREY, picture
from hetkern.reports.names import legible


def draw_map(embeddings: Tensor, groups: np.ndarray, names: Sequence[str], nodes: str, path: Path) -> None:
    """The first two principal components. The commonest groups get a colour each, and the rest are grey."""
    points, shares = _principal_components(embeddings)
    counts = np.bincount(groups, minlength=len(names))
    shown = sorted(np.argsort(-counts, kind="stable")[: min(len(COLOURS), np.count_nonzero(counts))].tolist())
    place = np.full(len(names), -1)
    place[shown] = range(len(shown))
    colours, legend = [*COLOURS[: len(shown)], GREY], legible([names[nth] for nth in shown], shown, lines=2)
    if np.count_nonzero(counts) > len(shown):
        legend.append("others")
    # Grey lies underneath, and groups with few points on top. The others are shuffled, so that none hides another.
    order = np.random.default_rng(0).permutation(len(groups))
    layers = np.where(place[groups] < 0, 0, 1 + (counts[groups] < counts[shown].max() / 10))
    order = order[layers[order].argsort(kind="stable")]
    with picture(path, 8, 5.2) as figure:
        axes, size = figure.subplots(), np.clip(20_000 / len(points), 9, 30)
        (x, y), shades = points[order].T, to_rgba_array(colours)[place[groups[order]]]
        axes.scatter(x, y, size, shades, alpha=0.8, linewidths=0)
        axes.set(title=f"Embeddings of {nodes}", xticks=[], yticks=[])
        axes.set(
            xlabel=f"first principal component ({shares[0]:.0%} of the variance)", ylabel=f"second ({shares[1]:.0%})"
        )
        dots = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours[: len(legend)]]
        figure.legend(dots, legend, loc="outside right center")


def _principal_components(embeddings: Tensor) -> tuple[np.ndarray, list[float]]:
    """[nodes, 2], and each component's share of the variance."""
    points = embeddings.double() - embeddings.double().mean(0)
    points = torch.nn.functional.pad(points, (0, 1))  # so that there are two, whatever the width
    variances, directions = torch.linalg.eigh(points.T @ points)
    shares = variances.clamp(min=0) / variances.sum().clamp(min=1e-30)
    return (points @ directions[:, [-1, -2]]).numpy(), shares[[-1, -2]].tolist()
