"""Attention and the biclique scan on `csrc/cpu`.

The scores that the kernels gather for each edge are padded to whole groups of heads.
"""

from typing import Any

import torch
from torch import Tensor

from hetkern.graph.layout import Layout
from hetkern.graph.rows import Rows, Shared
from hetkern.ops.padding import padded
from hetkern.ops.scoring import Gradients, Scoring, Sums

_native = torch.ops.hetkern_cpu


def attention_fwd(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, train: bool
) -> tuple[Tensor, Sums | None]:
    s_src, out = _in_groups(s_src), h.new_empty(layout.num_dst, *h.shape[1:])
    sums = None
    if train:
        lean = s_dst.new_empty(out.shape)
        exact = out if out.dtype == torch.float32 else torch.empty_like(lean)
        sums = Sums(exact, lean, s_dst.new_empty(layout.num_dst, 2, h.shape[1]))
    scanned = _scan(layout, h, s_src, s_dst, scoring, backward=False)
    tensors = [h, out, s_src, s_dst, *(sums or [None] * 3)]
    _run_rows(_native.attention_fwd, layout, layout.by_dst, scoring, scanned, tensors, backward=False)
    return out, sums


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    heads = h.shape[1]
    packed, d_dst = s_dst.new_empty(layout.num_dst, 4, heads + -heads % _group(heads)), torch.empty_like(s_dst)
    _native.attention_bwd_nodes(grad, *sums, s_dst, packed, d_dst, scoring.slope)
    d_h, d_src, d_terms = torch.empty_like(h), torch.empty_like(s_src), scoring.empty_edge_gradients()
    scanned = _scan(layout, grad, packed, s_src, scoring, backward=True)
    tensors = [grad, h, d_h, s_src, packed, d_src, *d_terms]
    _run_rows(_native.attention_bwd, layout, layout.by_src, scoring, scanned, tensors, backward=True)
    return Gradients(d_h, d_src, d_dst, *d_terms)


def _scan(
    layout: Layout, values: Tensor, column_stats: Tensor, row_scores: Tensor, scoring: Scoring, backward: bool
) -> list[Tensor | None]:
    rows = layout.by_src if backward else layout.by_dst
    if rows.shared is None or not scoring.can_scan:
        return [None] * 3
    entries, heads = len(rows.shared.row), row_scores.shape[1]
    peak = row_scores.new_zeros(len(rows.shared.ptr) - 1, heads)
    scanned: list[Tensor | None] = [
        peak,
        row_scores.new_empty(entries, 2, *values.shape[1:]),
        row_scores.new_zeros(entries, 2, heads),
    ]
    _native.biclique_scan(tensors_of(rows), scanned, values, column_stats, row_scores, scoring.slope, backward)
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
    terms = [x if x is None else _in_groups(x) for x in scoring.edge_terms]
    by_edge = [scoring.seed, *scoring.per_place(layout, backward), *terms]
    visited = rows.num_edges if scanned[0] is None else rows.num_explicit
    kernel(tensors_of(rows), by_edge, scanned, tensors, *scoring.numbers, visited)


def tensors_of(rows: Rows) -> list[Tensor | None]:
    return [rows.indptr, rows.indices, *(rows.shared or [None] * len(Shared._fields))]


def _group(heads: int) -> int:
    """`Shape::group` of csrc/cpu/rows.h."""
    return 8 if heads > 4 else 4 if heads > 2 else heads


def _in_groups(scores: Tensor) -> Tensor:
    return padded(scores, _group(scores.shape[1]))
