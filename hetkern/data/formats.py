"""Chooses the reader for a path."""

import os
from pathlib import Path
from typing import Any

from hetkern.data.npz import read_npz
from hetkern.graph.hetero import HeteroGraph


def load(path: str | os.PathLike[str], encoders: dict[str, Any] | None = None) -> HeteroGraph:
    """Reads a graph from an .npz file."""
    return read_npz(Path(path))
