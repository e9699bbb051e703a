"""Tables of neighbours: [rows, slots] node ids, each row padded at its end with -1."""

import torch
from torch import Tensor


def check_neighbours(neighbours: Tensor, nodes: int) -> None:
    """Refuses an id that is out of range or follows a -1. Does nothing while a CUDA graph is being captured."""
    if not neighbours.numel() or (neighbours.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    low, high = torch.stack(torch.aminmax(neighbours)).tolist()
    if low < -1 or high >= nodes:
        raise IndexError(f"neighbours is out of range: got {low if low < -1 else high} for {nodes} nodes (-1 pads)")
    if low == -1:
        padding = neighbours < 0
        gaps = padding[:, :-1] > padding[:, 1:]
        if gaps.any():
            row = int(gaps.nonzero()[0, 0])
            raise ValueError(f"-1 may only pad the end of a row of neighbours, but in row {row} an id follows it")


@torch.library.custom_op("hetkern::checked_neighbours", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def checked_neighbours_op(neighbours: Tensor, nodes: int) -> Tensor:
    """The check for torch.compile, which would drop an op whose result is not used."""
    check_neighbours(neighbours, nodes)
    return neighbours.clone()


@checked_neighbours_op.register_fake
def _(neighbours: Tensor, nodes: int) -> Tensor:
    return torch.empty_like(neighbours)


def row_lengths(neighbours: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Each row's count of neighbours, and whether it is sound: ids in range, then -1s. A bad row counts as empty."""
    known = (neighbours >= 0) & (neighbours < nodes)
    lengths = known.sum(1)
    present = torch.arange(neighbours.shape[1], device=neighbours.device) < lengths[:, None]
    sound = torch.where(present, known, neighbours == -1).all(1)
    return lengths * sound, sound


def narrow_to_table(x: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """For an x with more rows than the table has slots: a row for each slot, and the table that indexes those.

    Shapes stay fixed and nothing reaches the host. All uses of a node point to one of its copies, so the other
    copies add exact zeros to its gradient, in whatever order. Padding and bad ids pass through.
    """
    ids = neighbours.flatten().long()
    slot = torch.arange(ids.shape[0], device=ids.device)
    known = (ids >= 0) & (ids < x.shape[0])
    node = torch.where(known, ids, slot)
    first_slot = slot.new_empty(x.shape[0]).scatter_reduce_(0, node, slot, "amin", include_self=False)
    return x.index_select(0, node), torch.where(known, first_slot[node], ids).view(neighbours.shape)
