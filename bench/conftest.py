"""The `race` fixture, and the table of ratios and targets that ends a run."""

import dataclasses

import pytest
import torch

from bench.support import DEVICE
from hetkern.benchmark import timing

LINES = []


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def race(benchmark, request):
    """Times `{name: call}` side by side and returns the timings. The first contender is ours.

    `faster={peer: n}` is the target that ours be n times as fast as the peer; `within_ms` bounds our time.
    `clock` is "wall_ms" or "device_ms"; the CPU has only the first. A missed target is reported, and fails nothing.
    """

    def run(contenders, faster=None, within_ms=None, clock="wall_ms", seconds=0.3, device=DEVICE):
        timings = timing.race(contenders, device, seconds, device_time=clock == "device_ms")
        (name, ours), *peers = timings.items()
        assert ours is not None, "out of memory"
        if not benchmark.extra_info:  # the fixture times one call a test; later races are recorded beside it
            rounds = max(1, min(20, int(300 * seconds / ours.wall_ms)))
            benchmark.pedantic(timing.wall_ms, (contenders[name], device), rounds=rounds)
        races = benchmark.extra_info.setdefault("races", [])
        races.append({key: value and dataclasses.asdict(value) for key, value in timings.items()})
        clock = clock if device.type == "cuda" else "wall_ms"
        own = getattr(ours, clock)
        LINES.append(request.node.name)
        LINES.append(_line(name, ours) + (_verdict(f"{within_ms} ms", own <= within_ms) if within_ms else ""))
        for peer, theirs in peers:
            line = _line(peer, theirs)
            if theirs is not None:
                ratio, target = getattr(theirs, clock) / own, (faster or {}).get(peer)
                line += f" {ratio:8.2f}x" + (_verdict(f"{target:.3g}x", ratio >= target) if target else "")
            LINES.append(line)
        return timings

    return run


def _line(name, result):
    if result is None:
        return f"  {name:<28} out of memory"
    busy = "" if result.device_ms is None else f" {result.device_ms:10.3f} ms on device"
    return f"  {name:<28} {result.wall_ms:10.3f} ms{busy} {result.peak_mib:9.1f} MiB"


def _verdict(target, met):
    return f"  target {target}: {'met' if met else 'MISSED'}"


def pytest_terminal_summary(terminalreporter):
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    terminalreporter.section(f"side by side on {where} (a ratio is the peer's time over ours)")
    for line in LINES:
        terminalreporter.write_line(line)
