"""`hetkern doctor`: what works on this machine, and why the rest does not."""

import platform
from importlib import metadata

import typer

from hetkern.cli.output import say

PACKAGES = ["hetkern", "torch", "triton", "numpy", "torch-geometric"]


def doctor() -> None:
    """Show versions, devices and backends, and check each backend against float64."""
    import torch

    from hetkern.backend import BACKENDS, why_unusable
    from hetkern.training.world import describe_device

    say(f"Python {platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        say(f"{package} {next((found.version for found in metadata.distributions(name=package)), 'is not installed')}")
    say("")
    say(f"{describe_device(torch.device('cpu'))}, vectors: {torch.backends.cpu.get_cpu_capability()}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        facts = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        say(f"{describe_device(torch.device('cuda', index))}, {facts}")

    healthy = True
    for backend in BACKENDS:
        reason = why_unusable(backend)
        say("")
        say(f"backend {backend}: " + ("available" if reason is None else f"not available: {' '.join(reason.split())}"))
        healthy &= reason is not None or _passes_checks(backend)
    if not healthy:
        raise typer.Exit(1)


def _passes_checks(backend: str) -> bool:
    import torch

    from hetkern.benchmark.self_check import CHECKS

    torch.manual_seed(0)
    passed = []
    for op, (check, bound) in CHECKS.items():
        try:
            error = check(backend)
        except Exception as fault:  # whatever it is, the user came here to see it
            passed.append(False)
            say(f"  {op}: FAILED: {type(fault).__name__}: {' '.join(str(fault).split())}")
        else:
            passed.append(error <= bound)
            say(f"  {op}: {'ok' if passed[-1] else 'WRONG'}, relative error {error:.1e}")
    return all(passed)
