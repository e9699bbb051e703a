"""A linear classifier and its loss in plain, differentiable torch."""

import torch
from torch import Tensor
from torch.nn import functional


def classifier_loss(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> Tensor:
    labelled = labels >= 0 if labels.dim() == 1 else labels[:, 0] >= 0
    if z.device.type == "cpu" and not torch.compiler.is_compiling():  # elsewhere this would wait for the device
        rows = labelled.nonzero().flatten()
        z, labels, labelled = z.index_select(0, rows), labels[rows], labelled[rows]
    logits = functional.linear(z, weight, bias).to(torch.promote_types(z.dtype, torch.float32))
    if labels.dim() == 1:
        losses = functional.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none").mean(1)
    total = losses.where(labelled, 0.0).sum()
    return total / labelled.sum().clamp(min=1) if mean else total
