"""Replays a step from a CUDA graph, which removes the cost of launching its kernels."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from hetkern.backend import Replaying
from hetkern.ops.collector import collector_paused

_MOST_SHAPES = 8
_Replay = tuple[torch.cuda.CUDAGraph, list[Tensor], Any]  # a graph, the tensors that it reads, and its result


@dataclass
class _Form:
    """What is known of the step for one set of argument shapes."""

    calls: int = 1
    waits: bool = False
    replay: _Replay | None = None


class Captured:
    """`step`, run as it is for the first `warmup` calls and from a CUDA graph after them.

    Every call takes effect exactly once, so results match those of `step`, up to rounding. Off the GPU it is just
    called, and so, with a warning, is a step that waits for the GPU. It may depend on the host only through its
    arguments, which are tensors and constants in any nest of tuples, lists and dicts. Each set of shapes and
    constants gets a graph of its own, up to eight. A training step sets its gradients to None first.

    What a call returns is overwritten by the next call, also of a step that shares memory with this one.

    Args:
        warmup: at least 1. The first call may wait for the GPU while it fills caches, so only later ones are watched.
        share: a step that never runs at the same time, whose working memory this one reuses.
    """

    def __init__(
        self, step: Callable[..., Any], device: torch.device, warmup: int = 2, share: "Captured | None" = None
    ) -> None:
        self.step, self.device, self.warmup = Replaying()(step), device, warmup
        self._forms: dict[Hashable, _Form] = {}
        if device.type == "cuda":
            self._stream: torch.cuda.Stream = share._stream if share else torch.cuda.Stream(device)
            self._pool: Any = share._pool if share else torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Any) -> Any:
        if self.device.type != "cuda":
            return self.step(*inputs)
        leaves, nest = tree_flatten(inputs)
        shapes = nest, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        form = self._forms.get(shapes)
        if form is None and len(self._forms) < _MOST_SHAPES:
            self._forms[shapes] = _Form()
            return self._warm_up(inputs)
        if form is None or form.waits:
            return self.step(*inputs)
        form.calls += 1
        if form.calls <= self.warmup:
            return self._rehearse(inputs, form)
        graph, held, result = form.replay = form.replay or self._capture(inputs)
        if held:
            torch._foreach_copy_(held, [x for x in leaves if isinstance(x, Tensor)])
        graph.replay()
        return result

    def _warm_up(self, inputs: tuple[Any, ...]) -> Any:
        """On the stream of the capture, because libraries set up their workspaces for each stream."""
        caller = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            result = self.step(*inputs)
        caller.wait_stream(self._stream)
        return result

    def _rehearse(self, inputs: tuple[Any, ...], form: _Form) -> Any:
        """Looks for a wait for the GPU. In a capture it would fail, and leave the process unable to go on.

        The step's other warnings are dropped here, having been shown in its first call.
        """
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._warm_up(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits := [warning for warning in seen or () if "synchronizing CUDA operation" in str(warning.message)]:
            form.waits = True
            place = f"{waits[0].filename}:{waits[0].lineno}"
            warnings.warn(f"a step waits for the GPU at {place}, so it runs without a CUDA graph", stacklevel=3)
        return result

    def _capture(self, inputs: tuple[Any, ...]) -> _Replay:
        graph, held = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, inputs)
        # "thread_local" lets a loader's thread go on using the GPU meanwhile.
        with (
            collector_paused(),
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
        ):
            result = self.step(*held)
        return graph, [x for x in tree_flatten(held)[0] if isinstance(x, Tensor)], result
