"""`bilstm_mean` in Triton: project each node once, then gather and recur in one kernel.

What passes between the kernels is float16 (see `bilstm_scaled`), or float32 where `exact` forbids TF32.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import interpreting
from hetkern.kernels.bilstm_linear import input_gradient_kernel, project_kernel, weight_gradient_kernel
from hetkern.kernels.bilstm_scaled import sum_by_node_kernel, sum_runs_kernel
from hetkern.kernels.bilstm_steps import bilstm_steps_bwd_kernel, bilstm_steps_fwd_kernel
from hetkern.kernels.tiles import cdiv, padded, processors
from hetkern.ops.lstm_weights import rows_and_slots

RUN = 64  # sorted slots of one node that a program sums ahead


def takes(hidden: int, exact: bool, device: torch.device) -> bool:
    """Whether one side's recurrent weights fit on chip."""
    return _spare_memory(padded(hidden), exact, device) >= 16 * 1024


def allocate_saved(x: Tensor, neighbours: Tensor | None, hidden: int, exact: bool) -> list[Tensor]:
    """The projected nodes, each step's h and c, and the rows' lengths."""
    rows, slots = rows_and_slots(x, neighbours)
    pre = _allocate_pre(x, hidden, exact)
    return [pre, pre.new_empty(rows * slots, 2, 2, padded(hidden)), x.new_empty(rows, dtype=torch.int32)]


