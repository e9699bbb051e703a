"""A linear classifier fused with its loss."""

import torch
from torch import Tensor

from hetkern.ops.checks import FLOATS, check_tensor
from hetkern.ops.fused import WIDEST_TILE, dense_backend, run
from hetkern.ops.plain import classifier_loss as plain


def classifier_loss(
    z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool = True, backend: str | None = None
) -> Tensor:
    """The cross-entropy of `z @ weight.T + bias` on the labelled nodes; 0 if there are none.

    Args:
        z: [nodes, width].
        weight, bias: [classes, width] and [classes].
        labels: int64 [nodes] classes, or [nodes, classes] of 0 and 1, whose binary losses are averaged for each
            node. A node to leave out holds -1. A class that is too large, or a row that is partly -1, raises on
            the CPU; on a GPU, where a check would have to wait, the loss is NaN.
        mean: the mean over labelled nodes, or else their sum.
        backend: "triton", "cpu" or "torch"; by default the fastest for the tensors' device.
    """
    check_tensor("z", z, ("nodes", "width"), weight.device)
    check_tensor("weight", weight, ("classes", z.shape[1]), z.device)
    check_tensor("bias", bias, weight.shape[:1], z.device)
    multi_label = isinstance(labels, Tensor) and labels.dim() == 2
    shape = (z.shape[0], weight.shape[0]) if multi_label else (z.shape[0],)
    check_tensor("labels", labels, shape, z.device, (torch.int64, *FLOATS) if multi_label else (torch.int64,))
    name = dense_backend(backend, z, suits=not multi_label and z.shape[1] <= WIDEST_TILE, has_cpu=not multi_label)
    return run("classifier_loss", name, plain.classifier_loss, (z.contiguous(), weight, bias, labels), mean)[0]
