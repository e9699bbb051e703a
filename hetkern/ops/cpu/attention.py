"""Attention and the biclique scan on `csrc/cpu`.

The kernels take float32, with widths and the heads of scores padded to multiples of 8.
"""

from typing import Any

import torch
from torch import Tensor

from hetkern.graph.layout import Layout
from hetkern.graph.rows import Rows, Shared
from hetkern.ops.padding import padded, trimmed
from hetkern.ops.scoring import Gradients, Scoring, Sums

_native = torch.ops.hetkern_cpu


def attention_fwd(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, train: bool
) -> tuple[Tensor, Sums | None]:
    _, heads, width = h.shape
    values, s_src, s_dst = _padded(h), _padded(s_src), _padded(s_dst)
    out = values.new_empty(layout.num_dst, *values.shape[1:])
    lean, stats = (torch.empty_like(out), out.new_empty(len(out), 2, s_dst.shape[1])) if train else (None, None)
    rows, scanned = layout.by_dst, _scan(layout, values, s_src, s_dst, scoring, backward=False)
    tensors = [values, s_src, s_dst, out, lean, stats]
    _run_rows(_native.attention_fwd, layout, rows, scoring, scanned, tensors, backward=False)
    out = trimmed(out, width)
    sums = None if lean is None or stats is None else Sums(out, trimmed(lean, width), trimmed(stats, heads))
    return out.to(h.dtype), sums


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    _, heads, width = h.shape
    grad, values, s_src, s_dst = _padded(grad), _padded(h), _padded(s_src), _padded(s_dst)
    packed, d_dst = s_dst.new_empty(len(s_dst), 4, s_dst.shape[1]), torch.empty_like(s_dst)
    _native.attention_bwd_nodes(grad, *map(_padded, sums), s_dst, packed, d_dst, scoring.slope)
    d_h, d_src = torch.empty_like(values), torch.empty_like(s_src)
    d_terms = [x if x is None else x.new_empty(len(x), s_src.shape[1]) for x in scoring.edge_terms]
    scanned = _scan(layout, grad, packed, s_src, scoring, backward=True)
    tensors = [grad, values, s_src, packed, d_h, d_src, *d_terms]
    _run_rows(_native.attention_bwd, layout, layout.by_src, scoring, scanned, tensors, backward=True)
    d_score, d_weight = (d if d is None else trimmed(d, heads) for d in d_terms)
    d_h = trimmed(d_h, width).to(h.dtype)
    return Gradients(d_h, trimmed(d_src, heads), trimmed(d_dst, heads), d_score, d_weight)


def _scan(
    layout: Layout, values: Tensor, column_stats: Tensor, row_scores: Tensor, scoring: Scoring, backward: bool
) -> list[Tensor | None]:
    rows = layout.by_src if backward else layout.by_dst
    if rows.shared is None or not scoring.can_scan:
        return [None] * 3
    entries, padded_heads = len(rows.shared.row), row_scores.shape[1]
    peak = values.new_zeros(len(rows.shared.ptr) - 1, padded_heads)
    scanned: list[Tensor | None] = [
        peak,
        values.new_empty(entries, 2, *values.shape[1:]),
        values.new_zeros(entries, 2, padded_heads),
    ]
    _native.biclique_scan(_tensors_of(rows), scanned, values, column_stats, row_scores, scoring.slope, backward)
    return scanned


def _run_rows(
    kernel: Any,
    layout: Layout,
    rows: Rows,
    scoring: Scoring,
    scanned: list[Tensor | None],
    tensors: list[Tensor | None],
    backward: bool,
) -> None:
    terms = [x if x is None else _padded(x) for x in scoring.edge_terms]
    by_edge = [scoring.seed, *scoring.per_place(layout, backward), *terms]
    visited = rows.num_edges if scanned[0] is None else rows.num_explicit
    kernel(_tensors_of(rows), by_edge, scanned, tensors, *scoring.numbers, visited)


def _tensors_of(rows: Rows) -> list[Tensor | None]:
    return [rows.indptr, rows.indices, *(rows.shared or [None] * len(Shared._fields))]


def _padded(x: Tensor) -> Tensor:
    return padded(x if x.dtype == torch.float32 else x.float(), 8)
