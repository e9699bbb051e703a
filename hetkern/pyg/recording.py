"""A few kernels as a CUDA graph, captured in the middle of a program that knows nothing of it."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures.thread import _worker
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import Replaying
from hetkern.graph.memory import available_bytes
from hetkern.ops.capture_cache import kept_by_caller
from hetkern.ops.collector import collector_paused
from hetkern.pyg.step import Tensors

_ROOM = 1 << 30  # bytes
_outlived: list[torch.cuda.CUDAGraph] = []


class Recording:
    """`run(seed, tensors)`, which must not wait for the GPU in its second call, on buffers of its own.

    Unlike `torch.cuda.graph`, this neither waits for the device nor, as a rule, empties the caller's memory cache.

    Attributes:
        seed, tensors: the buffers.
        result: what `run` returned. Each replay writes it anew.
    """

    def __init__(
        self, run: Callable[[Any, Tensors], Any], seed: Tensor | None, tensors: Tensors, pool: Any = None
    ) -> None:
        self.graph, device = torch.cuda.CUDAGraph(), tensors[0].device
        _outlived.clear()
        weakref.finalize(self, _let_go, self.graph)
        with torch.cuda.device(device), torch.no_grad(), Replaying():
            # Not made in the capture: under torch's deterministic algorithms, each replay would fill them with NaN.
            self.seed = None if seed is None else seed.clone()
            self.tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            run(self.seed, self.tensors)  # compiles, and makes whatever is prepared on first use
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if available_bytes(device) - cached < _ROOM:  # a capture can neither use nor free what torch has cached
                torch.cuda.empty_cache()
            caller, stream = torch.cuda.current_stream(), _capture_stream(device)
            stream.wait_stream(caller)  # beginning a capture writes the state of torch's generator
            with torch.cuda.stream(stream), collector_paused(), kept_by_caller() as self._cached:
                self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.result = run(self.seed, self.tensors)
                finally:
                    self.graph.capture_end()
            caller.wait_stream(stream)

    def replay(self, seed: Tensor | None, tensors: Tensors) -> Any:
        if self.seed is not None and seed is not None:
            self.seed.copy_(seed)
        torch._foreach_copy_(self.tensors, list(tensors))
        self.graph.replay()
        return self.result


def may_record() -> bool:
    """Whether each thread but the main one is a daemon, or an idle worker such as `torch.compile` leaves behind.

    During a capture, another thread fails if it draws random numbers on that GPU or waits for all of it.
    """
    idle = {ident for ident, frame in sys._current_frames().items() if frame.f_code is _worker.__code__}
    return all(x.daemon or x.ident in idle or x is threading.main_thread() for x in threading.enumerate())


def _let_go(graph: torch.cuda.CUDAGraph) -> None:
    """The collector may find a dead layer during the caller's own capture, which freeing a graph would spoil."""
    if torch.cuda.is_current_stream_capturing():
        _outlived.append(graph)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch lends the same 32 streams of a priority to everyone, and another thread's work on ours would be lost."""
    return torch.cuda.Stream(device, priority=-2)
