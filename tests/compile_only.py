"""Compiles Triton kernels for an NVIDIA card on a machine that has none.

Every module in `tests/launches` has a `launch()` that calls its op's Triton launchers on CPU tensors.
`python -m tests.compile_only ARCH [MODULE...]` compiles those launches in place of running them, prints each
kernel's resources, and fails if Triton warns or a kernel needs more shared memory than the card has.
"""

import importlib
import pkgutil
import subprocess
import sys
import tempfile
import warnings

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests import launches

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


class NoCard:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        registers, stack = subprocess.check_output(command, text=True).split("\n")[-2].split()[:2]
    layout_changes = kernel.asm["ttgir"].count("convert_layout")
    return f"{registers} {stack} shared:{kernel.metadata.shared} layout changes:{layout_changes}"


def main(arch, names):
    run = JITFunction.run

    def compile_instead(self, *args, grid, warmup, **kwargs):
        assert "enable_fp_fusion" in kwargs, f"{self.__name__} lacks @launchable"
        with warnings.catch_warnings(action="error", category=UserWarning):
            kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        print(self.__name__, resources(kernel))
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], f"{self.__name__} does not fit sm_{arch}"
        return kernel

    driver.set_active(NoCard(arch))
    JITFunction.run = compile_instead
    for name in names or [module.name for module in pkgutil.iter_modules(launches.__path__)]:
        importlib.import_module(f"tests.launches.{name}").launch()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
