"""The classifier's loss on `csrc/cpu/classifier_loss.cpp`, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.ops.padding import floats
from hetkern.ops.plain.classifier_loss import check_classes, labelled_rows

_native = torch.ops.hetkern_cpu


def classifier_loss_fwd(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> tuple[Any, Any]:
    check_classes(labels, len(weight))
    rows = labelled_rows(labels)
    inputs = floats(z), floats(weight), floats(bias), labels.contiguous(), rows
    out = inputs[0].new_empty(())
    _native.classifier_loss_fwd(*inputs, _share(rows, mean), out)
    return (out,), inputs


def classifier_loss_bwd(grads: Sequence[Tensor], kept: Any, needed: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    (*inputs, _, rows), mean = kept, arguments[-1]
    results = [torch.empty_like(x) for x in inputs]
    _native.classifier_loss_bwd(*kept, float(grads[0]) * _share(rows, mean), *results)
    return *results, None


def _share(rows: Tensor, mean: bool) -> float:
    """Of each labelled node in the loss."""
    return 1 / max(len(rows), 1) if mean else 1.0
