"""Finds out whether the CUDA library runs on this machine's card and driver."""

import torch


def probe() -> None:
    """Raises whatever stops it from running."""
    torch.ops.hetkern_cuda.probe(torch.cuda.current_stream().cuda_stream)
