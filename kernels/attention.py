"""Launches attention's Triton kernels. hetkern/ops/scoring.py gives the contract."""

from typing import Any

import torch
from torch import Tensor

from hetkern.backend import Replaying
from hetkern.graph.layout import Layout
from hetkern.kernels.attention_backward import (
    attention_bwd_kernel,
    attention_bwd_merge_kernel,
    attention_bwd_nodes_kernel,
)
from hetkern.kernels.attention_forward import attention_fwd_kernel, attention_fwd_merge_kernel
from hetkern.kernels.attention_lanes import lane_grid, lane_shape
from hetkern.kernels.biclique_scan import biclique_scan_bwd, biclique_scan_fwd
from hetkern.ops.scheduled import Pass, backward_results, forward_results
from hetkern.ops.scoring import Gradients, Scoring, Sums


def attention_fwd(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, train: bool
) -> tuple[Tensor, Sums | None]:
    scan = scoring.can_scan and worth_scanning(layout, h)
    work = Pass.over(layout, scoring, backward=False, scan=scan)
    results, sums = forward_results(h, s_dst, work.slots, train)
    with torch.cuda.device_of(h):
        if scan:
            biclique_scan_fwd(work.rows, h, s_src, s_dst, float(scoring.slope), results)
        if work.num_segments:
            shape = walk_shape(h)
            attention_fwd_kernel[lane_grid(work.num_segments, shape)](
                h,
                s_src,
                s_dst,
                work.rows.indices,
                work.segments,
                work.by_edge,
                results,
                work.num_segments,
                *scoring.numbers,
                **shape,
            )
        _merge(attention_fwd_merge_kernel, work, results)
    return results[0], sums


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    scan, slope = scoring.can_scan and worth_scanning(layout, h), float(scoring.slope)
    work = Pass.over(layout, scoring, backward=True, scan=scan)
    results, d_dst = backward_results(h, s_src, work.slots), torch.empty_like(s_dst)
    d_terms = scoring.empty_edge_gradients()
    packed = torch.empty_like(sums.stats, dtype=torch.int64)
    with torch.cuda.device_of(h):
        shape = lane_shape(*h.shape[1:])
        attention_bwd_nodes_kernel[lane_grid(layout.num_dst, shape)](
            grad, (*sums,), s_dst, packed, d_dst, layout.num_dst, slope, **shape
        )
        if scan:
            biclique_scan_bwd(work.rows, grad, h, s_src, s_dst, packed, slope, results)
        if work.num_segments:
            shape = walk_shape(grad)
            attention_bwd_kernel[lane_grid(work.num_segments, shape)](
                grad,
                h,
                s_src,
                packed,
                work.rows.indices,
                work.segments,
                work.by_edge,
                d_terms,
                results,
                work.num_segments,
                *scoring.numbers,
                **shape,
            )
        _merge(attention_bwd_merge_kernel, work, results)
    return Gradients(results[0], results[1], d_dst, *d_terms)


def worth_scanning(layout: Layout, h: Tensor) -> bool:
    """In edges of 64 features, an entry costs 20 and the scan's launches 10 million, or 1 million when replayed."""
    if (blocks := layout.bicliques) is None:
        return False
    saved = layout.num_edges - layout.num_explicit - 20 * (blocks.src.shape[0] + blocks.dst.shape[0])
    return saved * max(1, h.shape[1] * h.shape[2] / 64) > (1e6 if Replaying.depth else 1e7)


def walk_shape(gathered: Tensor) -> dict[str, Any]:
    """One warp a program. Deeper unrolling hides the cache's latency, but loses once the features outgrow it."""
    _, heads, width = gathered.shape
    return lane_shape(heads, width, gathered.element_size(), 1) | {"UNROLL": 4 if gathered.nbytes <= 1 << 25 else 2}


def _merge(kernel: Any, work: Pass, results: tuple[Any, ...]) -> None:
    if work.cuts is not None:
        count, shape = work.cuts[0].shape[0], lane_shape(*results[0].shape[1:])
        kernel[lane_grid(count, shape)](work.cuts, results, count, UNROLL=4, **shape)
