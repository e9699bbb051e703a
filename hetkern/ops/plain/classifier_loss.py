"""A linear classifier and its loss in plain, differentiable torch."""

import torch
from torch import Tensor
from torch.nn import functional


def classifier_loss(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> tuple[Tensor]:
    if _may_read(z) and len(rows := labelled_rows(labels)) < len(labels):
        z, labels = z.index_select(0, rows), labels[rows]
    dtype = torch.promote_types(z.dtype, torch.float32)
    return (logits_loss(functional.linear(z.to(dtype), weight.to(dtype), bias.to(dtype)), labels, mean),)


def logits_loss(logits: Tensor, labels: Tensor, mean: bool) -> Tensor:
    """The same loss, from the logits [nodes, classes]."""
    labelled, classes = _labelled(labels), logits.shape[1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if labels.dim() == 1:
        if _may_read(logits):
            check_classes(labels, classes)
        losses = functional.cross_entropy(logits, labels.clamp(0, classes - 1), reduction="none")
        losses = losses.masked_fill(labels >= classes, torch.nan)
    else:
        wrong = ((labels < 0) | (labels > 1)) & labelled[:, None]
        if _may_read(logits) and wrong.any():
            raise ValueError(f"a row of labels must be all from 0 to 1 or all -1, but one holds {labels[wrong][0]}")
        losses = functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")
        losses = losses.masked_fill(wrong, torch.nan).mean(1)
    total = losses.where(labelled, 0.0).sum()
    return total / labelled.sum().clamp(min=1) if mean else total


def check_classes(labels: Tensor, classes: int) -> None:
    if labels.numel() and (highest := int(labels.max())) >= classes:
        raise IndexError(f"a class in labels is out of range: got {highest} for {classes} classes")


def labelled_rows(labels: Tensor) -> Tensor:
    return _labelled(labels).nonzero().flatten()


def _labelled(labels: Tensor) -> Tensor:
    return labels >= 0 if labels.dim() == 1 else (labels >= 0).any(1)


def _may_read(x: Tensor) -> bool:
    """Elsewhere, looking at values would wait for the device or break the compiled graph."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()
