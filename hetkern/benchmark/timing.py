"""Times calls side by side."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
_TURNS = 5


@dataclass
class Timing:
    wall_ms: float  # the median of synchronised calls
    device_ms: float | None  # the GPU's busy time in one call
    peak_mib: float  # torch's allocations, above what was held before the call, plus its CUDA graphs' memory


def race(
    contenders: Mapping[str, Call], device: torch.device, seconds: float = 0.3, device_time: bool = False
) -> dict[str, Timing | None]:
    """Times each call for about `seconds`, taking turns so that all meet the same noise.

    A contender that runs out of GPU memory gets None. `device_time` attaches the profiler, which slows every
    later launch in the process.
    """
    peaks: dict[str, float] = {}
    for name, call in contenders.items():
        try:
            if wall_ms(call, device) < 1000 * seconds:  # compiled code settles on its second or third call
                call()
            peaks[name] = peak_mib(call, device)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
    samples: dict[str, list[float]] = {name: [] for name in peaks}
    for turn in range(1, _TURNS + 1):
        for name, times in samples.items():
            spent = sum(times)
            while spent < 1000 * seconds * turn / _TURNS:
                times.append(wall_ms(contenders[name], device))
                spent += times[-1]
    timings: dict[str, Timing | None] = dict.fromkeys(contenders)
    for name, times in samples.items():
        busy = device_ms(contenders[name], min(len(times), 10)) if device_time and device.type == "cuda" else None
        timings[name] = Timing(statistics.median(times), busy, peaks[name])
    return timings


def wall_ms(call: Call, device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    call()
    _wait(device)
    return 1000 * (time.perf_counter() - start)


def device_ms(call: Call, calls: int = 10) -> float:
    return sum(kernel_ms(call, calls).values())


def kernel_ms(call: Call, calls: int = 10) -> dict[str, float]:
    """The GPU's time in each kernel and copy, for one call."""
    totals: dict[str, float] = {}
    for event in _events(call, calls, activities=[ProfilerActivity.CUDA]):
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            totals[event.name()] = totals.get(event.name(), 0.0) + event.duration_ns() / 1e6 / calls
    return totals


def peak_mib(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        pools = _pools_replayed_by(call)
        pooled = sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] in pools)
        return (torch.cuda.max_memory_allocated(device) - before + pooled) / 2**20
    events = _events(call, 1, activities=[ProfilerActivity.CPU], profile_memory=True)
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0)) / 2**20


def _pools_replayed_by(call: Call) -> set[tuple[int, int]]:
    """Makes the call. A replay allocates nothing, and torch keeps no record of it, so `replay` is wrapped meanwhile."""
    pools: set[tuple[int, int]] = set()
    replay = torch.cuda.CUDAGraph.replay

    def noted(self: torch.cuda.CUDAGraph) -> None:
        pools.add(self.pool())
        replay(self)

    torch.cuda.CUDAGraph.replay = noted  # type: ignore[method-assign]
    try:
        call()
    finally:
        torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
    return pools


def _events(call: Call, calls: int, **options: Any) -> list[Any]:
    with warnings.catch_warnings(action="ignore"), profile(**options) as profiler:
        for _ in range(calls):
            call()
        if ProfilerActivity.CUDA in options["activities"]:
            torch.cuda.synchronize()
    return profiler.profiler.kineto_results.events()  # type: ignore[union-attr]


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
