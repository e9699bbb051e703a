import pytest
import torch

import hetkern
from hetkern import backend
from tests.support import needs_gpu, run_python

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
    assert run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path))[0].split() == ["cuda", "2.0"]


def test_importing_needs_only_torch_and_numpy():
    script = "import sys, torch; before = set(sys.modules); from hetkern import *; print(*set(sys.modules) - before)"
    added = set(run_python("-c", script)[0].split())
    assert "hetkern.ops.attention" in added
    assert not added & {"triton", "torch._dynamo", "torch_geometric", "pandas", "sklearn", "scipy", "typer", "rich"}


def test_help_and_usage_errors_do_not_wait_for_torch():
    script = "import sys; sys.modules.update(torch=None, numpy=None); from hetkern.cli import main; main()"
    assert "--heads" in run_python("-c", script, "train", "han", "--help")[0]
    assert "No such option" in run_python("-c", script, "predict", "--wrong", fails=True)[1]


def test_a_name_may_be_first_used_in_compiled_code():
    script = """
import torch, hetkern
adjacency, scores = hetkern.Adjacency.from_edge_index(torch.tensor([[0, 1], [0, 0]]), (2, 1)), torch.zeros(2, 1)
run = torch.compile(lambda h: hetkern.attention(adjacency, h, scores, scores[:1]), fullgraph=True, backend="eager")
print(run(torch.tensor([[[1.0]], [[3.0]]])).item())
"""
    assert float(run_python("-c", script)[0]) == 2


@pytest.mark.skipif("cpu" not in hetkern.backends(), reason="needs the C++ library")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors_give_the_same_results(capability):
    files = "tests/ops/test_attention.py", "tests/ops/test_attention_cpu.py"
    run_python("-m", "pytest", "-q", *files, "-k", "cpu", ATEN_CPU_CAPABILITY=capability)


@pytest.mark.skipif("triton" not in hetkern.backends(), reason="needs Triton")
@pytest.mark.parametrize("arch", ["80", "90"])
def test_every_triton_kernel_compiles_within_the_shared_memory(arch):
    assert "attention_fwd_kernel" in run_python("-m", "tests.compile_only", arch, TRITON_INTERPRET=None)[0]
