"""Replays a step from a CUDA graph, which removes the cost of launching its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only


class Captured:
    """`step`, run as it is for the first `warmup` calls and from a CUDA graph after them.

    Every call takes effect exactly once, so the results are those of calling `step` itself. Off the GPU it is
    just called. The step must not wait for the device, and may depend on the host only through its
    arguments, which are tensors and constants in any nest of tuples, lists and dicts. Each set of shapes and constants
    gets a graph of its own. A training step sets its gradients to None first.

    What a call returns is overwritten by the next call, also of a step that shares memory with this one.

    Args:
        share: a step that never runs at the same time, whose working memory this one reuses.
    """

    def __init__(
        self, step: Callable[..., Any], device: torch.device, warmup: int = 2, share: "Captured | None" = None
    ) -> None:
        self.step, self.device, self.warmup = step, device, warmup
        self._calls: dict[tuple[Any, ...], int] = {}
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        if device.type == "cuda":
            self._stream: torch.cuda.Stream = share._stream if share else torch.cuda.Stream(device)
            self._pool: Any = share._pool if share else torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Any) -> Any:
        if self.device.type != "cuda":
            return self.step(*inputs)
        leaves, nest = tree_flatten(inputs)
        shapes = nest, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if shapes not in self._graphs:
            self._calls[shapes] = self._calls.get(shapes, 0) + 1
            if self._calls[shapes] <= self.warmup:
                return self._warm_up(inputs)
            self._graphs[shapes] = self._capture(inputs)
        graph, held, result = self._graphs[shapes]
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

    def _capture(self, inputs: tuple[Any, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        graph, held = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, inputs)
        # "thread_local" lets a loader's thread go on using the GPU meanwhile.
        with torch.cuda.device(self.device), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            result = self.step(*held)
        return graph, [x for x in tree_flatten(held)[0] if isinstance(x, Tensor)], result
