"""Index arithmetic that graph building shares."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetkern.backend import why_unusable

MAX_NODES = 2**31 - 1
# Keys sorted in one call. Torch sorts fewer than 2^31, and needs about 32 bytes for each.
SORT_CHUNK = 1 << 27
# Up to here, a GPU is quicker to search for each position than the host is to launch the passes that spare it that.
FEW_POSITIONS = 1 << 20


def whole_number(name: str, value: Any, low: int, high: int = MAX_NODES) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, got {value:,}")
    return value


def check_integers(name: str, value: Tensor | np.ndarray, dims: int) -> Tensor:
    """The argument as a dense int32 or int64 tensor of that many dimensions, or an error that names it."""
    if isinstance(value, np.ndarray):
        value = torch.tensor(value.copy())
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        came = value.layout if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a dense tensor of integers, got {came}")
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    if value.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimension(s), got shape {list(value.shape)}")
    return value if value.dtype in (torch.int32, torch.int64) else value.long()


def check_ids(ids: Tensor, counts: dict[str, int]) -> None:
    """Raises IndexError unless row k of `ids` lies in [0, count k). The keys say what the rows hold."""
    if ids.numel():
        # One launch on a GPU; the CPU vectorises only the separate reductions.
        extremes = torch.stack((ids.amin(1), ids.amax(1)) if ids.is_cpu else ids.aminmax(dim=1)).tolist()
        for (what, count), low, high in zip(counts.items(), *extremes, strict=True):
            if low < 0 or high >= count:
                raise IndexError(f"{what} is out of range: got {low if low < 0 else high} for {count} nodes")


def sent(table: np.ndarray | list[Any], device: torch.device) -> Tensor:
    """On the device, without waiting for it. CUDA has read unpinned memory by the time the call returns."""
    return torch.as_tensor(table, device="cpu").to(device, non_blocking=device.type == "cuda")


def offsets(counts: Tensor) -> Tensor:
    """int64 [n + 1]: where each of n runs starts, then their total."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def owners(ptr: Tensor, total: int) -> Tensor:
    """int32 [total]: for each position, the run of `ptr` that holds it."""
    if total <= FEW_POSITIONS and not _native(ptr):
        return _owners_of(ptr, torch.arange(total, device=ptr.device))
    runs = torch.arange(len(ptr) - 1, dtype=torch.int32, device=ptr.device)
    return runs.repeat_interleave(ptr.diff(), output_size=total)


def spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The positions `starts[i] + arange(lengths[i])` of every i in turn, and the i of each."""
    owner = torch.repeat_interleave(lengths)
    shift = starts - (lengths.cumsum(0) - lengths)
    return shift[owner].add_(torch.arange(len(owner), device=owner.device)), owner


def take_spans(values: Tensor, starts: Tensor, lengths: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """The offsets of these spans, and their values one after another. A `total` length spares a wait for the GPU."""
    ptr = offsets(lengths)
    total = int(ptr[-1]) if total is None else total
    shift = starts - ptr[:-1]
    if total > FEW_POSITIONS and max(total, len(values)) < 2**31:
        shift, lengths = shift.int(), lengths.int()
    at = shift.repeat_interleave(lengths, output_size=total)
    return ptr, values.index_select(0, at.add_(torch.arange(total, dtype=at.dtype, device=at.device)))


def starts_of(ordered: Tensor, groups: int) -> Tensor:
    """int64 [groups + 1]: where each id in [0, groups) starts among these rising ones."""
    return torch.searchsorted(ordered, torch.arange(groups + 1, dtype=ordered.dtype, device=ordered.device))


def pair_keys(first: Tensor, second: Tensor) -> Tensor:
    """int64: each pair of ids as one number, which sorts by `first` and then by `second`."""
    return torch.add(second, first.long(), alpha=1 << 32)


def sorted_keys(keys: Tensor) -> Tensor:
    """NumPy's sort is vectorised, and several times as fast as torch's on the CPU."""
    return torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values


def group_by(keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """A stable sort of int32 keys in [0, groups): `order[ptr[k]:ptr[k + 1]]` lists where k stands."""
    device, count = keys.device, len(keys)
    position = torch.int32 if count < 2**31 else torch.int64
    if _native(keys):
        ptr, order = keys.new_empty(groups + 1, dtype=torch.int64), keys.new_empty(count, dtype=position)
        torch.ops.hetkern_cpu.group_by(keys.contiguous(), ptr, order)
        return ptr, order
    if count <= SORT_CHUNK:
        ordered, order = keys.sort(stable=True)
        return starts_of(ordered, groups), order.to(position)
    chunks = keys.split(SORT_CHUNK)
    ptr = offsets(sum((chunk.bincount(minlength=groups) for chunk in chunks), keys.new_zeros(groups).long()))
    cursor, order = ptr[:-1].clone(), keys.new_empty(count, dtype=position)
    for nth, chunk in enumerate(chunks):
        ordered, local = chunk.sort(stable=True)
        local_ptr = starts_of(ordered, groups)
        target = (cursor - local_ptr[:-1])[ordered] + torch.arange(len(chunk), device=device)
        order[target] = (local + nth * SORT_CHUNK).to(position)
        cursor += local_ptr.diff()
    return ptr, order


def transpose(indptr: Tensor, indices: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """The pointers and int32 indices of a CSR matrix's transpose, in which each row rises."""
    if len(indices) <= FEW_POSITIONS and not _native(indices):
        ordered, order = indices.sort(stable=True)
        return starts_of(ordered, columns), _owners_of(indptr, order)
    ptr, order = group_by(indices, columns)
    return ptr, owners(indptr, len(indices)).index_select(0, order)


def _owners_of(ptr: Tensor, positions: Tensor) -> Tensor:
    return torch.searchsorted(ptr[1:], positions, right=True, out_int32=True)


def _native(tensor: Tensor) -> bool:
    return tensor.is_cpu and why_unusable("cpu") is None
