"""What the samplers and loaders do with their arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetkern.backend import choose, exact_device, kernels
from hetkern.graph.fields import as_tensor, check_type
from hetkern.graph.indexing import check_ids, check_integers

Ids = Tensor | np.ndarray | Sequence[int]
Device = torch.device | str | int | None


def kernels_for(op: str, backend: str | None, device: torch.device) -> Any:
    """The module that runs a sampling op on this device."""
    return kernels(choose(backend, device, offered=("triton", "cpu", "torch")), op)


def device_or(default: torch.device, device: Device) -> torch.device:
    return default if device is None else exact_device(device)


def node_ids(name: str, ids: Ids, count: int, device: torch.device) -> Tensor:
    """Contiguous int64 ids on the device, each of which is in [0, count), from ids or a mask over the nodes."""
    ids = as_tensor(name, ids)
    if ids.dtype == torch.bool and ids.shape == (count,):
        ids = ids.nonzero()[:, 0]
    ids = check_integers(name, ids, dims=1)
    check_ids(ids[None], {f"a node in {name}": count})
    return ids.to(device, torch.int64).contiguous()


def typed_ids(
    name: str, ids: Mapping[str, Ids], num_nodes: Mapping[str, int], device: torch.device
) -> dict[str, Tensor]:
    """The ids of each type named, in the graph's order of types."""
    if not isinstance(ids, Mapping):
        raise TypeError(f"{name} must be a dict from node types to ids, got {type(ids).__name__}")
    if not ids:
        raise ValueError(f"{name} must name at least one node type, got none")
    for kind in ids:
        check_type(name, kind, num_nodes)
    return {kind: node_ids(f"{name}[{kind!r}]", ids[kind], n, device) for kind, n in num_nodes.items() if kind in ids}
