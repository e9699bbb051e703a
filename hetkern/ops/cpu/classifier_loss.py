"""The classifier's loss on the CPU, in float32, on blocks of labelled nodes whose logits stay in the cache.

Logits are [classes, nodes], so that a softmax over few classes fills whole vectors. Each product names its output or
works in place, which keeps autocast from lowering it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.ops.plain.classifier_loss import check_classes

_BLOCK = 1 << 19  # logits
_FEWEST_NODES = 256  # each block reads all the weights, however many the classes


def classifier_loss_fwd(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> tuple[Any, Any]:
    check_classes(labels, weight.shape[0])
    rows = None
    if labels.min() < 0:
        rows = (labels >= 0).nonzero().flatten()
        z, labels = z.index_select(0, rows), labels[rows]
    total = z.new_zeros(())
    for block, logits in _blocks(z, weight, bias):
        total -= logits.log_softmax(0).gather(0, labels[None, block]).sum()
    return (total / max(labels.shape[0], 1) if mean else total,), (rows, z, labels)


def classifier_loss_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Any, every: Tensor, weight: Tensor, bias: Tensor, _: Tensor, mean: bool
) -> tuple[Tensor | None, ...]:
    (rows, z, labels), weight = kept, weight.float()
    scale = grads[0] / max(labels.shape[0], 1) if mean else grads[0]
    scaled = weight * scale
    d_z, d_weight, d_bias = torch.empty_like(z), torch.zeros_like(weight), z.new_zeros(bias.shape)
    for block, logits in _blocks(z, weight, bias):
        d_logits = logits.softmax(0).scatter_(0, labels[None, block], -1, reduce="add")
        torch.mm(d_logits.T, scaled, out=d_z[block])
        d_weight.addmm_(d_logits, z[block])
        d_bias += d_logits.sum(1)
    if rows is not None:
        d_z = torch.zeros_like(every).index_copy_(0, rows, d_z)
    return d_z, d_weight * scale, d_bias * scale, None


def _blocks(z: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[slice, Tensor]]:
    weight, bias, size = weight.float(), bias.float()[:, None], max(_FEWEST_NODES, _BLOCK // max(weight.shape))
    for first in range(0, z.shape[0], size):
        block = slice(first, first + size)
        yield block, torch.addmm(bias, weight, z[block].T, out=z.new_empty(0))
