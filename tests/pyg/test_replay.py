import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint

from hetkern.benchmark.timing import peak_mib
from hetkern.pyg import replay
from tests.pyg.support import METADATA, accelerated, assert_as_pyg, assert_same, random_edges, random_inputs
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


@pytest.mark.parametrize("heard", ["a", "ab"])
def test_training_repeats_the_bits_of_plain_calls(monkeypatch, inputs, heard):
    def weights():
        torch.manual_seed(1)
        ours = accelerated(conv)
        optimiser = torch.optim.Adam(ours.parameters(), 0.01, weight_decay=0.1)
        for _ in range(replay._PLAIN_CALLS + 6):
            optimiser.zero_grad()
            out = ours(*inputs)
            sum(out[kind].relu_().square().sum() for kind in heard).backward()
            optimiser.step()
        captured.append(bool(set(replay._live) - before))
        return list(ours.parameters())

    conv, before, captured = layer(dropout=0.5), set(replay._live), []
    replayed = weights()
    assert captured[0]
    monkeypatch.setattr(replay, "_LARGEST", 0)
    assert all(map(torch.equal, replayed, weights()))


def test_new_features_and_edited_edges(inputs):
    conv, edges = layer(), inputs[1]
    ours = warmed(conv, inputs)
    assert_as_pyg(conv, random_inputs()[0], edges, ours=ours)
    edges["b", "r", "a"].data[0] = 1
    assert_as_pyg(conv, random_inputs()[0], edges, ours=ours)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"concat": False}])
def test_gat_conv(options):
    conv, edges = pyg.GATConv(5, 3, heads=2, **options).cuda(), random_edges(9, 9, 30)
    ours = warmed(conv, (torch.randn(9, 5).cuda(), edges))
    for _ in range(2):
        assert_as_pyg(conv, torch.randn(9, 5).cuda(), edges, ours=ours)


def test_deterministic_algorithms_which_fill_new_tensors_with_nan(inputs):
    conv = layer()
    torch.use_deterministic_algorithms(True)
    try:
        ours = warmed(conv, inputs)
        got = gradients(ours(*inputs)["a"].square().sum(), ours)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(got, gradients(conv(*inputs)["a"].square().sum(), conv))


def test_two_forward_passes_then_several_backward_passes(inputs):
    def derivatives(conv):
        first, second = (conv(x, inputs[1])["a"].square().sum() for x in (inputs[0], other))
        found = [gradients(loss, conv, retain_graph=True) for loss in (first, second, second, first + second)]
        slopes = gradients(first, conv, create_graph=True)
        found.append(gradients(sum(slope.square().sum() for slope in slopes if slope is not None), conv))
        return [grad for grads in found for grad in grads]

    conv, other = layer(), random_inputs()[0]
    assert_same(derivatives(warmed(conv, inputs)), derivatives(conv))


@pytest.mark.parametrize("recordings", [4, 1])
def test_losses_on_other_types_in_turn_and_a_nan_in_an_ignored_one(monkeypatch, inputs, recordings):
    def derivatives(conv, x, losses):
        out = conv(x, edges)
        found = [gradients(sum(out[kind].sum() for kind in heard), conv, retain_graph=True) for heard in losses]
        return [grad for grads in found for grad in grads]

    monkeypatch.setattr(replay, "_KINDS_OF_CALL", recordings)
    conv, (x, edges) = layer(), inputs
    ours, spoilt = warmed(conv, inputs), x | {"c": x["c"] * torch.nan}
    for case in (x, ["a", "ab", "b"] * 2), (spoilt, ["a"]), (x, ["ab"]):
        assert_same(derivatives(ours, *case), derivatives(conv, *case))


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


def test_a_replay_dies_with_its_layer(inputs):
    before = set(replay._live)
    warmed(layer(), inputs)
    gc.collect()
    assert not set(replay._live) - before


def test_a_replay_may_die_during_the_callers_capture(inputs):
    ours, graph = warmed(layer(), inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ones = torch.ones(3, device="cuda")
        del ours
        gc.collect()
    graph.replay()
    assert ones.sum() == 3


def test_a_capture_where_torchs_cache_fills_the_share_of_the_process(inputs):
    conv, _earlier = layer(), warmed(layer(), inputs)  # the first graph of a process would make torch free its cache
    ours = accelerated(conv)
    for _ in range(replay._PLAIN_CALLS):
        ours(*inputs)
    torch.empty(1 << 27, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / torch.cuda.mem_get_info()[1])
    try:
        got = ours(*inputs)["a"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same([got], [conv(*inputs)["a"]])


def test_short_lived_graphs_leave_no_memory_behind(monkeypatch):
    from hetkern.kernels import tiles

    monkeypatch.setattr(replay, "_BUDGET", sum(other.size for other in replay._live) + 2 * replay._SMALLEST)
    monkeypatch.setattr(replay, "_reserved", 2 * replay._BUDGET)
    ours, pinned, reserved = accelerated(layer()), len(tiles._listings._captured), []
    for count in range(10, 10 + 12 * replay._BUDGET // replay._SMALLEST):
        inputs = random_inputs(dict.fromkeys("abc", count))
        for _ in range(replay._PLAIN_CALLS + 1):
            ours(*inputs)["a"].sum().backward()
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[len(reserved) // 2 :]) <= max(reserved[: len(reserved) // 2]) + 2**22
    assert len(tiles._listings._captured) == pinned


def test_peak_memory_counts_the_replay(inputs):
    ours = warmed(layer(), inputs)
    assert peak_mib(lambda: ours(*inputs), torch.device("cuda")) >= 2


def test_many_lasting_graphs_share_a_budget(monkeypatch):
    held = list(replay._live)
    monkeypatch.setattr(replay, "_BUDGET", sum(other.size for other in held) + 2 * replay._SMALLEST)
    ours, graphs = accelerated(layer()), [random_inputs() for _ in range(4)]
    for graph in graphs * (replay._PLAIN_CALLS + 1):
        ours(*graph)
    assert len(replay._live) == len(held) + 2


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ThreadPool])
def test_threads_that_train_side_by_side_capture_nothing(inputs, pool):
    """A capture in one would fail the others' dropout. Those of a `ThreadPool` are daemons."""

    def train(ours):
        for _ in range(replay._PLAIN_CALLS + 1):
            ours(*inputs)["a"].sum().backward()

    models, before = [accelerated(layer(dropout=0.5)) for _ in range(2)], set(replay._live)
    with pool(2) as threads:
        list(threads.map(train, models))
    assert not set(replay._live) - before


def test_a_whole_step_can_still_be_captured(inputs):
    conv = layer()
    ours, graph = warmed(conv, inputs), torch.cuda.CUDAGraph()
    gradients(ours(*inputs)["a"].sum(), ours)
    with torch.cuda.graph(graph):
        got = gradients(ours(*inputs)["a"].sum(), ours)
    inputs[0]["b"].normal_()
    graph.replay()
    assert_same(got, gradients(conv(*inputs)["a"].sum(), conv))
