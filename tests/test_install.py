import os
import shutil
import sys
import tarfile
import zipfile

import pytest

from hetkern import backend
from tests.support import ROOT, run_python


@pytest.mark.skipif(os.environ.get("HETKERN_STRICT_BUILD") != "1", reason="the native libraries are optional")
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_strict_build_leaves_libraries_that_load(name):
    if name == "cuda" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    backend.load_library(name)


def test_a_wheel_from_the_sdist_trains_without_a_compiler(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    environment = {key: None for key in os.environ if key.startswith(("HETKERN", "TRITON"))}
    environment |= {"CC": "false", "CXX": "false", "HETKERN_LIBRARIES": "cpu"}

    build = "-m build --no-isolation --skip-dependency-check --outdir dist source"
    run_python(*build.split(), cwd=tmp_path, **environment)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.*")} <= packed
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(site)
    assert (site / "hetkern/kernels/attention.py").exists()

    # -S keeps an editable install of the checkout, and with it the native libraries, out of reach.
    environment["PYTHONPATH"] = os.pathsep.join([str(site), *(path for path in sys.path if "-packages" in path)])
    train = "-S -m hetkern train han --epochs 2 --device cpu --out run"
    assert "plain torch" in "".join(run_python(*train.split(), cwd=tmp_path, **environment))
    assert (tmp_path / "run/metrics.json").exists()
