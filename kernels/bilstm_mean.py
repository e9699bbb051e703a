"""`bilstm_mean` in Triton: project each node once, then gather and recur in one kernel.

What passes between the kernels is float16 (see `bilstm_scaled`), or float32 where `exact` forbids TF32.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import interpreting
from hetkern.graph.indexing import starts_of
from hetkern.kernels.bilstm_linear import (
    input_gradient_kernel,
    project_kernel,
    sum_parts_kernel,
    weight_gradient_kernel,
)
from hetkern.kernels.bilstm_scaled import sum_by_node_kernel, sum_runs_kernel
from hetkern.kernels.bilstm_steps import bilstm_steps_bwd_kernel, bilstm_steps_fwd_kernel
from hetkern.kernels.tiles import cdiv, padded, processors
from hetkern.ops.lstm_weights import rows_and_slots

RUN = 64  # sorted slots of one node that a program sums ahead


def takes(hidden: int, exact: bool, device: torch.device) -> bool:
    """Whether one side's recurrent weights fit on chip."""
    return _spare_memory(padded(hidden), exact, device) >= 0


def allocate_saved(x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool) -> list[Tensor]:
    """The projected nodes, the rounded weights, each step's h and c, and the rows' lengths."""
    rows, slots = rows_and_slots(x, neighbours)
    pre = _allocate_pre(x, hidden, exact)
    states = pre.new_empty(rows * slots, 2, 2, padded(hidden))
    return [pre, pre.new_empty(weights.shape), states, x.new_empty(rows, dtype=torch.int32)]


