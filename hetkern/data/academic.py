"""The academic graph of the HetGNN paper (Zhang et al., KDD 2019), in its authors' folder of text files."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetkern.data.files import check_nodes, open_text, parse_lines, reading
from hetkern.data.labelling import hold_out
from hetkern.graph.hetero import HeteroGraph, Relation

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
PUBLISHED_IN = ("paper", "published_in", "venue")
CLASSES = ["vision", "language", "data mining", "databases"]


class Lists(NamedTuple):
    """The rows of one task, as int64 [rows, columns]."""

    train: Tensor
    test: Tensor


class Tasks(NamedTuple):
    """The paper's evaluations. Nothing here is in the graph that `hetkern.load` returns, but the labels.

    Attributes:
        classes: rows of (author, class).
        collaborations: rows of (author, author, 1 or 0).
        citations: rows of (author, paper, 1 or 0).
        venues: rows of (author, venue).
        held_out: the test period's int64 [2, edges] of each relation, for embedding nodes unseen in training.
    """

    classes: Lists
    collaborations: Lists
    citations: Lists
    venues: Lists
    held_out: dict[Relation, Tensor]


def is_academic(folder: str | os.PathLike[str]) -> bool:
    return Path(folder, "a_p_list_train.txt").is_file()


def read_academic(folder: Path) -> HeteroGraph:
    """Every node, and the edges of the training period only."""
    counts, edges, _ = _periods(folder)
    y = np.full(counts["author"], -1)
    limits = counts["author"], len(CLASSES)
    train, test = (part.numpy() for part in _lists(folder, "a_class", limits))
    for rows in train, test:
        y[rows[:, 0]] = rows[:, 1]
    with reading(folder):
        split = *hold_out(folder, train[:, 0], y), test[:, 0]
        return HeteroGraph(counts, edges, y={"author": y}, splits={"hetgnn": split}, classes={"author": CLASSES})


def read_tasks(folder: str | os.PathLike[str]) -> Tasks:
    """The evaluation lists of an academic folder, and its held-out edges."""
    folder = Path(folder)
    counts, _, held_out = _periods(folder)
    authors, papers, venues = counts.values()
    return Tasks(
        _lists(folder, "a_class", (authors, len(CLASSES))),
        _lists(folder, "a_a_list", (authors, authors, 2)),
        _lists(folder, "a_p_cite_list", (authors, papers, 2)),
        _lists(folder, "a_v_list", (authors, venues)),
        held_out,
    )


def _periods(folder: Path) -> tuple[dict[str, int], dict[Relation, Tensor], dict[Relation, Tensor]]:
    """The node counts, then the edges of the training period and of the test period."""
    published = _rows(folder / "p_v.txt", (2**31, 2**31))
    with reading(folder):
        if not len(published):
            raise ValueError("p_v.txt is empty")
        papers, venues = (published.amax(0) + 1).tolist()
    writes, cites = _lists(folder, "a_p_list", (2**31, papers)), _lists(folder, "p_p_cite_list", (papers, papers))
    with reading(folder):
        counts = {"author": int(torch.cat(writes)[:, 0].amax()) + 1, "paper": papers, "venue": venues}
        for kind, count in counts.items():
            check_nodes(kind, count)
    early = torch.isin(published[:, 0], writes.train[:, 1])
    train = {WRITES: writes.train.T, CITES: cites.train.T, PUBLISHED_IN: published[early].T}
    test = {WRITES: writes.test.T, CITES: cites.test.T, PUBLISHED_IN: published[~early].T}
    return counts, train, {relation: edges.contiguous() for relation, edges in test.items()}


def _lists(folder: Path, stem: str, limits: tuple[int, ...]) -> Lists:
    return Lists(*(_rows(folder / f"{stem}_{period}.txt", limits) for period in Lists._fields))


def _rows(path: Path, limits: tuple[int, ...]) -> Tensor:
    """Rows of ids, each below its column's limit, from lines of `a,b,...` or of `a:b,b,...`."""

    def parse(line: str) -> list[list[int]]:
        head, colon, tail = line.rpartition(":")
        ids = [int(field) for field in tail.rstrip(", ").split(",")] if tail.strip() else []
        rows = [[int(head), other] for other in ids] if colon else [ids]
        for row in rows:
            if len(row) != len(limits) or not all(0 <= value < limit for value, limit in zip(row, limits, strict=True)):
                raise ValueError(f"expected {len(limits)} ids below {list(limits)}, got {row}")
        return rows

    with reading(path), open_text(path) as file:
        rows = [row for rows in parse_lines(file, parse) for row in rows]
    return torch.from_numpy(np.array(rows, np.int64).reshape(-1, len(limits)))
