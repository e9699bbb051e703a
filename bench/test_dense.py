"""The dense ops around attention, beside the same few lines of torch, eager and compiled. Forward plus backward."""

import pytest
import torch
from torch.nn import functional

from bench.support import DEVICE, ON_GPU
from hetkern.graph.sparse_features import compact
from hetkern.ops.classifier_loss import classifier_loss
from hetkern.ops.path_scores import path_scores
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.plain.semantic_attention import Scorer
from hetkern.ops.project import project
from hetkern.ops.semantic_attention import semantic_attention

SMALL, LARGE = 4_000, 700_000 if ON_GPU else 35_000
sizes = pytest.mark.parametrize("nodes", [SMALL, LARGE])


def leaves(*shapes):
    return [(0.2 * torch.randn(shape, device=DEVICE)).requires_grad_() for shape in shapes]


def race_torch(race, ours, plain, inputs):
    """Both take `inputs` and return a tuple of tensors."""
    grads = [torch.randn_like(out) for out in plain(*inputs)]
    torch.compiler.reset()
    forms = {"hetkern": ours, "torch": plain, "torch compiled": torch.compile(plain, dynamic=False)}
    calls = {name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, grads) for name, f in forms.items()}
    race(calls, faster={"torch": 1, "torch compiled": 1}, clock="device_ms", seconds=0.03 if ON_GPU else 0.3)


@pytest.mark.parametrize(("nodes", "features", "filled"), [(SMALL, 2000, 0.02), (SMALL, 300, 1), (LARGE, 128, 1)])
def test_project(race, nodes, features, filled):
    x = torch.randn(nodes, features, device=DEVICE) * (torch.rand(nodes, features, device=DEVICE) < filled)
    stored = compact(x)
    race_torch(
        race,
        lambda weight, bias: (project(stored, weight, bias, 0.6),),
        lambda weight, bias: (torch.baddbmm(bias[:, None], functional.dropout(x.expand(2, -1, -1), 0.6), weight),),
        leaves((2, features, 64), (2, 64)),
    )


@sizes
def test_path_scores(race, nodes):
    wiring = Wiring((nodes, nodes), (0, 1), (0, 1), (nodes, nodes))

    def plain(h, *atts):
        return h, *((h.view(2, nodes, 8, 8) * att[:, None]).sum(3).flatten(0, 1) for att in atts)

    race_torch(race, lambda *x: path_scores(*x, wiring), plain, leaves((2 * nodes, 8, 8), (2, 8, 8), (2, 8, 8)))


@sizes
def test_semantic_attention(race, nodes):
    def ours(messages, *scorer):
        return semantic_attention(messages, [Group(2, nodes)], Scorer(*scorer))[:1]

    def plain(messages, weight, bias, query):
        z = functional.elu(messages).view(2, nodes, -1)
        beta = (functional.linear(z, weight, bias).tanh() @ query).mean(1).softmax(0)
        return ((beta[:, None, None] * z).sum(0),)

    race_torch(race, ours, plain, leaves((2 * nodes, 64), (128, 64), (128,), (128,)))


@pytest.mark.parametrize(("nodes", "classes"), [(SMALL, 4), (LARGE, 8), (LARGE, 349)])
def test_classifier_loss(race, nodes, classes):
    labels = torch.randint(classes, (nodes,), device=DEVICE)
    race_torch(
        race,
        lambda *x: (classifier_loss(*x, labels),),
        lambda *x: (functional.cross_entropy(functional.linear(*x), labels),),
        leaves((nodes, 64), (classes, 64), (classes,)),
    )
