"""A linear classifier fused with its loss."""

from torch import Tensor

from hetkern.ops.plain import classifier_loss as plain


def classifier_loss(
    z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool = True, backend: str | None = None
) -> Tensor:
    """The cross-entropy of `z @ weight.T + bias` on the labelled nodes; 0 if there are none.

    Args:
        z: [nodes, width].
        weight, bias: [classes, width] and [classes].
        labels: int64 [nodes] classes, or [nodes, classes] of 0 and 1, whose binary losses are averaged for each
            node. A node to leave out holds -1.
        mean: the mean over labelled nodes, or else their sum.
        backend: "triton" or "torch"; by default the fastest for the tensors' device.
    """
    return plain.classifier_loss(z, weight, bias, labels, mean)