def bilstm_mean_fwd(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, train: bool
) -> tuple[Tensor, list[Tensor]]:
    saved = allocate_saved(x, neighbours, weights, hidden, exact) if train else []
    pre, rounded, states, lengths = saved or (_allocate_pre(x, hidden, exact), None, None, None)
    (rows, slots), nodes = rows_and_slots(x, neighbours), pre.shape[0]
    sizes, out = _sizes(weights, hidden), x.new_empty(rows, 2 * hidden)
    with torch.cuda.device_of(x):
        launch = _project_launch(sizes["KP"])
        grid = (cdiv(nodes, launch["ROWS"]) * 8 * sizes["KP"] // launch["COLUMNS"],)
        project_kernel[grid](x, weights, pre, nodes, x.shape[-1], **sizes, **launch)
        rounded = weights.to(pre.dtype) if rounded is None else rounded.copy_(weights)
        launch = _steps_launch(sizes["KP"], exact, x.device)
        bilstm_steps_fwd_kernel[cdiv(rows, launch["ROWS"]), 2](
            pre, rounded, neighbours, out, states, lengths, rows, slots, nodes, **sizes, **launch
        )
    return out, saved


def bilstm_mean_bwd(
    grad: Tensor, x: Tensor, neighbours: Tensor | None, weights: Tensor, saved: list[Tensor], input_grad: bool
) -> tuple[Tensor | None, Tensor]:
    pre, rounded, states, lengths = saved
    (rows, slots), width, hidden = rows_and_slots(x, neighbours), x.shape[-1], grad.shape[1] // 2
    sizes, units = _sizes(weights, hidden), padded(hidden)
    d_gates, scales = pre.new_empty(rows * slots, 2, 4 * units), pre.new_empty(rows * slots, 2, dtype=torch.float32)
    with torch.cuda.device_of(x):
        launch = _steps_launch(units, pre.dtype == torch.float32, x.device)
        bilstm_steps_bwd_kernel[cdiv(rows, launch["ROWS"]), 2](
            pre, rounded, neighbours, states, lengths, grad, d_gates, scales, rows, slots, **sizes, **launch
        )
        d_pre = (d_gates, scales) if neighbours is None else _sum_by_node(d_gates, scales, neighbours, pre.shape[0])
        partial_hh = _weight_gradient(d_gates, scales, states, hidden, hidden, (4 * units, 2 * units), bias=0)
        del d_gates, scales  # the largest of all
        partial_ih = _weight_gradient(*d_pre, x, hidden, width, (width, 0), bias=1)
        d_weights, parts = torch.empty_like(weights), (partial_ih.shape[0], partial_hh.shape[0])
        sum_parts_kernel[cdiv(sizes["SIDE"], 128), 2](
            partial_ih, partial_hh, d_weights, *parts, width, sizes["SIDE"], hidden, BLOCK=128
        )
        return _input_gradient(*d_pre, x, rounded, sizes) if input_grad else None, d_weights


def _sum_by_node(d_gates: Tensor, scales: Tensor, neighbours: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    # The radix sort takes a pass for each byte. An id that this cast changes is in a bad row, whose scales are 0.
    key = torch.int16 if nodes < 2**15 else torch.int32
    ordered, order = neighbours.view(-1).to(key).sort(stable=True)
    ptr = starts_of(ordered, nodes)
    columns = d_gates.shape[-1]
    runs = scales.new_empty(order.shape[0] // RUN, 2, columns)
    d_pre, node_scales = d_gates.new_empty(nodes, 2, columns), scales.new_empty(nodes, 2)
    launch = _sum_launch(columns)
    sum_runs_kernel[(2 * runs.shape[0],)](d_gates, scales, order, ordered, runs, **launch)
    sum_by_node_kernel[(2 * nodes,)](d_gates, scales, order, ptr, runs, d_pre, node_scales, **launch)
    return d_pre, node_scales


def _weight_gradient(
    d_gates: Tensor, scales: Tensor, inputs: Tensor, hidden: int, width: int, strides: tuple[int, int], bias: int
) -> Tensor:
    """Partial sums, each over 256 rows or more, and no more of them than the card runs at once."""
    count, units = d_gates.shape[0], padded(hidden)
    launch = _weight_launch(units, d_gates.dtype == torch.float32)
    tiles = cdiv(width + bias, launch["DEPTH"]) * 4 * units // launch["COLUMNS"]
    parts = max(1, min(count // 256, max(4, processors(inputs.device)) // tiles))
    span = cdiv(count, parts * launch["ROWS"]) * launch["ROWS"]
    partial = scales.new_empty(parts, 2, 4 * hidden * (width + bias))
    weight_gradient_kernel[tiles, 2, parts](
        d_gates, scales, inputs, partial, count, span, width, *strides, bias, hidden, units, **launch
    )
    return partial


def _input_gradient(d_pre: Tensor, scales: Tensor, x: Tensor, weights: Tensor, sizes: dict[str, int]) -> Tensor:
    d_x, nodes, width = torch.empty_like(x), d_pre.shape[0], x.shape[-1]
    launch = _input_launch(width, d_pre.dtype == torch.float32)
    grid = (cdiv(nodes, launch["ROWS"]) * cdiv(width, launch["DEPTH"]),)
    input_gradient_kernel[grid](d_pre, scales, weights, d_x, nodes, width, **sizes, **launch)
    return d_x


def _project_launch(units: int) -> dict[str, Any]:
    return {"ROWS": 64, "COLUMNS": min(4 * units, 128), "DEPTH": 32}


def _steps_launch(units: int, exact: bool, device: torch.device) -> dict[str, Any]:
    """A step is bound by latency, so tiles are small and their gathers start ahead where there is room for them."""
    rows, stages = 16, 1
    if _spare_memory(units, exact, device) >= 56 * 1024:
        rows, stages = (32, 2) if units == 64 and not exact else (16, 3)
    approx = not (exact or interpreting() or torch.version.hip)
    return {"APPROX": approx, "ROWS": rows, "STAGES": stages, "num_warps": 8 if units > 64 else 4}


def _sum_launch(columns: int) -> dict[str, Any]:
    return {"W": columns, "RUN": RUN, "UNROLL": 4, "num_warps": max(1, columns // 256)}


def _weight_launch(units: int, exact: bool) -> dict[str, Any]:
    return {"ROWS": 32 if exact else 64, "COLUMNS": min(4 * units, 128 if exact else 256), "DEPTH": 64, "STAGES": 3}


def _input_launch(width: int, exact: bool) -> dict[str, Any]:
    return {"ROWS": 64, "COLUMNS": 32 if exact else 64, "DEPTH": min(padded(width), 128)}


def _allocate_pre(x: Tensor, hidden: int, exact: bool) -> Tensor:
    nodes = x.shape[0] if x.dim() == 2 else x.shape[0] * x.shape[1]
    return x.new_empty(nodes, 2, 4 * padded(hidden), dtype=torch.float32 if exact else torch.float16)


@functools.cache
def _spare_memory(units: int, exact: bool, device: torch.device) -> int:
    """The shared memory that the backward pass leaves. It holds 8 gates' weights, or 5 past 64 units."""
    total = 163 * 1024  # an A100's, for the interpreter
    if device.type == "cuda":
        total = getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 64 * 1024)
    return total - (8 if units <= 64 else 5) * units**2 * (4 if exact else 2) - 3 * 1024


def _sizes(weights: Tensor, hidden: int) -> dict[str, int]:
    return {"SIDE": weights.shape[1], "K": hidden, "KP": padded(hidden)}
