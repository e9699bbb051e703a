import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hetkern
from hetkern import backend
from tests.support import needs_gpu

GPU = torch.device("cuda", 0)


@pytest.fixture
def broken(monkeypatch):
    """Call it with the backends that cannot run; the others then can."""

    def forget():
        backend.choose.cache_clear()
        backend._warn_of_fallback.cache_clear()

    forget()
    yield lambda *names: monkeypatch.setattr(backend, "why_unusable", lambda name: "broken" if name in names else None)
    forget()


def python(*arguments, **environment):
    environment = {key: value for key, value in (os.environ | environment).items() if value is not None}
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("missing", "chosen"), [((), "triton"), (("triton",), "cuda")])
def test_the_gpu_takes_triton_then_cuda(broken, missing, chosen):
    broken(*missing)
    assert backend.choose(None, GPU) == chosen


def test_falling_back_to_plain_torch_warns_once(broken):
    broken("cpu")
    with pytest.warns(UserWarning, match="plain torch on cpu.*broken") as caught:
        assert {backend.choose(None, torch.device("cpu"), dtype) for dtype in (torch.float32, torch.half)} == {"torch"}
    assert len(caught) == 1


def test_a_forced_backend_is_refused_with_the_reason(broken):
    broken("triton")
    with pytest.raises(RuntimeError, match="'triton' cannot run here: broken"):
        backend.choose("triton", GPU)
    with pytest.raises(ValueError, match="takes tensors on cuda, got tensors on cpu"):
        backend.choose("cuda", torch.device("cpu"))
    with pytest.raises(TypeError, match="float64 needs 'torch'"):
        backend.choose("cuda", GPU, torch.float64)


@needs_gpu
@pytest.mark.skipif("cuda" not in hetkern.backends(), reason="needs the CUDA library")
@pytest.mark.parametrize("fault", ["sys.modules['triton'] = None", "os.environ['CC'] = '/bin/false'"])
def test_cuda_takes_over_from_a_broken_triton(fault, tmp_path):
    script = f"""
import os, sys; {fault}
import torch, hetkern
adjacency = hetkern.Adjacency.from_edge_index(torch.tensor([[0, 1], [0, 0]]).cuda(), (2, 1))
h, scores = torch.tensor([[[1.0]], [[3.0]]]).cuda(), torch.zeros(2, 1).cuda()
print(hetkern.backends()[0], hetkern.attention(adjacency, h, scores, scores[:1]).item())
"""
    assert python("-c", script, TRITON_CACHE_DIR=str(tmp_path)).split() == ["cuda", "2.0"]


def test_importing_needs_only_torch_and_numpy():
    script = "import sys, torch; before = set(sys.modules); from hetkern import *; print(*set(sys.modules) - before)"
    added = set(python("-c", script).split())
    assert "hetkern.ops.attention" in added
    assert not added & {"triton", "torch._dynamo", "torch_geometric", "pandas", "sklearn", "scipy", "typer", "rich"}


@pytest.mark.skipif("cpu" not in hetkern.backends(), reason="needs the C++ library")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors_give_the_same_results(capability):
    python("-m", "pytest", "-q", "tests/ops/test_attention.py", "-k", "cpu", ATEN_CPU_CAPABILITY=capability)


@pytest.mark.skipif("triton" not in hetkern.backends(), reason="needs Triton")
@pytest.mark.parametrize("arch", ["80", "90"])
def test_every_triton_kernel_compiles_within_the_shared_memory(arch):
    assert "attention_fwd_kernel" in python("-m", "tests.compile_only", arch, TRITON_INTERPRET=None)
