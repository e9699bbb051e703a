"""The raw CSV layout of the Open Graph Benchmark's heterogeneous graphs (Hu et al., NeurIPS 2020), such as ogbn-mag."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
from torch import Tensor

from hetkern.data.files import check_nodes, open_text, read_matrix, reading
from hetkern.graph import fields
from hetkern.graph.hetero import HeteroGraph, Relation


def is_ogb(folder: Path) -> bool:
    return any(_find(raw / "num-node-dict") for raw in (folder / "raw", folder))


def read_ogb(folder: Path) -> HeteroGraph:
    """Reads the folder that holds raw/ and split/, or raw/ itself."""
    raw = folder if _find(folder / "num-node-dict") else folder / "raw"
    counts = _read_counts(raw)
    with _open(raw / "triplet-type-list") as file:
        relations = [tuple(line.strip().split(",")) for line in file if line.strip()]
        for relation in relations:
            if len(relation) != 3 or not {relation[0], relation[2]} <= set(counts):
                raise ValueError(f"expected a source type, a name and a destination type, got {relation}")
    edges = {(src, name, dst): _read_edges(raw, (src, name, dst), counts) for src, name, dst in relations}
    x, y = {}, {}
    for kind, count in counts.items():
        if _find(stem := raw / "node-feat" / kind / "node-feat"):
            with _open(stem) as file:
                x[kind] = fields.features("the features", read_matrix(file, np.float32, delimiter=","), count)
        if _find(stem := raw / "node-label" / kind / "node-label"):
            with _open(stem) as file:
                classes = np.nan_to_num(read_matrix(file, np.float64, delimiter=","), nan=-1)
                y[kind] = fields.labels("the labels", classes, count, None)
    # PyG moves split/ into raw/.
    roots = raw / "split", raw.resolve().parent / "split"
    found = [place for root in roots for place in sorted(root.glob("*/*/")) if place.name in y]
    splits = {place.parent.name: [_read_ids(place / part) for part in ("train", "valid", "test")] for place in found}
    with reading(folder):
        return HeteroGraph(counts, edges, x=x, y=y, splits=splits)


def _find(stem: Path) -> Path | None:
    return next((path for end in (".csv.gz", ".csv") if (path := stem.with_name(stem.name + end)).is_file()), None)


@contextlib.contextmanager
def _open(stem: Path) -> Iterator[TextIO]:
    path = _find(stem) or stem.with_name(stem.name + ".csv.gz")
    with reading(path), open_text(path) as file:
        yield file


def _read_counts(raw: Path) -> dict[str, int]:
    with _open(raw / "num-node-dict") as file:
        kinds = file.readline().strip().split(",")
        rows = read_matrix(file, np.int64, delimiter=",")
        if rows.shape != (1, len(kinds)):
            raise ValueError(f"expected one graph, with a count for each of {kinds}, got shape {list(rows.shape)}")
        counts = {kind: fields.node_count(kind, count) for kind, count in zip(kinds, rows[0], strict=True)}
        for kind, count in counts.items():
            check_nodes(kind, count)
        return counts


def _read_edges(raw: Path, relation: Relation, counts: dict[str, int]) -> Tensor:
    folder = raw / "relations" / "___".join(relation)
    declared = _read_ids(folder / "num-edge-list").tolist()
    sizes = counts[relation[0]], counts[relation[2]]
    with _open(folder / "edge") as file:
        pairs = read_matrix(file, np.int32, delimiter=",")
        pairs = pairs if len(pairs) else pairs.reshape(0, 2)
        if [len(pairs)] != declared or pairs.shape[1] != 2:
            raise ValueError(f"expected {declared} rows of 2 ids, as num-edge-list says, got {list(pairs.shape)}")
        for row, end in np.argwhere((pairs < 0) | (pairs >= sizes))[:1]:
            raise ValueError(f"row {row + 1}: there is no {relation[2 * end]} {pairs[row, end]} among {sizes[end]}")
        return fields.edge_set("the relation", pairs.T, *sizes)


def _read_ids(stem: Path) -> np.ndarray:
    with _open(stem) as file:
        return read_matrix(file, np.int64, delimiter=",")[:, 0]
