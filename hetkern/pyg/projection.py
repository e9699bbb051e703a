"""A layer's projections, with less work than calling them: zeros are skipped, and scores need no projected rows."""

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
    """`linear(x)`, which on the CPU skips the zeros of bag-of-words features. x is read anew at each call."""
    if torch.compiler.is_compiling() or x.shape[0] < _FEWEST_NODES or x.numel() < _FEWEST_ELEMENTS:
        return linear(x)
    return _skipping_zeros(linear, x)


def projected_scores(linear: Any, x: Tensor, att: Tensor) -> Tensor:
    """[rows, heads]: the dot products of `linear(x)` with att [1, heads, width], head by head."""
    shape = att.shape[1:]
    if not _can_bypass(linear, x) or linear.bias is not None:
        return (linear(x).view(-1, *shape) * att).sum(2)
    folded = (linear.weight.view(*shape, -1) * att[0, :, :, None]).sum(1)
    return nn.functional.linear(x, folded).view(-1, shape[0])


@torch.compiler.disable  # where a caller cannot be compiled, its callees are tried
def _skipping_zeros(linear: Any, x: Tensor) -> Tensor:
    suits = _can_bypass(linear, x) and can_scan(x) and _is_wide_product(linear.weight, x)
    if suits and isinstance(features := compact(x), SparseFeatures):
        bias = None if linear.bias is None else linear.bias[None]
        weight = linear.weight.flatten().view_as(linear.weight)  # makes its gradient contiguous, as `linear` does
        return project(features, weight.T[None], bias).squeeze(0)
    return linear(x)


def _can_bypass(linear: Any, x: Tensor) -> bool:
    """Whether nothing watches or alters the call. A lazy layer is sized first, so that a checkpoint reruns one path."""
    if type(linear) is Linear and hasattr(linear, "_hook") and not torch.compiler.is_compiling():
        linear.initialize_parameters(linear, (x,))
    return is_plain_linear(linear) and not nn.modules.module._has_any_global_hook()


def _is_wide_product(weight: Tensor, x: Tensor) -> bool:
    is_alike = type(weight) is nn.Parameter and (weight.dtype, weight.device) == (x.dtype, x.device)
    is_wide = weight.shape[1] == x.shape[1] and weight.shape[0] >= _FEWEST_CHANNELS
    return is_alike and is_wide and not torch.is_autocast_enabled("cpu")
