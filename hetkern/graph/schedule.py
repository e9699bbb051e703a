"""Cuts rows into segments of like length, so that the GPU's work is even whatever the degrees."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.indexing import offsets, owners, spans

# Cutting stops once a GPU has this many segments to fill itself with, which also bounds the scratch.
_ENOUGH_SEGMENTS = 1 << 16
_SHORTEST_CUT = 256
TILE = 64
STRIDE = 16  # the columns in a bucket of the scan's sort, on average


class Ranges(NamedTuple):
    """Runs of `indices`, each of which belongs to one row."""

    row: Tensor  # int32
    start: Tensor  # int64
    length: Tensor  # int64
    salt: Tensor | None  # int32
    entry: Tensor | None  # the biclique entry that a shared range stands for; negative for a row's own range


class Schedule(NamedTuple):
    """Segments, longest first. A row of several pieces gives each a scratch slot and is merged afterwards."""

    row: Tensor  # int32 [segments]
    start: Tensor  # int64 [segments]
    length: Tensor  # int32 [segments]
    slot: Tensor  # int32 [segments]; -1 where the segment is its whole row
    salt: Tensor | None  # int32 [segments]
    entry_slot: Tensor | None  # int32 [entries]: the same for each scanned biclique entry
    cut_row: Tensor  # int32 [cut rows], those with most pieces first
    cut_slot: Tensor  # int32 [cut rows]: the first of the row's slots
    cut_pieces: Tensor  # int32 [cut rows]
    slots: int


class Tiles:
    """The bicliques' columns in runs of TILE, for the GPU's scan.

    Args:
        nodes: int32, block after block.
        sizes: int64: the number of columns in each block.
    """

    def __init__(self, nodes: Tensor, sizes: Tensor) -> None:
        self.nodes, self.sizes, self.ptr = nodes, sizes, offsets(sizes)
        tile_ptr = offsets((sizes + TILE - 1) // TILE)
        count, self.pairs = torch.stack([tile_ptr[-1], sizes.square().sum()]).tolist()
        self.block = owners(tile_ptr, count)
        self.tables = self.block, tile_ptr, self.ptr, nodes

    @cached_property
    def sample(self) -> "Tiles":
        """One of every STRIDE columns of each block, at a scattered place so that no period in the nodes matters."""
        counts = (self.sizes + STRIDE - 1) // STRIDE
        nth, block = spans(torch.zeros_like(counts), counts)
        # The middle of a square. A multiple of nth alone falls into step with some periods.
        scattered = nth * STRIDE + ((nth * 0x9E3779B1 % 2**31).square() >> 27) % STRIDE
        return Tiles(self.nodes[torch.minimum(self.ptr[block] + scattered, self.ptr[block + 1] - 1)], counts)


def plan(ranges: Ranges, num_rows: int, num_edges: int, scan: bool) -> Schedule:
    """The schedule for visiting `num_edges` edges. With `scan`, a shared range is one piece and no segment."""
    row, start, length, salt, entry = ranges
    # The square root balances a huge range's longest segment against the merge of its pieces.
    edges = length.float()  # not torch's default dtype, which may be too narrow
    pieces = torch.minimum(edges.sqrt(), edges / max(_SHORTEST_CUT, num_edges // _ENOUGH_SEGMENTS)).ceil_().long()
    if entry is None:
        per_row = pieces.clamp_(min=1)  # an empty row is written too
        is_cut = in_cut_row = per_row > 1
    else:
        if scan:
            pieces.masked_fill_(entry >= 0, 1)
        per_row = pieces.new_zeros(num_rows).index_add_(0, row, pieces)
        pieces += (per_row == 0).index_select(0, row)
        is_cut = per_row > 1
        in_cut_row = is_cut.index_select(0, row)
    slot = (pieces * in_cut_row).cumsum(0).sub_(pieces).where(in_cut_row, -1)
    entry_slot = None
    if scan and entry is not None:
        entry_slot = slot.new_empty(len(slot)).index_copy_(0, entry.long() + num_rows, slot)[num_rows:].int()
        pieces.masked_fill_(entry >= 0, 0)

    cut_row = is_cut.nonzero().flatten()
    cut_pieces = per_row.index_select(0, cut_row)
    ptr, cut_ptr = offsets(pieces), offsets(cut_pieces)
    segments, slots = torch.stack([ptr[-1], cut_ptr[-1]]).tolist()
    owner = owners(ptr, segments)
    first, pieces, start, length, slot = torch.stack([ptr[:-1], pieces, start, length, slot]).index_select(1, owner)
    nth = torch.arange(segments, device=owner.device).sub_(first)
    done = nth * length
    start, length = start + done // pieces, (done % pieces + length) // pieces

    # Among equal lengths, segments that read the same columns stand together and share cache lines.
    order = torch.sub(start, length, alpha=1 << 40).argsort(stable=True)
    owner = owner.index_select(0, order)
    cut_pieces, by_pieces = cut_pieces.int().sort(descending=True, stable=True)
    return Schedule(
        owner if entry is None else row.index_select(0, owner),
        start.index_select(0, order),
        length.int().index_select(0, order),
        slot.add_(nth).int().index_select(0, order),
        None if salt is None else salt.index_select(0, owner),
        entry_slot,
        cut_row.int().index_select(0, by_pieces),
        cut_ptr.int().index_select(0, by_pieces),
        cut_pieces,
        slots,
    )
