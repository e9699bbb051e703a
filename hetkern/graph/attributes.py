"""Builds a `HeteroGraph` from per-type attributes, as PyG and DGL keep them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph, Relation, Split


def graph_from_attributes(
    num_nodes: dict[str, int],
    edges: dict[Relation, Tensor],
    attributes: Mapping[str, Mapping[str, Any]],
    features: str = "x",
    labels: str = "y",
) -> HeteroGraph:
    """Reads each type's features and labels under those names, and its masks as the split "default"."""
    x = {kind: held[features] for kind, held in attributes.items() if features in held}
    y = {kind: _labels(held[labels]) for kind, held in attributes.items() if labels in held}
    splits: dict[str, Any] = {}
    for kind in y:
        if "train_mask" in attributes[kind]:
            none = torch.zeros(num_nodes[kind], dtype=torch.bool)
            # DGL's data sets keep their masks as bytes.
            masks = [torch.as_tensor(attributes[kind].get(f"{part}_mask", none)).bool() for part in Split._fields]
            if shapes := [list(mask.shape) for mask in masks if mask.shape != none.shape]:
                raise ValueError(f"the masks of {kind!r} must have shape [{len(none)}], one split; got {shapes[0]}")
            splits["default"] = masks
    return HeteroGraph(num_nodes, edges, x, y, splits)


def _labels(y: Any) -> Tensor:
    """OGB marks a missing label with NaN."""
    y = torch.as_tensor(y)
    return y.masked_fill(y.isnan(), -1) if y.is_floating_point() else y
