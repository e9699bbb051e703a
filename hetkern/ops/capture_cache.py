"""A cache of things on a device that never frees what a CUDA graph may still read."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_keeper: ContextVar[list[Any] | None] = ContextVar("keeper", default=None)


@contextmanager
def kept_by_caller() -> Iterator[list[Any]]:
    """Lists the values that a capture asks for, to be kept for as long as its graph rather than for good."""
    values: list[Any] = []
    token = _keeper.set(values)
    try:
        yield values
    finally:
        _keeper.reset(token)


class CaptureCache:
    """Keeps the `limit` most recent values, and any that was asked for while a CUDA graph was being captured."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._recent: OrderedDict[Hashable, Any] = OrderedDict()
        self._captured: dict[Hashable, Any] = {}

    def get(self, key: Hashable, device: torch.device, make: Callable[[], Any]) -> Any:
        if key in self._captured:
            return self._captured[key]
        value = self._recent.pop(key, None)
        if value is None:
            with torch.inference_mode(False):
                value = make()
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if (keeper := _keeper.get()) is not None:
            keeper.append(value)
        (self._captured if capturing and keeper is None else self._recent)[key] = value
        if len(self._recent) > self.limit:
            self._recent.popitem(last=False)
        return value

    def discard(self, key: Hashable) -> None:
        self._recent.pop(key, None)
        self._captured.pop(key, None)
