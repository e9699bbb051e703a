"""Builds the two native libraries against libtorch's stable ABI.

A library that cannot be built is left out, and hetkern runs without it. Environment variables:

    HETKERN_STRICT_BUILD=1   a compile error fails the install
    HETKERN_BUILD_CUDA=0     skip the CUDA library even where nvcc is installed
"""

import importlib.util
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

STRICT = os.environ.get("HETKERN_STRICT_BUILD") == "1"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin")
COMMON_FLAGS = ["-O3", "-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-Icsrc"]
# Never -ffast-math, which flushes denormals in the whole process, nor -march=native.
CPU_FLAGS = ["-g0", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"]
# Machine code for Turing to Hopper, and PTX that the driver compiles for later cards.
CUDA_FLAGS = ["-gencode=arch=compute_75,code=[sm_75,sm_80,sm_90,compute_75]", "-Xcompiler=-fPIC"]


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").glob(pattern))


class BuildNative(build_ext):
    """Compiles what changed, in parallel. Torch's BuildExtension needs a visible GPU, so it is not used."""

    def run(self) -> None:
        for extension in self.extensions:  # a failed build must not leave an older library in use
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise RuntimeError("building hetkern needs torch's headers: install torch first")
        torch = Path(spec.origin).parent
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda source: self.object_of(source, ext, torch), ext.sources))
        libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu"]
        if ext.name.endswith("_cuda"):
            self.compiler.spawn([NVCC, "-shared", *objects, *libraries, "-o", str(target)])
        else:
            self.compiler.link_shared_object(objects, str(target), extra_postargs=libraries, target_lang="c++")

    def object_of(self, source: str, ext: Extension, torch: Path) -> str:
        built = Path(self.build_temp, source).with_suffix(".o")
        built.parent.mkdir(parents=True, exist_ok=True)
        newest = max(os.path.getmtime(path) for path in (source, *ext.depends))
        if self.force or not built.exists() or built.stat().st_mtime < newest:
            flags = [*COMMON_FLAGS, "-isystem", str(torch / "include")]
            if source.endswith(".cu"):
                self.compiler.spawn([NVCC, *flags, *CUDA_FLAGS, "-c", source, "-o", str(built)])
            else:
                self.compiler.compile([source], self.build_temp, extra_postargs=flags + CPU_FLAGS)
        return str(built)


def library(device: str, suffix: str) -> Extension:
    sources, headers = files(f"{device}/*.{suffix}"), files("*.h") + files(f"{device}/*.h")
    return Extension(f"hetkern._{device}", sources, depends=headers, optional=not STRICT, py_limited_api=True)


with_cuda = NVCC is not None and os.environ.get("HETKERN_BUILD_CUDA") != "0"
setup(
    packages=sorted({*find_packages(include=["hetkern*"]), "hetkern.kernels"}),
    package_dir={"hetkern.kernels": "kernels"},
    package_data={"hetkern": ["py.typed"]},
    include_package_data=False,
    ext_modules=[library("cpu", "cpp"), *([library("cuda", "cu")] if with_cuda else [])],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
