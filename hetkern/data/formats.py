"""Chooses the reader for a path."""

import errno
import os
from pathlib import Path
from typing import Any

from hetkern.data.academic import is_academic, read_academic
from hetkern.data.files import notices_on_success
from hetkern.data.hgb import is_hgb, read_hgb, read_hgb_archive
from hetkern.data.npz import is_npz, read_npz
from hetkern.data.ogb import is_ogb, read_ogb
from hetkern.graph.hetero import HeteroGraph

_FOLDERS = [(is_hgb, read_hgb), (is_ogb, read_ogb), (is_academic, read_academic)]
_TABLES = {".csv", ".tsv", ".parquet", ".txt", ".gz", ".xlsx"}


@notices_on_success()
def load(path: str | os.PathLike[str], encoders: dict[str, Any] | None = None, mmap: bool = False) -> HeteroGraph:
    """Reads a graph.

    Args:
        path: an .npz file, a .toml file that describes tables, an HGB folder or .zip archive, an OGB folder, or the
            academic folder of HetGNN's authors.
        encoders: the `encoders` of an earlier graph. Tables are then read into its feature columns and classes,
            with nothing fitted anew.
        mmap: leave dense features on disk, in their stored precision. It needs an uncompressed .npz file.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if mmap and (path.is_dir() or suffix in (".toml", ".zip")):
        raise ValueError(f"{path}: only an .npz file can be mapped; make one with hetkern convert --no-compress")
    if path.is_dir():
        return _read_folder(path)
    if suffix == ".toml":
        from hetkern.data.tables.build import read_toml

        return read_toml(path, encoders)
    if suffix == ".zip":
        return read_hgb_archive(path)
    if suffix in _TABLES:
        raise ValueError(f"{path}: a table is read through a .toml file that names its columns; give that file")
    if not is_npz(path):
        raise ValueError(f"{path}: expected an .npz graph, a .toml file that describes tables, a folder or an HGB .zip")
    graph = read_npz(path, mmap)
    if fitted_otherwise(graph, encoders):
        raise ValueError(f"{path}: its features or classes were fitted to other data; give its .toml file instead")
    return graph


@notices_on_success()
def from_tables(
    *,
    edges: list[dict[str, Any]],
    nodes: dict[str, dict[str, Any]] | None = None,
    labels: dict[str, Any] | None = None,
    encoders: dict[str, Any] | None = None,
) -> HeteroGraph:
    """Builds a graph from the sections of a .toml description, given as dicts.

    Each `table` is a path, a pandas data frame, an Arrow table or a dict of columns. `encoders` is as in
    `load`.
    """
    from hetkern.data.tables.build import build
    from hetkern.data.tables.description import describe

    return build(describe({"nodes": nodes or {}, "edges": edges, "labels": labels}), Path(), encoders)


def _read_folder(folder: Path) -> HeteroGraph:
    for recognises, read in _FOLDERS:
        if recognises(folder):
            return read(folder)
    inside = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in (".toml", ".npz", ".zip")]
    inside += [path for path in sorted(folder.glob("*/")) if any(recognises(path) for recognises, _ in _FOLDERS)]
    raise ValueError(
        f"{folder}: the folder has no node.dat (HGB), raw/num-node-dict.csv.gz (OGB) or a_p_list_train.txt (HetGNN)"
        + (f"; did you mean {inside[0]}?" if inside else "")
    )


def fitted_otherwise(graph: HeteroGraph, encoders: dict[str, Any] | None) -> bool:
    """Whether the graph's feature columns or classes came from other encoders than these."""
    own = graph.encoders
    return bool(encoders and own and {**own, "version": 0} != {**encoders, "version": 0})
