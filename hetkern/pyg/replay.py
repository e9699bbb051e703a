"""Replays a layer's kernels from CUDA graphs, where launching them takes longer than running them.

A replay reads copies of its inputs and returns a copy of its result, so a caller cannot tell it from a plain call.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import choose
from hetkern.graph.adjacency import Adjacency
from hetkern.ops.collector import collector_paused

Step = Callable[..., Tensor]  # (seed or None, *inputs) -> result, differentiable and free of waits for the GPU

_PLAIN_CALLS = 3  # before a capture, which a short-lived graph would not repay
_KINDS_OF_CALL = 8  # followed for one adjacency
# Each replay holds its working memory for as long as its adjacency lives. These bound that, in elements of the
# sources and messages: for one replay, for all together, and the least that one counts for.
_LARGEST, _BUDGET, _SMALLEST = 1 << 22, 1 << 24, 1 << 19

_calls: weakref.WeakKeyDictionary[Adjacency, dict[Hashable, "int | _Replay"]] = weakref.WeakKeyDictionary()
_live: weakref.WeakSet["_Replay"] = weakref.WeakSet()
_lock = threading.RLock()


def run_replayed(
    step: Step, key: Hashable, adjacency: Adjacency, seed: Tensor | None, inputs: Sequence[Tensor]
) -> Tensor:
    """`step(seed, *inputs)`, which may depend on nothing else but the key and the adjacency.

    `inputs[0]` holds a row of features for each node.
    """
    size = (adjacency.num_src + adjacency.num_dst) * inputs[0].shape[1:].numel()
    if not (0 < size <= _LARGEST and _is_plain_training(inputs)):
        return step(seed, *inputs)
    stream, precision = torch.cuda.current_stream(adjacency.device), torch.backends.cuda.matmul.fp32_precision
    key = key, stream.cuda_stream, precision, *(x.shape for x in inputs)
    with _lock:
        calls = _calls.setdefault(adjacency, {})
        replay = calls.get(key, 0)
        if isinstance(replay, int) and (key in calls or len(calls) < _KINDS_OF_CALL):
            size = max(size, _SMALLEST)
            due = replay >= _PLAIN_CALLS and size + sum(other.size for other in _live) <= _BUDGET
            calls[key] = replay = _Replay(step, adjacency, size, seed, inputs) if due else replay + 1
    return step(seed, *inputs) if isinstance(replay, int) else _Replayed.apply(replay, step, seed, *inputs)


def _is_plain_training(inputs: Sequence[Tensor]) -> bool:
    """Whether this is a float32 forward pass on Triton that nothing captures, checkpoints or inspects."""
    return (
        inputs[0].is_cuda
        and torch.is_grad_enabled()
        and all(x.dtype == torch.float32 for x in inputs)
        and any(x.requires_grad for x in inputs)
        and choose(None, inputs[0].device) == "triton"
        and not (torch.is_autocast_enabled("cuda") or torch.is_anomaly_enabled())
        and not torch.cuda.is_current_stream_capturing()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and torch._C._current_graph_task_id() == -1
        and torch._C._len_torch_dispatch_stack() == 0
    )


class _Replay:
    """A step's forward and backward pass as two CUDA graphs. The second reads what the first last left behind."""

    def __init__(
        self, step: Step, adjacency: Adjacency, size: int, seed: Tensor | None, inputs: Sequence[Tensor]
    ) -> None:
        self.size, self.turn = size, 0
        self._layout = adjacency.layout  # the graphs read it, also in a backward pass that outlives the adjacency
        self._seed, self._inputs = None if seed is None else seed.clone(), [x.detach().clone() for x in inputs]
        with torch.cuda.device(adjacency.device), torch.autograd.set_multithreading_enabled(False):
            # A plain run first makes whatever the backward pass prepares on first use.
            leaves = [x.detach().requires_grad_() for x in self._inputs]
            out = step(self._seed, *leaves)
            self._grad = torch.zeros_like(out)
            torch.autograd.grad(out, leaves, self._grad)

            leaves = [x.detach().requires_grad_() for x in self._inputs]
            caller, stream = torch.cuda.current_stream(), torch.cuda.Stream()
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                with _capturing() as self._forward:
                    out = step(self._seed, *leaves)
                with _capturing(self._forward.pool()) as self._backward:
                    grads = torch.autograd.grad(out, leaves, self._grad, retain_graph=True)
                    self._flat_grads = torch.cat([grad.flatten() for grad in grads])
            caller.wait_stream(stream)
        self._out = out.detach()
        _live.add(self)

    def forward(self, seed: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
        torch._foreach_copy_(self._inputs, list(inputs))
        if self._seed is not None and seed is not None:
            self._seed.copy_(seed)
        self._forward.replay()
        self.turn += 1
        return self._out.clone()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        self._grad.copy_(grad)
        self._backward.replay()
        return torch._utils._unflatten_dense_tensors(self._flat_grads.clone(), self._inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, step: Step, seed: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(seed, *inputs)
        with _lock:
            out = replay.forward(seed, inputs)
            ctx.replay, ctx.step, ctx.turn = replay, step, replay.turn
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # second derivatives
            inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            return None, None, None, *torch.autograd.grad(ctx.step(seed, *inputs), inputs, grad, create_graph=True)
        with _lock:
            if ctx.replay.turn != ctx.turn:  # another forward pass came in between
                ctx.replay.forward(seed, inputs)
            return None, None, None, *ctx.replay.backward(grad)


@contextmanager
def _capturing(pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the caller's memory cache."""
    graph = torch.cuda.CUDAGraph()
    with collector_paused():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
