"""The attention scores of several paths on `csrc/cpu/path_scores.cpp`, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.ops.padding import floats
from hetkern.ops.paths import Wiring

_native = torch.ops.hetkern_cpu


def path_scores_fwd(h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring) -> tuple[Any, Any]:
    rows, (_, heads, width), num_src = floats(h), h.shape, sum([wiring.sizes[table] for table in wiring.sources])
    sources = rows.new_empty(num_src, heads, width) if wiring.copies_sources else None
    scores = rows.new_empty(num_src, heads), rows.new_empty(sum(wiring.num_dst), heads)
    _native.path_scores_fwd(rows, floats(att_src), floats(att_dst), *wiring, sources, *scores)
    return (h if sources is None else sources.to(h.dtype), *scores), ()


def path_scores_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Any, h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring
) -> tuple[Tensor, ...]:
    h = floats(h)
    d_h, d_att = torch.empty_like(h), h.new_empty(2, *att_src.shape)
    _native.path_scores_bwd(h, floats(att_src), floats(att_dst), *wiring, *map(floats, grads), d_h, d_att)
    return d_h, *d_att.unbind()
