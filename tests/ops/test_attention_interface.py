"""Attention among torch's own machinery, its dropout's statistics, and its errors."""

import gc
import weakref

import pytest
import torch

import hetkern
from hetkern import Adjacency
from hetkern.ops.attention_registered import attention_op
from hetkern.ops.scoring import draw_seed
from tests.ops import attention_cases as cases
from tests.support import DEVICES, assert_near, device_of, needs_gpu, usable, with_gradients

on_each_device = pytest.mark.parametrize("device", DEVICES)


def problem(device, make=cases.sparse, dtype=torch.float32):
    adjacency, _ = make()
    inputs = [x.to(device).requires_grad_() for x in cases.random_inputs(adjacency, 3, 4, dtype)]
    return adjacency.to(device), inputs, cases.random_grad(adjacency, inputs[0]).to(device)


@on_each_device
@pytest.mark.parametrize(("dtype", "extras"), [(torch.float32, False), (torch.bfloat16, True)])
def test_opcheck(device, dtype, extras):
    adjacency, inputs, _ = problem(device, dtype=dtype)
    terms = [torch.randn(adjacency.num_edges, heads, device=device, requires_grad=True) for heads in (3, 1)]
    options = (0.5, draw_seed(device), *terms) if extras else (0.0, None, None, None)
    torch.library.opcheck(attention_op, (adjacency.handle, *inputs, 0.2, *options, None, True))


@on_each_device
def test_compiles_whole_and_once_for_any_edge_count(device):
    def layer(adjacency, h, scores):
        return hetkern.attention(adjacency, h * 2, scores, scores).relu()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    inputs = [torch.randn(9, 2, 8, device=device).requires_grad_(), torch.randn(9, 2, device=device).requires_grad_()]
    for nth, count in enumerate([30, 0, 47]):
        edge_index, grad = cases.random_edges(9, 9, count).to(device), torch.randn(9, 2, 8)

        def run(fn):  # the adjacency is dropped before the backward pass
            return with_gradients(lambda *x: fn(Adjacency.from_edge_index(edge_index, (9, 9)), *x), inputs, grad)  # noqa: B023

        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            cases.assert_all_near(run(compiled), run(layer))


@on_each_device
@pytest.mark.parametrize("by", ["edge", "source"])
def test_compiles_with_dropout_terms_and_weights(device, by):
    adjacency, inputs, grad = problem(device)
    inputs.append(torch.randn(adjacency.num_edges, device=device, requires_grad=True))

    def layer(h, s_src, s_dst, term):
        options = {"dropout": 0.5, "dropout_by": by, "edge_score": term, "return_weights": True}
        out, weights = hetkern.attention(adjacency, h, s_src, s_dst, **options)
        return out + weights.square().sum()

    results = []
    for fn in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        results.append(with_gradients(fn, inputs, grad))
    cases.assert_all_near(*results)


@needs_gpu
@pytest.mark.usefixtures("always_scan")
@pytest.mark.parametrize("backend", usable("triton", "cuda", "torch"))
@pytest.mark.parametrize(("make", "by"), [(cases.hubs, "edge"), (cases.bicliques, "source")])
def test_cuda_graph_draws_a_new_mask_at_each_replay(backend, make, by):
    adjacency, inputs, grad = problem("cuda", make)

    def step():
        options = {"dropout": 0.5, "dropout_by": by, "backend": backend}
        results = with_gradients(lambda *x: hetkern.attention(adjacency, *x, **options), inputs, grad)
        return [x.detach() for x in results]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    torch.manual_seed(1)
    replays = [(graph.replay(), [x.clone() for x in captured])[1] for _ in range(2)]
    assert not torch.equal(replays[0][0], replays[1][0])
    torch.manual_seed(1)
    for replay in replays:
        cases.assert_all_near(replay, step())


@needs_gpu
@pytest.mark.usefixtures("always_scan")
@pytest.mark.parametrize("backend", usable("triton", "cuda"))
@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
def test_runs_on_the_current_stream(backend, make):
    adjacency, inputs, grad = problem("cuda", make)
    want = cases.run(backend, adjacency, inputs, grad)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would now read the zeros
        got = cases.run(backend, adjacency, [a.copy_(b.detach()) for a, b in zip(late, inputs, strict=True)], grad)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


