"""`bilstm_mean` in threaded SIMD C++, which works in float32 on widths padded to whole vectors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetkern.ops.cpu.project import project_bwd, project_fwd
from hetkern.ops.lstm_weights import rows_and_slots, unpack_weights
from hetkern.ops.neighbour_table import row_lengths
from hetkern.ops.padding import LINE_FLOATS
from hetkern.ops.scoring import Scoring

# Projecting a node ahead costs about as much as projecting it this many times inside the kernel.
_USES_TO_PROJECT = 2
_NO_DROPOUT = Scoring(0.0, 0.0, None, None, None)


class _Problem(NamedTuple):
    """The kernels' first arguments."""

    table: Tensor  # x as [1, nodes, width], or each side's W_ih x + b as [2, nodes, 4 units]
    neighbours: Tensor | None
    lengths: Tensor
    weights: Tensor  # [2, units + width + 1, 4 units]: W_hh', W_ih' and b, less W_ih' once projected
    slots: int


def takes(hidden: int, exact: bool, device: torch.device) -> bool:
    return True


def allocate_saved(x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool) -> list[Tensor]:
    return []


def bilstm_mean_fwd(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, train: bool
) -> tuple[Tensor, list[Tensor]]:
    problem, _, sound = _prepare(x, neighbours, _stack(weights, hidden))
    out = x.new_empty(len(problem.lengths), 2 * hidden, dtype=torch.float32)
    torch.ops.hetkern_cpu.bilstm_mean_fwd(*problem, _by_side(out))
    if sound is not None and not sound.all():
        out[~sound] = torch.nan
    return out.to(x.dtype), []


def bilstm_mean_bwd(
    grad: Tensor, x: Tensor, neighbours: Tensor | None, weights: Tensor, saved: list[Tensor], input_grad: bool
) -> tuple[Tensor | None, Tensor]:
    hidden, width = grad.shape[1] // 2, x.shape[-1]
    stacked = _stack(weights, hidden)
    problem, used, _ = _prepare(x, neighbours, stacked)
    units, teams = stacked.shape[2] // 4, min((torch.get_num_threads() + 1) // 2, len(grad) // 24 + 1)
    parts = stacked.new_zeros(teams * 2, problem.weights.shape[1], 4 * units + LINE_FLOATS)[..., : 4 * units]
    d_table: Any = stacked.new_empty(problem.table.shape) if input_grad or used is not None else None
    torch_weights = _spread(problem.weights[:, :-1].mT)
    torch.ops.hetkern_cpu.bilstm_mean_bwd(*problem, _by_side(grad.float()), torch_weights, parts, d_table)
    d_stacked = parts.unflatten(0, (teams, 2)).sum(0)
    if used is None:
        d_x = d_table[0, :, :width].to(x.dtype).contiguous().view_as(x) if input_grad else None
    else:
        d_used, d_ih, d_bias = project_bwd([d_table], (), (input_grad, True, True), *_projection(x[used], stacked))
        d_stacked = torch.cat([d_stacked[:, :units], d_ih, d_bias[:, None]], 1)
        d_x = None if d_used is None else torch.zeros_like(x).index_copy_(0, used, d_used[:, :width].to(x.dtype))
    return d_x, _unstack(d_stacked, hidden, width).to(weights.dtype)


def _prepare(x: Tensor, neighbours: Tensor | None, stacked: Tensor) -> tuple[_Problem, Tensor | None, Tensor | None]:
    """The kernels' arguments, the nodes that were projected ahead if any were, and which rows are sound."""
    rows, slots = rows_and_slots(x, neighbours)
    if neighbours is None:
        lengths, sound = x.new_full((rows,), slots, dtype=torch.int64), None
    else:
        lengths, sound = row_lengths(neighbours, len(x))
        longest = max(int(lengths.max()), 1)
        present = torch.arange(longest, device=x.device) < lengths[:, None]
        neighbours, slots = torch.where(present, neighbours[:, :longest].long(), len(x)), longest
        is_used = neighbours.flatten().bincount(minlength=len(x) + 1) > 0
        used = is_used[:-1].nonzero()[:, 0]
        if _USES_TO_PROJECT * len(used) < lengths.sum():
            units = stacked.shape[2] // 4
            (pre,), _ = project_fwd(*_projection(x[used], stacked))
            ranks = (is_used.cumsum(0) - 1).take(neighbours)
            return _Problem(pre, ranks, lengths, _spread(stacked[:, : units + 1]), slots), used, sound
    table = _padded(x.flatten(0, -2))[None]
    return _Problem(table, neighbours, lengths, _spread(stacked), slots), None, sound


def _projection(x: Tensor, stacked: Tensor) -> tuple[Tensor, Tensor, Tensor, Scoring, torch.dtype]:
    """The arguments with which `project` gives each side's W_ih x + b."""
    return _padded(x), stacked[:, stacked.shape[2] // 4 : -1], stacked[:, -1], _NO_DROPOUT, torch.float32


def _stack(weights: Tensor, hidden: int) -> Tensor:
    """[2, units + width + 1, 4 units]: W_hh', W_ih' and the bias, padded with zeros."""
    w_ih, w_hh, b_ih, b_hh = unpack_weights(weights.float(), hidden)
    stacked = torch.cat([_padded(w_hh).mT, _padded(w_ih).mT, (b_ih + b_hh)[:, None]], 1)
    return _padded(stacked.unflatten(2, (4, hidden))).flatten(2)


def _unstack(stacked: Tensor, hidden: int, width: int) -> Tensor:
    units = stacked.shape[2] // 4
    stacked = stacked.unflatten(2, (4, units))[..., :hidden].flatten(2)
    w_hh, w_ih, bias = stacked[:, :hidden].mT, stacked[:, units : units + width].mT, stacked[:, -1]
    return torch.cat([w_ih.flatten(1), w_hh.flatten(1), bias, bias], 1)


def _padded(values: Tensor) -> Tensor:
    spare = -values.shape[-1] % LINE_FLOATS
    return pad(values.float(), (0, spare)) if spare else values.float()


def _spread(weights: Tensor) -> Tensor:
    """A copy whose rows are an odd number of cache lines apart, so that a column does not crowd a few cache sets."""
    *outer, columns = weights.shape
    return weights.new_empty(*outer, columns | LINE_FLOATS)[..., :columns].copy_(weights)


def _by_side(values: Tensor) -> Tensor:
    return values.unflatten(1, (2, -1)).transpose(0, 1)
