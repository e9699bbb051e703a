"""How much memory is really free, so that work can be refused before the system kills the process."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By the controller that /proc/self/cgroup names (none in version 2): the limit, the use, and a prefix in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class MetapathTooLargeError(MemoryError):
    """A meta-path's edges would not fit in memory."""


def available_bytes(device: torch.device) -> int:
    """What this process can still allocate on a device, within its container's limit and its own."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        stats = torch.cuda.memory_stats_as_nested_dict(device)  # `memory_allocated` would flatten and sort them all
        allocated, reserved = (stats[kind]["all"]["current"] for kind in ("allocated_bytes", "reserved_bytes"))
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return max(0, min(free + reserved, allowed) - allocated)
    return max(0, min((limit - used for limit, used in _host_limits()), default=sys.maxsize))


def host_capacity() -> int:
    """The most that this process could ever hold in host memory, however much of it is in use now."""
    return min((limit for limit, _ in _host_limits()), default=sys.maxsize)


def in_bytes(count: float) -> str:
    """A size for people to read, such as "3.2 GiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:,.{1 if power else 0}f} {units[power]}"


def roughly(count: int) -> str:
    """An estimate, to two significant digits."""
    return f"{round(count, 2 - len(str(count))):,}"


def _host_limits() -> Iterator[tuple[int, int]]:
    """The limits of the machine, the process and each container around it, with the bytes of each that are in use."""
    total, free = (_number(_PROC / "meminfo", label) for label in ("MemTotal:", "MemAvailable:"))
    if total is not None and free is not None:
        yield 1024 * total, 1024 * (total - free)
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
    if limit := _number(_PROC / "self/limits", "Max address space"):
        yield limit, 1024 * (_number(_PROC / "self/status", "VmSize:") or 0)
    for controller, group in re.findall(r"^\d+:(|memory):/(.*)$", _text(_PROC / "self/cgroup"), re.MULTILINE):
        limit_file, use_file, prefix = _CGROUP_FILES[controller]
        for folder in (_CGROUPS / controller / part for part in (Path(group), *Path(group).parents)):
            if limit := _number(folder / limit_file):
                # Cached files count as use, but the kernel drops them before it kills anything.
                cached = (_number(folder / "memory.stat", prefix + kind) for kind in ("active_file", "inactive_file"))
                yield limit, (_number(folder / use_file) or 0) - sum(filter(None, cached))


def _number(file: Path, label: str = "") -> int | None:
    """The number after a label at the start of a line; None where the file or the number is missing."""
    found = re.search(rf"^{label}\s*(\d+)", _text(file), re.MULTILINE)
    return int(found[1]) if found else None


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
