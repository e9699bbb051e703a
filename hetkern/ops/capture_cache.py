"""A cache of things on a device that never frees what a CUDA graph may still read."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch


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
        (self._captured if capturing else self._recent)[key] = value
        if len(self._recent) > self.limit:
            self._recent.popitem(last=False)
        return value

    def discard(self, key: Hashable) -> None:
        self._recent.pop(key, None)
        self._captured.pop(key, None)
