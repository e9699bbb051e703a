"""Finds out whether Triton can compile and launch a kernel on this machine."""

import torch
import triton.language as tl

from hetkern.backend import device_for
from hetkern.kernels.launch import launchable


@launchable()
def probe_kernel(flag: tl.tensor) -> None:
    tl.store(flag, 1)


def probe() -> None:
    """Raises whatever stops Triton from running."""
    probe_kernel[(1,)](torch.empty(1, dtype=torch.int32, device=device_for("triton")))
