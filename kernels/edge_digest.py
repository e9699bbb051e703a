"""The edge digest in Triton: one launch for any number of relations."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.kernels.draws import mix
from hetkern.kernels.launch import launchable
from hetkern.ops.edge_digest import EdgeList

_BLOCK = 512
_MOST_PROGRAMS = 2048  # for each relation; enough to saturate the memory of a large card


@triton.jit
def _load_ids(end: tl.tensor, edge: tl.tensor, live: tl.tensor) -> tl.tensor:
    address, at = tl.load(end), edge * tl.load(end + 1)
    if tl.load(end + 2) == 8:
        ids = tl.load(address.to(tl.pointer_type(tl.int64)) + at, live, 0)
    else:
        ids = tl.load(address.to(tl.pointer_type(tl.int32)) + at, live, 0).to(tl.int64)
    return ids


@launchable(do_not_specialize=["key", "total"])
def edge_digest_fwd_kernel(
    table: tl.tensor,
    summary: tl.tensor,
    packed: tl.tensor,
    key: tl.int64,
    total: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Program (r, p) reads every num_programs(1)-th block of relation r. Integer sums repeat in any order."""
    src_end = table + tl.program_id(0) * 12
    dst_end, count, first = src_end + 5, tl.load(src_end + 10), tl.load(src_end + 11)
    num_src, num_dst = tl.load(src_end + 3), tl.load(dst_end + 3)
    start = tl.program_id(1).to(tl.int64) * BLOCK
    if start < count:
        digest = tl.zeros([BLOCK], tl.int64)
        out_of_range, loops = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        while start < count:
            edge = start + tl.arange(0, BLOCK)
            live, place = edge < count, first + edge
            src, dst = _load_ids(src_end, edge, live), _load_ids(dst_end, edge, live)
            digest += tl.where(live, mix(((src << 32) + dst + place * key).to(tl.uint64)).to(tl.int64), 0)
            out_of_range += (live & ((src < 0) | (src >= num_src) | (dst < 0) | (dst >= num_dst))).to(tl.int32)
            loops += (live & (src == dst)).to(tl.int32)
            if packed is not None:
                tl.store(packed + place, (src + tl.load(src_end + 4)).to(tl.int32), live)
                tl.store(packed + total + place, (dst + tl.load(dst_end + 4)).to(tl.int32), live)
            start += tl.num_programs(1) * BLOCK
        tl.atomic_add(summary, tl.sum(digest), sem="relaxed")
        tl.atomic_add(summary + 1, tl.sum(out_of_range).to(tl.int64), sem="relaxed")
        tl.atomic_add(summary + 2, tl.sum(loops).to(tl.int64), sem="relaxed")


def edge_digest_fwd(lists: Sequence[EdgeList], table: Tensor, key: int, packed: Tensor | None) -> Tensor:
    summary = table.new_zeros(3)
    blocks = max(edges.src.ids.shape[0] for edges in lists) // _BLOCK + 1
    total = 0 if packed is None else packed.shape[1]
    with torch.cuda.device_of(table):
        edge_digest_fwd_kernel[len(lists), min(blocks, _MOST_PROGRAMS)](table, summary, packed, key, total, _BLOCK)
    return summary
