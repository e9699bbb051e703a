import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.ops.paths import Group
from hetkern.ops.semantic_attention import Scorer, semantic_attention
from tests.ops.dense_cases import BACKENDS, assert_matches, each_backend, leaves
from tests.support import assert_near, needs_gpu, threads, usable

MIXED = [Group(2, 70), Group(1, 5), Group(3, 0), Group(3, 33)]
ACTIVATIONS = {"elu": lambda x: torch.where(x > 0, x, x.expm1()), "relu": lambda x: x.clamp(min=0), "none": lambda x: x}


def reference(groups, activation, messages, bias, scorer):
    rows, outs, betas = iter(messages.split([nodes for paths, nodes in groups for _ in range(paths)])), [], []
    for paths, nodes in groups:
        own = range(len(betas), len(betas) + paths)
        z = [ACTIVATIONS[activation](next(rows) + (0 if bias is None else bias[path])) for path in own]
        if len(scorer) == 1:
            betas += [scorer[0][path] for path in own]
        else:
            scores = [((each @ scorer[0].T + scorer[1]).tanh() @ scorer[2]).sum() / max(nodes, 1) for each in z]
            betas += torch.stack(scores).softmax(0)
        outs.append(sum(betas[path] * each for path, each in zip(own, z, strict=True)))
    return torch.cat(outs), torch.stack(betas)


def inputs(groups, width, hidden):
    """Messages, a bias, and the scorer's three parameters or, without a hidden width, beta."""
    rows = [torch.randn(nodes, width) + torch.randn(width) for paths, nodes in groups for _ in range(paths)]
    scorer = [torch.randn(hidden, width) / width**0.5, torch.randn(hidden), torch.randn(hidden) / (hidden + 1) ** 0.5]
    return [torch.cat(rows), torch.randn(len(rows), width), *(scorer if hidden else [torch.rand(len(rows))])]


def check(backend, groups, width, hidden, activation="elu", biased=True, dtype=torch.float32, order=1):
    def op(messages, bias, *scorer):
        scorer = Scorer(*scorer) if hidden else scorer[0]
        return semantic_attention(messages, groups, scorer, bias if biased else None, activation, backend)

    def exact(messages, bias, *scorer):
        return reference(groups, activation, messages, bias if biased else None, scorer)

    assert_matches(op, exact, inputs(groups, width, hidden), backend, dtype, order)


@each_backend
@pytest.mark.parametrize(
    ("groups", "width", "hidden", "activation", "biased"),
    [
        (MIXED, 64, 128, "elu", True),
        (MIXED, 64, 64, "relu", False),
        (MIXED, 33, 70, "none", True),
        (MIXED, 64, 0, "elu", True),
        ([Group(1, 70), Group(1, 3)], 64, 64, "relu", False),
        ([Group(35, 2)], 8, 8, "relu", False),
        ([Group(2, 20)], 256, 40, "elu", True),
        ([Group(2, 3)], 300, 8, "elu", True),
    ],
)
def test_matches_float64(backend, groups, width, hidden, activation, biased):
    check(backend, groups, width, hidden, activation, biased)


@each_backend
def test_half_precision(backend):
    check(backend, [Group(2, 20)], 16, 16, dtype=torch.bfloat16)


@each_backend
def test_second_derivatives(backend):
    check(backend, [Group(2, 20), Group(1, 3)], 8, 8, order=2)


@settings(max_examples=8)
@given(
    st.lists(st.builds(Group, st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=3), st.sampled_from(BACKENDS)
)
def test_any_groups(groups, backend):
    check(backend, groups, 8, 8)


@each_backend
def test_tiny_messages_keep_their_digits(backend):
    messages, beta = leaves([1e-4 * torch.randn(20, 8), torch.ones(1)], backend)
    out, _ = semantic_attention(messages, [Group(1, 20)], beta, backend=backend)
    assert_near(out, ACTIVATIONS["elu"](messages.double()), 1e-6)


@pytest.mark.parametrize("backend", usable("cpu"))
def test_many_nodes_on_several_threads(backend):
    with threads(2):
        check(backend, [Group(2, 9000), Group(3, 2)], 20, 24)


@needs_gpu
def test_many_nodes_are_right_and_repeat_bit_for_bit():
    groups = [Group(2, 60_000), Group(3, 500)]
    check("triton", groups, 64, 128)
    tensors = leaves(inputs(groups, 64, 128), "triton")

    def gradients():
        out, _ = semantic_attention(tensors[0], groups, Scorer(*tensors[2:]), tensors[1])
        return torch.autograd.grad(out.square().sum(), tensors)

    assert all(map(torch.equal, gradients(), gradients()))


def test_bad_arguments_are_named():
    messages, beta = torch.randn(6, 4), torch.ones(2)
    with pytest.raises(ValueError, match=r"messages must have shape \[8, width\]"):
        semantic_attention(messages, [Group(2, 4)], beta)
    with pytest.raises(ValueError, match="activation must be one of"):
        semantic_attention(messages, [Group(2, 3)], beta, activation="gelu")
    with pytest.raises(ValueError, match=r"scorer\.query must have shape"):
        semantic_attention(messages, [Group(2, 3)], Scorer(torch.ones(5, 4), torch.ones(5), torch.ones(4)))
