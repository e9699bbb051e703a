"""Passes a layout to a registered op, which takes only tensors and numbers.

A handle is a one-element CPU tensor whose storage keeps its layout alive. A compiled graph so depends on no
edge count, and the layout outlives its `Adjacency` for as long as a backward pass needs it.
"""

import itertools
import weakref

import numpy as np
import torch
from torch import Tensor

from hetkern.graph.layout import Layout

_layouts: weakref.WeakValueDictionary[int, Layout] = weakref.WeakValueDictionary()
_keys = itertools.count(1)


class _Owner(np.ndarray):
    layout: Layout


def handle_of(layout: Layout) -> Tensor:
    """A new handle to the layout."""
    key = layout.__dict__.setdefault("_key", next(_keys))
    _layouts[key] = layout
    owner = np.array([key], dtype=np.int64).view(_Owner)
    owner.layout = layout
    with torch.inference_mode(False):
        return torch.from_numpy(owner)


def layout_of(handle: Tensor) -> Layout:
    layout = _layouts.get(int(handle))
    if layout is None:
        raise RuntimeError("the Adjacency that this compiled or exported program used no longer exists")
    return layout
