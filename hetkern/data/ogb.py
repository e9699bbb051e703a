"""The raw CSV layout of the Open Graph Benchmark's heterogeneous graphs (Hu et al., NeurIPS 2020), such as ogbn-mag."""

import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from torch import Tensor

from hetkern.data.files import check_nodes, open_text, reading
from hetkern.graph import fields
from hetkern.graph.hetero import HeteroGraph, Relation

_BLOCK_BYTES = 1 << 20


def is_ogb(folder: Path) -> bool:
    return any(_file(raw / "num-node-dict").is_file() for raw in (folder / "raw", folder))


def read_ogb(folder: Path) -> HeteroGraph:
    """Reads the folder that holds raw/ and split/, or raw/ itself."""
    raw = folder if _file(folder / "num-node-dict").is_file() else folder / "raw"
    counts = _read_counts(_file(raw / "num-node-dict"))
    # Unpacking and parsing release the interpreter lock, so the features are read beside the edges.
    with ThreadPoolExecutor(1) as pool:
        paths = {kind: _file(raw / "node-feat" / kind / "node-feat") for kind in counts}
        x = {kind: pool.submit(_read_features, path, counts[kind]) for kind, path in paths.items() if path.is_file()}
        relations = _read_relations(_file(raw / "triplet-type-list"), counts)
        edges = {relation: _read_edges(raw, relation, counts) for relation in relations}
    paths = {kind: _file(raw / "node-label" / kind / "node-label") for kind in counts}
    y = {kind: _read_labels(path, counts[kind]) for kind, path in paths.items() if path.is_file()}
    # PyG moves split/ into raw/.
    roots = raw / "split", raw.resolve().parent / "split"
    found = [place for root in roots for place in sorted(root.glob("*/*/")) if place.name in y]
    splits = {place.parent.name: [_read_ids(place / part) for part in ("train", "valid", "test")] for place in found}
    features = {kind: future.result() for kind, future in x.items()}
    with reading(folder):
        return HeteroGraph(counts, edges, x=features, y=y, splits=splits)


def _file(stem: Path) -> Path:
    packed, unpacked = (stem.with_name(stem.name + end) for end in (".csv.gz", ".csv"))
    return unpacked if unpacked.is_file() and not packed.is_file() else packed


def _read_counts(path: Path) -> dict[str, int]:
    with reading(path):
        rows = _texts(path)
        if len(rows) != 2 or len(rows[0]) != len(rows[1]):
            raise ValueError(f"expected one graph: a row of node types and a row of their counts, got {rows[:3]}")
        counts = {kind: fields.node_count(kind, int(count)) for kind, count in zip(*rows, strict=True)}
        for kind, count in counts.items():
            check_nodes(kind, count)
        return counts


def _read_relations(path: Path, counts: dict[str, int]) -> list[Relation]:
    with reading(path):
        rows = _texts(path)
        for row in rows:
            if len(row) != 3 or not {row[0], row[2]} <= set(counts):
                raise ValueError(f"expected a source type, a name and a destination type, got {row}")
        return [(src, name, dst) for src, name, dst in rows]


def _read_edges(raw: Path, relation: Relation, counts: dict[str, int]) -> Tensor:
    folder = raw / "relations" / "___".join(relation)
    declared = _read_ids(folder / "num-edge-list").tolist()
    sizes = counts[relation[0]], counts[relation[2]]
    with reading(path := _file(folder / "edge")):
        pairs = _numbers(path, "int32", width=2)
        if [len(pairs)] != declared:
            raise ValueError(f"expected {declared} rows, as num-edge-list says, got {len(pairs)}")
        for end, (ids, size) in enumerate(zip(pairs.T, sizes, strict=True)):
            for row in np.flatnonzero((ids < 0) | (ids >= size))[:1]:
                raise ValueError(f"row {row + 1}: there is no {relation[2 * end]} {ids[row]} among {size}")
        return fields.edge_set("the relation", pairs.T, *sizes)


def _read_features(path: Path, count: int) -> Tensor:
    with reading(path):
        return fields.features("the features", _numbers(path, "float32"), count)


def _read_labels(path: Path, count: int) -> Tensor:
    with reading(path):
        return fields.labels("the labels", np.nan_to_num(_numbers(path, "float64"), nan=-1), count, None)


def _read_ids(stem: Path) -> np.ndarray:
    with reading(path := _file(stem)):
        return _numbers(path, "int64", width=1)[:, 0]


def _texts(path: Path) -> list[list[str]]:
    with open_text(path) as file:
        return [[cell.strip() for cell in row] for row in csv.reader(file) if "".join(row).strip()]


def _numbers(path: Path, dtype: str, width: int | None = None) -> np.ndarray:
    """[rows, width], by default as wide as the first row. A blank float, which is how pandas writes NaN, is NaN."""
    import pyarrow.csv

    with open_text(path) as file:
        first = next((line for line in file if line.strip()), "")
    names = [str(nth) for nth in range(width or first.count(",") + 1)]
    blocks = [np.empty((0, len(names)), dtype)]
    if first:
        # With threads, Arrow's errors would not name the row.
        options = pyarrow.csv.ReadOptions(
            column_names=names, use_threads=False, block_size=_BLOCK_BYTES + 4 * len(first)
        )
        floats = np.dtype(dtype).kind == "f"
        types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, dtype), null_values=[""] if floats else [])
        for batch in pyarrow.csv.open_csv(path, options, convert_options=types):
            blocks.append(batch.to_tensor(null_to_nan=floats).to_numpy())
    return np.concatenate(blocks)
