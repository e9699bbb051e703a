"""Makes an existing PyG model fast."""

import warnings
from typing import Any

import torch_geometric.nn
from torch import nn

from hetkern.pyg.fused_layer import FusedLayer
from hetkern.pyg.gat_conv import GATConv
from hetkern.pyg.han_conv import HANConv

_REPLACEMENTS = {torch_geometric.nn.HANConv: HANConv, torch_geometric.nn.GATConv: GATConv}


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Turns every PyG `HANConv` and `GATConv` in the model into hetkern's, in place, and returns the model.

    Each layer stays the same object, with the same parameters and hooks, so a live optimiser goes on working.
    A subclass of those layers may compute something else, and is left as it is with a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for layer in model.modules():
        if type(layer) in _REPLACEMENTS:
            _swap(layer)
    layers = [layer for layer in model.modules() if isinstance(layer, tuple(_REPLACEMENTS))]
    if left := sorted({type(layer).__name__ for layer in layers if not isinstance(layer, FusedLayer)}):
        advice = "derive it from hetkern.pyg's layer instead of PyG's"
        warnings.warn(f"hetkern.accelerate left the subclass {', '.join(left)} as it is: {advice}", stacklevel=2)
    elif not layers:
        warnings.warn("hetkern.accelerate found no HANConv or GATConv in the model", stacklevel=2)
    return model


def _swap(layer: Any) -> None:
    # An explainer leaves a `propagate` on the layer. With it there, PyG would take the new class's generated code for
    # the original, and every layer of that class would ignore explainers' masks.
    own, generated = vars(layer).pop("propagate", None), type(layer).propagate
    layer.__class__ = _REPLACEMENTS[type(layer)]
    layer._set_jittable_templates()
    if own is not None and getattr(own, "__func__", None) is not generated:
        layer.propagate = own