def bilstm_mean_fwd(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, train: bool
) -> tuple[Tensor, list[Tensor]]:
    saved = allocate_saved(x, neighbours, hidden, exact) if train else []
    pre, states, lengths = saved or (_allocate_pre(x, hidden, exact), None, None)
    (rows, slots), nodes, width = rows_and_slots(x, neighbours), len(pre), x.shape[-1]
    sizes, out = _sizes(weights, hidden), x.new_empty(rows, 2 * hidden)
    with torch.cuda.device_of(x):
        launch = _project_launch(sizes["KP"])
        grid = (cdiv(nodes, launch["ROWS"]) * 8 * sizes["KP"] // launch["COLUMNS"],)
        project_kernel[grid](x, weights, pre, nodes, width, **sizes, **launch)
        w_hh = weights.to(pre.dtype)[:, 4 * hidden * width :]
        launch = _steps_launch(rows, sizes["KP"], exact, x.device)
        bilstm_steps_fwd_kernel[cdiv(rows, launch["ROWS"]), 2](
            pre, w_hh, neighbours, out, states, lengths, rows, slots, nodes, **sizes, **launch
        )
    return out, saved


def bilstm_mean_bwd(
    grad: Tensor, x: Tensor, neighbours: Tensor | None, weights: Tensor, saved: list[Tensor], input_grad: bool
) -> tuple[Tensor | None, Tensor]:
    pre, states, lengths = saved
    (rows, slots), width, hidden = rows_and_slots(x, neighbours), x.shape[-1], grad.shape[1] // 2
    sizes, exact = _sizes(weights, hidden), pre.dtype == torch.float32
    units, start_hh, start_bias = sizes["KP"], 4 * hidden * width, 4 * hidden * (width + hidden)
    with torch.cuda.device_of(x):
        rounded = weights.to(pre.dtype)
        d_gates = pre.new_empty(rows * slots, 2, 4 * units)
        scales = pre.new_zeros(rows * slots, 2, dtype=torch.float32)
        launch = _steps_launch(rows, units, exact, x.device)
        bilstm_steps_bwd_kernel[cdiv(rows, launch["ROWS"]), 2](
            pre,
            rounded[:, start_hh:],
            neighbours,
            states,
            lengths,
            grad,
            d_gates,
            scales,
            rows,
            slots,
            **sizes,
            **launch,
        )
        parts = scales.new_empty(_parts(rows * slots, weights.shape[1], x.device), *weights.shape)
        _weight_gradient(d_gates, scales, states, (hidden, 4 * units, 2 * units), parts[..., start_hh:], None, sizes)
        if neighbours is not None:
            d_gates, scales = _sum_by_node(d_gates, scales, neighbours, len(pre))
        _weight_gradient(d_gates, scales, x, (width, width, 0), parts, parts[..., start_bias:], sizes)
        return _input_gradient(d_gates, scales, x, rounded, sizes) if input_grad else None, parts.sum(0)


def _sum_by_node(d_gates: Tensor, scales: Tensor, neighbours: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    # The radix sort takes a pass for each byte. An id that this cast changes is in a bad row, whose scales are 0.
    key = torch.int16 if nodes < 2**15 else torch.int32
    ordered, order = neighbours.view(-1).to(key).sort(stable=True)
    ptr = torch.searchsorted(ordered, torch.arange(nodes + 1, dtype=key, device=order.device))
    columns = d_gates.shape[-1]
    runs = scales.new_empty(len(order) // RUN, 2, columns)
    d_pre, node_scales = d_gates.new_empty(nodes, 2, columns), scales.new_empty(nodes, 2)
    launch = _sum_launch(columns)
    sum_runs_kernel[(2 * len(runs),)](d_gates, scales, order, ordered, runs, **launch)
    sum_by_node_kernel[(2 * nodes,)](d_gates, scales, order, ptr, runs, d_pre, node_scales, **launch)
    return d_pre, node_scales


def _weight_gradient(
    d_gates: Tensor,
    scales: Tensor,
    inputs: Tensor,
    width_and_strides: tuple[int, int, int],
    d_weight: Tensor,
    d_bias: Tensor | None,
    sizes: dict[str, int],
) -> None:
    count, parts, exact = len(d_gates), len(d_weight), d_gates.dtype == torch.float32
    launch = _weight_launch(sizes["KP"], exact)
    span = cdiv(count, parts * launch["ROWS"]) * launch["ROWS"]
    features = width_and_strides[0] + (d_bias is not None)
    tiles = cdiv(features, launch["DEPTH"]) * 4 * sizes["KP"] // launch["COLUMNS"]
    weight_gradient_kernel[tiles, 2, parts](
        d_gates, scales, inputs, d_weight, d_bias, count, span, *width_and_strides, **sizes, **launch
    )


def _input_gradient(d_pre: Tensor, scales: Tensor, x: Tensor, weights: Tensor, sizes: dict[str, int]) -> Tensor:
    d_x, nodes, width = torch.empty_like(x), len(d_pre), x.shape[-1]
    launch = _input_launch(width, d_pre.dtype == torch.float32)
    grid = (cdiv(nodes, launch["ROWS"]) * cdiv(width, launch["DEPTH"]),)
    input_gradient_kernel[grid](d_pre, scales, weights, d_x, nodes, width, **sizes, **launch)
    return d_x


def _project_launch(units: int) -> dict[str, Any]:
    return {"ROWS": 64, "COLUMNS": min(4 * units, 128), "DEPTH": 32}


def _steps_launch(rows: int, units: int, exact: bool, device: torch.device) -> dict[str, Any]:
    """A step is bound by latency, so tiles are small and their gathers start two steps ahead where they fit."""
    stages = 3 if _spare_memory(units, exact, device) >= (80 if exact else 40) * 1024 else 1
    approx = not (exact or interpreting() or torch.version.hip)
    return {"APPROX": approx, "ROWS": 16, "STAGES": stages, "num_warps": 4}


def _sum_launch(columns: int) -> dict[str, Any]:
    return {"W": columns, "RUN": RUN, "UNROLL": 4, "num_warps": max(1, columns // 256)}


def _weight_launch(units: int, exact: bool) -> dict[str, Any]:
    return {"ROWS": 32 if exact else 64, "COLUMNS": min(4 * units, 128), "DEPTH": 64, "STAGES": 3}


def _input_launch(width: int, exact: bool) -> dict[str, Any]:
    return {"ROWS": 64, "COLUMNS": 32 if exact else 64, "DEPTH": min(padded(width), 128)}


def _parts(slots: int, side: int, device: torch.device) -> int:
    """The weights' gradient is summed in parts, enough to fill the card, that take 64 MiB at most."""
    return max(1, min(slots // 256, max(2, processors(device)), 2**23 // side))


def _allocate_pre(x: Tensor, hidden: int, exact: bool) -> Tensor:
    nodes = x.shape[0] if x.dim() == 2 else x.shape[0] * x.shape[1]
    return x.new_empty(nodes, 2, 4 * padded(hidden), dtype=torch.float32 if exact else torch.float16)


@functools.cache
def _spare_memory(units: int, exact: bool, device: torch.device) -> int:
    """The shared memory left beside the recurrent weights, which the backward pass holds both ways round."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    total = getattr(card, "shared_memory_per_block_optin", 64 * 1024) if card else 227 * 1024
    return total - 2 * 4 * units**2 * (4 if exact else 2)


def _sizes(weights: Tensor, hidden: int) -> dict[str, int]:
    return {"SIDE": weights.shape[1], "K": hidden, "KP": padded(hidden)}
