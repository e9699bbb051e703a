"""What the two GPU backends of attention share: a pass's tensors, in the order that their kernels take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetkern.graph.layout import Layout
from hetkern.graph.rows import Rows
from hetkern.graph.schedule import Schedule
from hetkern.ops.scoring import Scoring, Sums


class Pass(NamedTuple):
    """One walk over a side of the graph."""

    rows: Rows
    num_segments: int
    segments: tuple[Any, ...]  # (row, start, length, slot), or the CSR pointers alone in place of start
    by_edge: tuple[Any, ...]  # (seed, salts, segment salts, edge ids, edge_score, edge_weight)
    cuts: tuple[Tensor, Tensor, Tensor] | None  # (row, first slot, pieces)
    slots: int

    @staticmethod
    def over(layout: Layout, scoring: Scoring, backward: bool, scan: bool = False) -> "Pass":
        rows = layout.by_src if backward else layout.by_dst
        plan: Schedule | None = rows.scan if scan else rows.walk
        salts, edge_ids = scoring.per_place(layout, backward)
        segment_salts = None if plan is None or salts is None else plan.salt
        by_edge = scoring.seed, salts, segment_salts, edge_ids, scoring.edge_score, scoring.edge_weight
        if plan is None:
            return Pass(rows, rows.num_rows, (None, rows.indptr, None, None), by_edge, None, 0)
        cuts = (plan.cut_row, plan.cut_slot, plan.cut_pieces) if plan.slots else None
        return Pass(rows, plan.row.shape[0], plan[:4], by_edge, cuts, plan.slots)


def forward_results(h: Tensor, s_dst: Tensor, slots: int, train: bool) -> tuple[tuple[Any, ...], Sums | None]:
    """(out, exact, lean, stats, parts, part_stats) with None for what is not needed, and the sums among them."""
    (_, heads, width), rows, empty = h.shape, s_dst.shape[0], s_dst.new_empty
    out = h.new_empty(rows, heads, width)
    scratch = (empty(slots, 1 + train, heads, width), empty(slots, 3, heads)) if slots else (None, None)
    if not train:
        return (out, None, None, None, *scratch), None
    exact = None if h.dtype == torch.float32 else empty(rows, heads, width)
    sums = Sums(out if exact is None else exact, empty(rows, heads, width), empty(rows, 2, heads))
    return (out, exact, sums.lean, sums.stats, *scratch), sums


def backward_results(h: Tensor, s_src: Tensor, slots: int) -> tuple[Any, ...]:
    """(d_h, d_s_src, parts, part_scores)."""
    scratch = (s_src.new_empty(slots, *h.shape[1:]), s_src.new_empty(slots, h.shape[1])) if slots else (None, None)
    return torch.empty_like(h), torch.empty_like(s_src), *scratch
