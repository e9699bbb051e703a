"""Which backends work here, and which one runs a call."""

import contextlib
import functools
import importlib
import importlib.util
import os
import warnings
from typing import Any

import torch

_PACKAGES = {
    "triton": "hetkern.kernels",
    "cuda": "hetkern.ops.cuda",
    "cpu": "hetkern.ops.cpu",
    "torch": "hetkern.ops.plain",
}
BACKENDS = tuple(_PACKAGES)
_PREFERRED = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}
_CPU_BUILDS = {"AVX512": ["cpu_avx512", "cpu_avx2", "cpu"], "AVX2": ["cpu_avx2", "cpu"]}


def interpreting() -> bool:
    """Whether Triton runs in its interpreter, where it takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


class Replaying(contextlib.ContextDecorator):
    """Marks work that a CUDA graph will replay, warm-up included. More launches for less device time then pay."""

    depth = 0  # not a thread's own: backward passes run on autograd's threads

    def __enter__(self) -> None:
        Replaying.depth += 1

    def __exit__(self, *_: object) -> None:
        Replaying.depth -= 1


def exact_device(device: torch.device | str | int) -> torch.device:
    """The device with its index filled in, so that it compares equal to a tensor's."""
    return torch.empty(0, device=device).device


def device_for(backend: str) -> str:
    """The type of device that a backend takes tensors on. Plain torch takes any, and gets the CPU."""
    return "cuda" if backend == "cuda" or (backend == "triton" and not interpreting()) else "cpu"


def load_library(name: str) -> None:
    """Loads the native library "cpu" or "cuda", whose ops are then in `torch.ops.hetkern_<name>`."""
    builds = _CPU_BUILDS.get(torch.backends.cpu.get_cpu_capability(), ["cpu"]) if name == "cpu" else [name]
    for build in builds:
        if (spec := importlib.util.find_spec(f"hetkern._{build}")) and spec.origin:
            return torch.ops.load_library(spec.origin)
    compiler = "nvcc" if name == "cuda" else "a C++ compiler"
    raise OSError(f"its library was not built; install hetkern again with {compiler} on PATH")


@functools.cache
def why_unusable(backend: str) -> str | None:
    """The reason that a backend cannot run on this machine, or None if it can."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))} or None, got {backend!r}")
    if device_for(backend) == "cuda" and not torch.cuda.is_available():
        return "torch sees no CUDA device"
    try:
        if backend in ("cpu", "cuda"):
            load_library(backend)
        if backend in ("triton", "cuda"):
            kernels(backend, "probe").probe()
    except Exception as error:  # Triton fails in many ways: no module, no C compiler, an old driver or card
        return f"{type(error).__name__}: {error}"
    return None


def backends() -> list[str]:
    """The backends usable here, of "triton", "cuda", "cpu" and "torch"."""
    return [backend for backend in BACKENDS if why_unusable(backend) is None]


@functools.cache
def choose(
    backend: str | None,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    offered: tuple[str, ...] = BACKENDS,
) -> str:
    """The backend for tensors of this device and dtype, among those that an op offers.

    A backend asked for by name is used or refused. Otherwise the fastest usable one is taken; float64 runs in
    plain torch.
    """
    if backend is not None:
        _require(backend, device, dtype, offered)
        return backend
    if dtype == torch.float64:
        return "torch"
    preferred = _PREFERRED.get(device.type, ())
    for name in preferred:
        if why_unusable(name) is None:
            return name if name in offered else "torch"
    _warn_of_fallback(device.type)
    return "torch"


@functools.cache
def kernels(backend: str, op: str) -> Any:
    """The module that holds one backend's `<op>_fwd` and `<op>_bwd`."""
    return importlib.import_module(f"{_PACKAGES[backend]}.{op}")


def _require(backend: str, device: torch.device, dtype: torch.dtype, offered: tuple[str, ...]) -> None:
    if reason := why_unusable(backend):
        raise RuntimeError(f"backend {backend!r} cannot run here: {reason}")
    if backend not in offered:
        raise ValueError(f"this op has no backend {backend!r}; it has {', '.join(map(repr, offered))}")
    if backend == "torch":
        return
    wanted = device_for(backend)
    if device.type != wanted:
        raise ValueError(f"backend {backend!r} takes tensors on {wanted}, got tensors on {device}")
    if dtype == torch.float64:
        raise TypeError(f"backend {backend!r} takes float32, float16 and bfloat16; float64 needs 'torch'")


@functools.cache
def _warn_of_fallback(device_type: str) -> None:
    reasons = [f"{name!r}: {why_unusable(name)}" for name in _PREFERRED.get(device_type, ())]
    cause = "; ".join(reasons) or "no kernels exist for this device"
    warnings.warn(f"hetkern runs in plain torch on {device_type}, which is slow ({cause})", stacklevel=2)
