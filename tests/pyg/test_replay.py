import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint

from hetkern.pyg import replay
from tests.pyg.support import METADATA, accelerated, assert_as_pyg, assert_same, random_inputs
from tests.support import needs_gpu

pytestmark = needs_gpu


@pytest.fixture
def inputs():
    return random_inputs()


def layer(**options):
    return pyg.HANConv(5, 8, METADATA, heads=2, **options).cuda()


def warmed(conv, inputs):
    ours, before = accelerated(conv), set(replay._live)
    for _ in range(replay._PLAIN_CALLS + 1):
        ours(*inputs)
    assert set(replay._live) - before
    return ours


def gradients(loss, conv, **options):
    return torch.autograd.grad(loss, list(conv.parameters()), allow_unused=True, **options)


def test_training_repeats_the_bits_of_plain_calls(monkeypatch, inputs):
    def weights():
        torch.manual_seed(1)
        ours = accelerated(conv)
        optimiser = torch.optim.Adam(ours.parameters(), 0.01, weight_decay=0.1)
        for _ in range(10):
            optimiser.zero_grad()
            ours(*inputs)["a"].relu_().square().sum().backward()
            optimiser.step()
        return list(ours.parameters())

    conv, before = layer(dropout=0.5), set(replay._live)
    replayed = weights()
    assert set(replay._live) - before
    monkeypatch.setattr(replay, "_LARGEST", 0)
    assert all(map(torch.equal, replayed, weights()))


def test_new_features_and_edited_edges(inputs):
    conv, edges = layer(), inputs[1]
    ours = warmed(conv, inputs)
    assert_as_pyg(conv, random_inputs()[0], edges, ours=ours)
    edges["b", "r", "a"].data[0] = 1
    assert_as_pyg(conv, random_inputs()[0], edges, ours=ours)


def test_two_forward_passes_then_several_backward_passes(inputs):
    def derivatives(conv):
        first, second = (conv(x, inputs[1])["a"].square().sum() for x in (inputs[0], other))
        found = [gradients(loss, conv, retain_graph=True) for loss in (first, second, second, first + second)]
        slopes = gradients(first, conv, create_graph=True)
        found.append(gradients(sum(slope.square().sum() for slope in slopes if slope is not None), conv))
        return [grad for grads in found for grad in grads]

    conv, other = layer(), random_inputs()[0]
    assert_same(derivatives(warmed(conv, inputs)), derivatives(conv))


def test_checkpointing_and_copying(inputs):
    conv = layer()
    ours, want = warmed(conv, inputs), gradients(conv(*inputs)["a"].sum(), conv)
    for model in ours, copy.deepcopy(ours):
        for _ in range(replay._PLAIN_CALLS + 1):
            assert_same(gradients(checkpoint(model, *inputs, use_reentrant=False)["a"].sum(), model), want)


def test_a_replay_dies_with_its_graph_but_not_before_the_backward_pass():
    conv, (x, edges), before = layer(), random_inputs(), set(replay._live)
    ours, want = warmed(conv, (x, edges)), gradients(conv(x, edges)["a"].sum(), conv)
    loss = ours(x, edges)["a"].sum()
    del edges
    assert_same(gradients(loss, ours), want)
    del loss
    assert not set(replay._live) - before


def test_many_lasting_graphs_share_a_budget(monkeypatch):
    held = list(replay._live)
    monkeypatch.setattr(replay, "_BUDGET", sum(other.size for other in held) + 2 * replay._SMALLEST)
    ours, graphs = accelerated(layer()), [random_inputs() for _ in range(4)]
    for graph in graphs * (replay._PLAIN_CALLS + 1):
        ours(*graph)
    assert len(replay._live) == len(held) + 2


def test_a_whole_step_can_still_be_captured(inputs):
    conv = layer()
    ours, graph = warmed(conv, inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gradients(ours(*inputs)["a"].sum(), ours)
    inputs[0]["b"].normal_()
    graph.replay()
    assert_same(got, gradients(conv(*inputs)["a"].sum(), conv))
