"""Replays a layer's kernels from CUDA graphs, where launching them takes longer than running them.

A replay reads copies of its inputs and returns copies of its results, so a caller cannot tell it from a plain call.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.scoring import draw_seed
from hetkern.pyg.recording import Recording, may_record
from hetkern.pyg.step import Kept, Step, Tensors, run_step

_PLAIN_CALLS = 10  # before a capture, which a short-lived graph would not repay
_KINDS_OF_CALL = 4  # followed for one layer on one adjacency, and again for the results that its losses reach
# Each replay holds its working memory for as long as its layer and its adjacency live. These bound that, in elements
# of the sources and messages: for one replay, for all together, and the least that one counts for.
_LARGEST, _BUDGET, _SMALLEST = 1 << 22, 1 << 24, 1 << 19

_calls: WeakKeyDictionary[nn.Module, WeakKeyDictionary[Adjacency, dict[Hashable, "int | _Replay"]]]
_calls = WeakKeyDictionary()
_live: weakref.WeakSet["_Replay"] = weakref.WeakSet()
_reserved = 0  # the sizes of the live replays, and of the dead whose memory torch may still hold
_lock = threading.RLock()


def run_replayed(step: Step, layer: nn.Module, adjacency: Adjacency, inputs: Tensors, seeded: bool) -> Tensors:
    """The results of a layer's step, from a replay once equal steps have come often enough.

    `inputs[0]` holds a row of features for each node of some type.
    """
    seed = draw_seed(adjacency.device) if seeded else None
    return run_step(_replay_of(step, layer, adjacency, seed, inputs) if inputs[0].is_cuda else step, seed, inputs)


def _replay_of(step: Step, layer: nn.Module, adjacency: Adjacency, seed: Tensor | None, inputs: Tensors) -> Step:
    size = (adjacency.num_src + adjacency.num_dst) * inputs[0].shape[1]
    if size > _LARGEST or not _is_plain_training(inputs):
        return step
    stream, precision = torch.cuda.current_stream(adjacency.device), torch.backends.cuda.matmul.fp32_precision
    key = step, stream.cuda_stream, precision, *[x.shape for x in inputs]
    with _lock:
        calls = _calls.setdefault(layer, WeakKeyDictionary()).setdefault(adjacency, {})
        replay = calls.get(key, 0)
        if isinstance(replay, int) and (key in calls or len(calls) < _KINDS_OF_CALL):
            size = max(size, _SMALLEST)
            due = replay >= _PLAIN_CALLS and may_record() and _reserve(size)
            calls[key] = replay = _Replay(step, size, seed, inputs) if due else replay + 1
    return step if isinstance(replay, int) else _Call(replay)


def _is_plain_training(inputs: Tensors) -> bool:
    """Whether this is a float32 forward pass on the main thread that nothing captures, checkpoints or inspects."""
    return (
        torch.is_grad_enabled()
        and threading.current_thread() is threading.main_thread()
        and all(x.dtype == torch.float32 for x in inputs)
        and any(x.requires_grad for x in inputs)
        and not torch.is_anomaly_enabled()
        and not torch.cuda.is_current_stream_capturing()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and torch._C._current_graph_task_id() == -1
        and torch._C._len_torch_dispatch_stack() == 0
    )


def _reserve(size: int) -> bool:
    """Whether one more replay fits. Torch neither reuses nor returns a dead one's memory until its cache is emptied."""
    global _reserved
    held = sum(replay.size for replay in _live)
    if held + size > _BUDGET:
        return False
    if _reserved + size > 2 * _BUDGET:
        torch.cuda.empty_cache()
        _reserved = held
    _reserved += size
    return True


class _Replay:
    """A step's forward pass, and its backward pass for each set of results, which reads what that last left behind."""

    def __init__(self, step: Step, size: int, seed: Tensor | None, inputs: Tensors) -> None:
        self.step, self.size, self.turn = step, size, 0
        self._forward = Recording(lambda seed, inputs: step.forward(seed, inputs, True), seed, inputs)
        self._backward: dict[tuple[bool, ...], Recording] = {}
        _live.add(self)

    def forward(self, seed: Tensor | None, inputs: Tensors) -> Tensors:
        self.turn += 1
        return self._forward.replay(seed, inputs)[0]

    def backward(self, grads: Tensors) -> Tensors:
        def run(_: None, given: Tensors) -> Tensors:
            return self.step.backward(forward.seed, forward.tensors, forward.result[1], _placed(given, grads))

        forward, reached, given = self._forward, tuple([x is not None for x in grads]), _present(grads)
        if reached not in self._backward:
            if len(self._backward) == _KINDS_OF_CALL or not may_record():
                return run(None, given)
            self._backward[reached] = Recording(run, None, given, forward.graph.pool())
        found = self._backward[reached].replay(None, given)
        return _placed(_copies(_present(found)), found)


class _Call:
    """One use of a replay, as a step."""

    def __init__(self, replay: _Replay) -> None:
        self._replay, self._turn = replay, 0

    def forward(self, seed: Tensor | None, inputs: Tensors, train: bool) -> tuple[Tensors, Kept]:
        with _lock:
            results, self._turn = self._replay.forward(seed, inputs), self._replay.turn
            return _copies(results), ()

    def backward(self, seed: Tensor | None, inputs: Tensors, kept: Kept, grads: Tensors) -> Tensors:
        with _lock:
            if self._replay.turn != self._turn:  # another forward pass came in between
                self._replay.forward(seed, inputs)
            return self._replay.backward(grads)

    def twin(self, seed: Tensor | None, reached: Sequence[bool], *inputs: Tensor) -> Tensors:
        return self._replay.step.twin(seed, reached, *inputs)


def _copies(tensors: Tensors) -> Tensors:
    """Clones, in one launch."""
    return torch._foreach_mul(list(tensors), 1)


def _present(tensors: Tensors) -> Tensors:
    return [x for x in tensors if x is not None]


def _placed(tensors: Tensors, like: Tensors) -> Tensors:
    """Undoes `_present(like)`."""
    rest = iter(tensors)
    return [None if x is None else next(rest) for x in like]
