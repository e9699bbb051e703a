"""Input dropout and projection of dense or sparse features, for several meta-paths at once."""

from typing import Any

import torch
from torch import Tensor

from hetkern.backend import kernels
from hetkern.graph.sparse_features import Features, SparseFeatures, as_features
from hetkern.ops.checks import check_probability, check_tensor
from hetkern.ops.fused import dense_backend, run
from hetkern.ops.plain import project as plain
from hetkern.ops.scoring import Scoring, draw_seed

_FEWEST_NODES = 1024


def project(
    x: Features, weight: Tensor, bias: Tensor | None = None, dropout: float = 0.0, backend: str | None = None
) -> Tensor:
    """out[c] = dropout(x) @ weight[c] + bias[c], with its own mask for each copy c.

    Args:
        x: [nodes, features]. Sparse features are never made dense.
        weight: [copies, features, width], with any strides.
        bias: [copies, width].
        dropout: the share of x set to 0; the rest is scaled by 1 / (1 - dropout).
        backend: "triton", "cpu" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [copies, nodes, width], in the weights' dtype or that of autocast.
    """
    check_probability("dropout", dropout)
    x = as_features(x)
    dtype = _checked_dtype(x, weight, bias)
    mask = Scoring(0.0, dropout, draw_seed(x.device) if dropout else None, None, None)
    if isinstance(x, SparseFeatures):
        if torch.compiler.is_compiling():
            return plain.sum_bags(x, weight, bias, mask, by_node=True).to(dtype)
        name = dense_backend(backend, weight, has_cpu=True)
        return _SumBags.apply(x, weight, bias, mask, True, name).to(dtype)
    suits = backend == "triton" or dropout > 0  # with no mask to fuse, cuBLAS is as fast
    # Without a mask, the CPU's kernel pays where many nodes share the cost of its copy of the weights.
    has_cpu = dropout > 0 or (dtype == torch.float32 and x.shape[0] >= _FEWEST_NODES)
    name = dense_backend(backend, x, suits, has_cpu) if weight.numel() else "torch"
    return run("project", name, plain.project, (x, weight, bias), mask, dtype)[0]


class _SumBags(torch.autograd.Function):
    """The product of the masked features, or of their transpose, with a table. Each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: SparseFeatures, table: Tensor, bias: Tensor | None, mask: Scoring, by_node: bool, backend: str
    ) -> Tensor:
        ctx.x, ctx.settings = x, (mask, not by_node, backend)
        ctx.set_materialize_grads(False)
        return kernels(backend, "project").sum_bags(x, table.contiguous(), bias, mask, by_node)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # zeros in its place would make an optimiser decay the weights
            return (None,) * 6
        _, of_table, of_bias, *_ = ctx.needs_input_grad
        d_table = _SumBags.apply(ctx.x, grad, None, *ctx.settings) if of_table else None
        return None, d_table, grad.sum(1) if of_bias else None, None, None, None


def _checked_dtype(x: Features, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Checks the arguments, and returns the result's dtype."""
    if not isinstance(x, SparseFeatures):
        check_tensor("x", x, ("nodes", "features"), weight.device)
    check_tensor("weight", weight, ("copies", x.shape[1], "width"), x.device)
    if bias is not None:
        check_tensor("bias", bias, (weight.shape[0], weight.shape[2]), x.device, (weight.dtype,))
    if torch.is_autocast_enabled(x.device.type) and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(x.device.type)
    if isinstance(x, Tensor) and x.dtype != weight.dtype:
        raise TypeError(f"x must have the dtype of the weights, {weight.dtype}, got {x.dtype}")
    return weight.dtype
