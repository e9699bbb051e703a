"""A checkpoint is one safetensors file, so loading it runs no code."""

import json
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

VERSION = 1
_RECORD = "hetkern-checkpoint"


class Checkpoint(NamedTuple):
    record: dict[str, Any]  # JSON values
    tensors: dict[str, Tensor]

    def encode(self) -> bytes:
        text = json.dumps({"version": VERSION, **self.record}).encode()
        record = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        return safetensors.torch.save({_RECORD: record, **on_host(self.tensors)})

    @staticmethod
    def decode(data: bytes, name: str) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load(data)
            record = json.loads(tensors.pop(_RECORD).numpy().tobytes())
            version = record.pop("version")
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"{name} is damaged or is not a hetkern checkpoint ({error})") from error
        if version != VERSION:
            raise ValueError(f"{name} has format version {version}, and this hetkern reads {VERSION}; upgrade it")
        return Checkpoint(record, tensors)


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies that share no memory, as safetensors wants them."""
    return {k: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, x in tensors.items()}
