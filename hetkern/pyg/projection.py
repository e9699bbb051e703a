"""A layer's input projection, which on the CPU skips the zeros of bag-of-words features."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear

from hetkern.graph.sparse_features import SparseFeatures, can_scan, compact
from hetkern.ops.project import project
from hetkern.pyg.fused_layer import is_plain_linear

# Below these, looking for the zeros and transposing the weights cost as much as the dense product.
_FEWEST_NODES, _FEWEST_ELEMENTS, _FEWEST_CHANNELS = 512, 1 << 20, 32


def projected(linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)`. Nothing is kept from call to call: x is read anew each time."""
    if torch.compiler.is_compiling() or x.shape[0] < _FEWEST_NODES or x.numel() < _FEWEST_ELEMENTS:
        return linear(x)
    return _skipping_zeros(linear, x)


@torch.compiler.disable  # where a caller cannot be compiled, its callees are tried
def _skipping_zeros(linear: Any, x: Tensor) -> Tensor:
    if type(linear) is Linear and hasattr(linear, "_hook"):  # lazy: a checkpoint must take the same path both times
        linear.initialize_parameters(linear, (x,))
    if can_scan(x) and _is_wide_product(linear, x) and isinstance(features := compact(x), SparseFeatures):
        bias = None if linear.bias is None else linear.bias[None]
        weight = linear.weight.flatten().view_as(linear.weight)  # makes its gradient contiguous, as `linear` does
        return project(features, weight.T[None], bias).squeeze(0)
    return linear(x)


def _is_wide_product(linear: Any, x: Tensor) -> bool:
    is_watched = "forward" in vars(linear) or nn.modules.module._has_any_global_hook()
    if not is_plain_linear(linear) or is_watched or torch.is_autocast_enabled("cpu"):
        return False
    weight = linear.weight
    is_alike = type(weight) is nn.Parameter and (weight.dtype, weight.device) == (x.dtype, x.device)
    return is_alike and weight.shape[1] == x.shape[1] and weight.shape[0] >= _FEWEST_CHANNELS