def test_float64_first_and_second_derivatives():
    adjacency, _ = cases.from_edges(cases.random_edges(4, 3, 9), (4, 4))
    inputs = [x.double().requires_grad_() for x in (*cases.random_inputs(adjacency, 2, 2), *torch.randn(2, 9, 2))]

    def op(h, s_src, s_dst, edge_score, edge_weight):
        torch.manual_seed(1)
        terms = {"edge_score": edge_score, "edge_weight": edge_weight}
        return hetkern.attention(adjacency, h, s_src, s_dst + h[..., 0], dropout=0.3, return_weights=True, **terms)

    assert torch.autograd.gradcheck(op, inputs)
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)


@on_each_device
def test_gradient_penalty_through_the_fused_kernels(device):
    adjacency, inputs, grad = problem(device, cases.instances)

    def penalty(op, leaves):
        first = torch.autograd.grad(op(*leaves), leaves, grad.to(leaves[0]), create_graph=True)
        return torch.autograd.grad(sum(d.square().sum() for d in first), leaves)

    exact, edges = [x.detach().cpu().double().requires_grad_() for x in inputs], adjacency.edge_index().cpu()
    got = penalty(lambda *x: hetkern.attention(adjacency, *x), inputs)
    cases.assert_all_near(got, penalty(lambda *x: cases.reference(edges, *x), exact))


def test_weights_come_in_the_callers_order():
    adjacency, edge_index = cases.sparse()
    h, s_src, s_dst = cases.random_inputs(adjacency)
    _, weights = hetkern.attention(adjacency, h, s_src, s_dst, return_weights=True)
    p = torch.nn.functional.leaky_relu(s_src[edge_index[0]] + s_dst[edge_index[1]], 0.2).double().exp()
    same_row = (edge_index[1, :, None] == edge_index[1]).double()
    assert_near(weights, p / (same_row @ p), 1e-6)


def test_function_can_be_applied_directly():
    adjacency, inputs, grad = problem("cpu")
    got = with_gradients(lambda *x: hetkern.ops.Attention.apply(adjacency, *x), inputs, grad)
    cases.assert_all_near(got, cases.expected(adjacency.edge_index(), inputs, grad))


def test_a_dropped_adjacency_is_freed_at_once():
    adjacency, inputs, grad = problem("cpu")
    gc.disable()
    hetkern.attention(adjacency, *inputs).backward(grad)
    layout = weakref.ref(adjacency.layout)
    del adjacency
    gc.enable()
    assert layout() is None


def dropout_masks(backend, calls, rows=64, copies=1):
    """[calls, rows, heads, 32]: how many of each pair's parallel edges a complete graph kept."""
    device = device_of(backend)
    edge_index = torch.cartesian_prod(torch.arange(32), torch.arange(rows)).T.repeat(1, copies)
    adjacency = Adjacency.from_edge_index(edge_index.to(device), (32, rows))
    h, scores = torch.eye(32, device=device)[:, None].expand(32, 8, 32), torch.zeros(max(rows, 32), 8, device=device)
    outs = [
        hetkern.attention(adjacency, h, scores[:32], scores[:rows], dropout=0.6, backend=backend) for _ in range(calls)
    ]
    return (torch.stack(outs).cpu() * 32 * copies * 0.4).round()


COMPILED = [name for name in usable() if name != "triton" or device_of(name) == "cuda"]


@pytest.mark.parametrize("backend", COMPILED)
def test_dropout_rate_and_independence(backend):
    kept = dropout_masks(backend, calls=16)
    z = (kept - 0.4) / (0.4 * 0.6) ** 0.5

    def assert_uncorrelated(product):
        assert product.mean().abs() < 4.5 / product.numel() ** 0.5

    assert_uncorrelated(z)
    for dim in range(4):  # calls, destinations, heads, sources
        for lag in 1, 2, 3:
            assert_uncorrelated(z * z.roll(lag, dim))
    # The key is a sum over these axes, so a weak hash would show on rectangles.
    for a, b in (1, 3), (1, 2), (2, 3):
        assert_uncorrelated(z * z.roll(1, a) * z.roll(1, b) * z.roll((1, 1), (a, b)))
    assert kept.sum(3).var() == pytest.approx(32 * 0.4 * 0.6, rel=0.06)


