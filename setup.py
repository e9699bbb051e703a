"""Builds the native libraries against libtorch's stable ABI, so that one build serves every supported torch.

A library that cannot be built is left out, and hetkern runs without it. Environment variables:

    HETKERN_STRICT_BUILD=1       a compile error fails the install
    HETKERN_LIBRARIES=cpu,cuda   build only these, of cpu, cpu_avx2, cpu_avx512 and cuda
"""

import importlib.util
import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

STRICT = os.environ.get("HETKERN_STRICT_BUILD") == "1"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin")
COMMON_FLAGS = ["-O3", "-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-Icsrc"]
# Never -ffast-math, which flushes denormals in the whole process, nor -march=native.
CPU_FLAGS = ["-g0", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi", "-Wno-uninitialized"]
AVX2_FLAGS = [*CPU_FLAGS, "-mavx2", "-mfma", "-mf16c", "-mpopcnt"]

# The CPU library is built once for each instruction set. Within one build, GCC turns vector code that was inlined
# across a target attribute into scalar code, unpredictably and at a tenth of the speed.
LIBRARIES = {"cpu": CPU_FLAGS}
if platform.machine() == "x86_64":
    LIBRARIES["cpu_avx2"] = AVX2_FLAGS
    LIBRARIES["cpu_avx512"] = [*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"]
if NVCC is not None:
    # Machine code for Turing to Hopper, and PTX that the driver compiles for later cards.
    LIBRARIES["cuda"] = ["-gencode=arch=compute_75,code=[sm_75,sm_80,sm_90,compute_75]", "-Xcompiler=-fPIC"]


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").glob(pattern))


class BuildNative(build_ext):
    """Compiles what changed, in parallel. Torch's BuildExtension needs a visible GPU, so it is not used."""

    def run(self) -> None:
        for extension in self.extensions:  # a failed build must not leave an older library in use
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        """Python 3.15 would add the platform to the suffix, and 3.14 would not find the library in that wheel."""
        return os.path.join(*fullname.split(".")) + ".abi3.so"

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
        folder = Path(self.build_temp, ext.name)
        built = (folder / source).with_suffix(".o")
        built.parent.mkdir(parents=True, exist_ok=True)
        newest = max(os.path.getmtime(path) for path in (source, *ext.depends))
        if self.force or not built.exists() or built.stat().st_mtime < newest:
            flags = [*COMMON_FLAGS, *ext.extra_compile_args, "-isystem", str(torch / "include")]
            if source.endswith(".cu"):
                self.compiler.spawn([NVCC, *flags, "-c", source, "-o", str(built)])
            else:
                self.compiler.compile([source], str(folder), extra_postargs=flags)
        return str(built)


def library(name: str) -> Extension:
    folder, suffix = ("cuda", "cu") if name == "cuda" else ("cpu", "cpp")
    return Extension(
        f"hetkern._{name}",
        files(f"{folder}/*.{suffix}"),
        depends=files("*.h") + files(f"{folder}/*.h"),
        extra_compile_args=LIBRARIES[name],
        optional=not STRICT,
        py_limited_api=True,
    )


wanted = os.environ.get("HETKERN_LIBRARIES", ",".join(LIBRARIES)).split(",")
setup(
    packages=sorted({*find_packages(include=["hetkern*"]), "hetkern.kernels"}),
    package_dir={"hetkern.kernels": "kernels"},
    package_data={"hetkern": ["py.typed"]},
    include_package_data=False,
    ext_modules=[library(name) for name in LIBRARIES if name in wanted],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
