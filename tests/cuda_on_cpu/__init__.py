"""Runs the CUDA C++ kernels on the CPU, built against the stand-ins for CUDA's headers in this folder."""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from hetkern.backend import kernels
from hetkern.ops import attention_passes
from tests.support import ROOT

COMPILER = shutil.which(os.environ.get("CXX", "c++"))


@functools.cache
def _operators():
    home, sources = Path(torch.__file__).parent, sorted(ROOT.glob("csrc/cuda/attention_*.cu"))
    flags = shlex.split(f"-O1 -std=c++17 -shared -fPIC -fvisibility=hidden -pthread {os.environ.get('CXXFLAGS', '')}")
    names = ["-DTORCH_TARGET_VERSION=0x020a000000000000", "-Dhetkern_cuda=hetkern_cuda_on_cpu"]
    folders = ["-I", Path(__file__).parent, "-I", ROOT / "csrc", "-isystem", home / "include", "-L", home / "lib"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "cuda_on_cpu.so")
        command = [COMPILER, *flags, *names, *folders, "-x", "c++", *sources, "-ltorch_cpu", "-o", library]
        subprocess.run(command, check=True)
        torch.ops.load_library(library)
    return torch.ops.hetkern_cuda_on_cpu


@contextlib.contextmanager
def cuda_on_cpu():
    """Attention runs the CUDA backend's launchers and kernels, whichever backend is asked for."""
    with (
        mock.patch.object(attention_passes, "kernels", lambda _, op: kernels("cuda", op)),
        mock.patch.object(torch.ops, "hetkern_cuda", _operators()),
        mock.patch.object(torch.cuda, "current_stream", lambda: mock.Mock(cuda_stream=0)),
    ):
        yield