@pytest.mark.parametrize("backend", COMPILED)
def test_parallel_edges_drop_independently(backend):
    shares = dropout_masks(backend, calls=2, copies=3).flatten().long().bincount() / (2 * 64 * 8 * 32)
    assert shares.tolist() == pytest.approx([0.216, 0.432, 0.288, 0.064], abs=0.012)


def test_instances_of_a_pair_drop_independently():
    blocks = [(torch.tensor([0, 0]), torch.arange(500).repeat(2))] * 2
    adjacency, _ = cases.from_blocks(blocks, torch.stack([torch.zeros(500).long(), torch.arange(500)]), (1, 500), False)
    kept = 4.5 * hetkern.attention(adjacency, torch.ones(1, 8, 1), torch.zeros(1, 8), torch.zeros(500, 8), dropout=0.5)
    assert (kept.mean(), kept.var()) == pytest.approx((4.5, 9 / 4), rel=0.08)


def test_source_dropout_drops_a_source_for_all_its_destinations():
    adjacency, _ = cases.from_edges(torch.cartesian_prod(torch.arange(500), torch.arange(3)).T, (500, 3))
    options = {"dropout": 0.6, "dropout_by": "source", "return_weights": True}
    kept = (hetkern.attention(adjacency, *cases.random_inputs(adjacency, 8), **options)[1] > 0).view(500, 3, 8)
    assert torch.equal(kept.all(1), kept.any(1))
    assert kept.float().mean() == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"adjacency": torch.zeros(2, 3).long()}, TypeError, "adjacency must be a hetkern.Adjacency"),
        ({"h": torch.zeros(19, 2, 8)}, ValueError, r"h must have shape \[20, heads, width\], got \[19, 2, 8\]"),
        ({"h": torch.zeros(20, 16)}, ValueError, "h must have shape"),
        ({"h": torch.zeros(20, 16), "dropout": 0.5, "dropout_by": "source"}, ValueError, "h must have shape"),
        ({"h": torch.zeros(20, 2, 8).long()}, TypeError, "h must have dtype .* got torch.int64"),
        ({"h": torch.zeros(20, 2, 8, device="meta")}, ValueError, "h must be on device cpu"),
        ({"h": [1.0]}, TypeError, "h must be a dense tensor, got list"),
        ({"s_src": torch.zeros(20, 3)}, ValueError, r"s_src must have shape \[20, 2\]"),
        ({"s_dst": torch.zeros(20, 2)}, ValueError, r"s_dst must have shape \[12, 2\]"),
        ({"s_dst": torch.zeros(12, 2).double()}, TypeError, "s_dst must have dtype"),
        ({"edge_score": torch.zeros(68)}, ValueError, r"edge_score must have shape \[69, 1\]"),
        ({"edge_weight": torch.zeros(69, 3)}, ValueError, r"edge_weight must have shape \[69, 2\]"),
        ({"dropout": 1.5}, ValueError, "dropout must be between 0 and 1"),
        ({"dropout": float("nan")}, ValueError, "dropout must be between 0 and 1"),
        ({"dropout_by": "node"}, ValueError, "dropout_by must be 'edge' or 'source'"),
        ({"negative_slope": float("inf")}, ValueError, "negative_slope must be finite"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    adjacency, _ = cases.sparse()
    arguments = dict(zip(("h", "s_src", "s_dst"), cases.random_inputs(adjacency), strict=True), adjacency=adjacency)
    with pytest.raises(error, match=message):
        hetkern.attention(**arguments | change)


def test_a_tangent_is_refused_and_not_dropped_without_gradients():
    adjacency = hetkern.Adjacency.from_edge_index(torch.tensor([[0], [0]]), (1, 1))
    h, scores, forward_ad = torch.ones(1, 1, 1), torch.ones(1, 1), torch.autograd.forward_ad
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        hetkern.attention(adjacency, forward_ad.make_dual(h, h), scores, scores)
