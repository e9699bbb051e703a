"""Attention on `csrc/cuda`, which walks bicliques as shared ranges."""

from typing import Any

import torch
from torch import Tensor

from hetkern.graph.layout import Layout
from hetkern.ops.padding import padded, trimmed
from hetkern.ops.scheduled import Pass, backward_results, forward_results
from hetkern.ops.scoring import Gradients, Scoring, Sums


def attention_fwd(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, train: bool
) -> tuple[Tensor, Sums | None]:
    width, work = h.shape[2], Pass.over(layout, scoring, backward=False)
    h = padded(h, 16 // h.element_size())
    results, sums = forward_results(h, s_dst, work.slots, train)
    _launch(torch.ops.hetkern_cuda.attention_fwd, work, scoring, [h, s_src, s_dst, *results])
    return trimmed(results[0], width), sums and Sums(trimmed(sums.exact, width), trimmed(sums.lean, width), sums.stats)


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    width, work = h.shape[2], Pass.over(layout, scoring, backward=True)
    grad, h, exact, lean = (padded(x, 16 // h.element_size()) for x in (grad, h, sums.exact, sums.lean))
    packed, d_dst = s_dst.new_empty(*s_dst.shape, 4), torch.empty_like(s_dst)
    results, d_terms = backward_results(h, s_src, work.slots), scoring.empty_edge_gradients()
    tensors = [grad, h, s_src, s_dst, exact, lean, sums.stats, packed, d_dst, *d_terms, *results]
    _launch(torch.ops.hetkern_cuda.attention_bwd, work, scoring, tensors)
    return Gradients(trimmed(results[0], width), results[1], d_dst, *d_terms)


def _launch(kernel: Any, work: Pass, scoring: Scoring, tensors: list[Any]) -> None:
    seed, salts, segment_salts, *terms = work.by_edge
    walk = [work.rows.indices, *work.segments, segment_salts, *(work.cuts or [None] * 3)]
    with torch.cuda.device_of(tensors[0]):
        kernel(
            walk,
            [seed, salts, *terms],
            tensors,
            *scoring.numbers,
            work.num_segments,
            torch.cuda.current_stream().cuda_stream,
        )
