"""The processes of one job, as torchrun starts them."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    """This process's device and place. Every rank must make the same calls; alone, they cost nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, count: int) -> range:
        """This rank's part of `range(count)`."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. It is differentiable: each rank's gradient reaches all."""
        return tensor if self.size == 1 else _Sum.apply(tensor)

    def tally(self, *numbers: int) -> Sequence[int]:
        """Each number's sum over ranks, without waiting for a GPU."""
        return numbers if self.size == 1 else self.sum(torch.tensor(numbers)).tolist()

    def gather(self, part: Tensor, count: int) -> Tensor:
        """All `count` rows, from each rank's `share` of them. It is differentiable."""
        if self.size == 1:
            return part
        own = self.share(count)
        padding = (0, 0) * (part.dim() - 1) + (own.start, count - own.stop)
        return self.sum(torch.nn.functional.pad(part, padding))

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's bytes."""
        if self.size == 1:
            return data
        (length,) = self.tally(len(data) if self.rank == 0 else 0)
        buffer = bytearray(data if self.rank == 0 else length)
        if length:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=0)
        return bytes(buffer)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def setup_context(*_: object) -> None:
        pass

    @staticmethod
    def backward(_: object, grad: Tensor) -> Tensor:  # type: ignore[override]
        return _Sum.apply(grad)


@contextmanager
def join(device: str | None = None) -> Iterator[World]:
    """Joins the job that torchrun describes in the environment, if any. The default device is this rank's GPU."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(chosen)
        return
    # NCCL refuses ranks that share a GPU.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    own_gpu = chosen.type == "cuda" and local_ranks <= (torch.cuda.device_count() if device in (None, "cuda") else 1)
    # Torch imports this on its own, and its default arguments would then hold the group. Gloo's threads would
    # outlive the job, and at times abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpu else "gloo")
    try:
        yield World(chosen, dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise ConnectionError(f"rank {dist.get_rank()} lost contact with another rank: {error}") from error
        raise
    dist.destroy_process_group()


def choose_device(name: str | None) -> torch.device:
    """The device "cpu", "cuda" or "cuda:N"; by default a GPU where there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and not gpus):
        return torch.device("cpu")
    if name in (None, "cuda") and gpus:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    if name is None or name not in known:
        raise ValueError(f"device must be one that this machine has ({', '.join(known)}), got {name!r}")
    return torch.device(name)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"{device} ({threads} thread{'s' * (threads > 1)})"
