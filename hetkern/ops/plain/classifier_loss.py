"""A linear classifier and its loss in plain, differentiable torch."""

import torch
from torch import Tensor
from torch.nn import functional


def classifier_loss(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> tuple[Tensor]:
    labelled, classes = labels >= 0 if labels.dim() == 1 else (labels >= 0).any(1), weight.shape[0]
    if z.device.type == "cpu" and not torch.compiler.is_compiling():  # elsewhere this would wait for the device
        rows = labelled.nonzero().flatten()
        z, labels, labelled = z.index_select(0, rows), labels[rows], labelled[rows]
        if labels.dim() == 1 and (labels >= classes).any():
            raise IndexError(f"a class in labels is out of range: got {labels.max()} for {classes} classes")
        if labels.dim() == 2 and (wrong := (labels < 0) | (labels > 1)).any():
            raise ValueError(f"a row of labels must be all from 0 to 1 or all -1, but one holds {labels[wrong][0]}")
    dtype = torch.promote_types(z.dtype, torch.float32)
    logits = functional.linear(z.to(dtype), weight.to(dtype), bias.to(dtype)).to(dtype)
    if labels.dim() == 1:
        losses = functional.cross_entropy(logits, labels.clamp(0, classes - 1), reduction="none")
        losses = losses.masked_fill(labels >= classes, torch.nan)
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.to(dtype), reduction="none")
        losses = losses.masked_fill((labels < 0) | (labels > 1), torch.nan).mean(1)
    total = losses.where(labelled, 0.0).sum()
    return (total / labelled.sum().clamp(min=1) if mean else total,)
