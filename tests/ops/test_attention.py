import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hetkern
from tests.cuda_on_cpu import COMPILER, cuda_on_cpu
from tests.ops import attention_cases as cases
from tests.ops.attention_cases import assert_all_near, check, expected, random_grad, random_inputs, run
from tests.support import assert_near, device_of, usable

pytestmark = pytest.mark.usefixtures("always_scan")
EMULATED = ["cuda_on_cpu"] if COMPILER and not torch.cuda.is_available() else []


@pytest.fixture(params=usable() + EMULATED)
def backend(request):
    if request.param in EMULATED:
        with cuda_on_cpu():
            yield "torch"
    else:
        yield request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", cases.GRAPHS)
def test_matches_float64(backend, make, dtype):
    graph = make()
    check(backend, graph, random_inputs(graph[0], dtype=dtype))


@pytest.mark.parametrize("shape", [(8, 8), (1, 1), (3, 5), (8, 16), (4, 64), (1, 128), (19, 2), (1, 300)], ids=str)
@pytest.mark.parametrize("make", [cases.sparse, cases.instances])
def test_any_heads_and_width(backend, make, shape):
    graph = make()
    check(backend, graph, random_inputs(graph[0], *shape))


@pytest.mark.parametrize("width", [1101, 4096])
def test_very_wide_heads(backend, width):
    graph = cases.from_edges(cases.random_edges(3, 2, 5), (3, 2))
    check(backend, graph, [*random_inputs(graph[0], 1, width), torch.randn(5, 1), torch.randn(5, 1)], absolute=1e-5)


def test_plain_torch_with_too_many_scores_to_hold(monkeypatch):
    monkeypatch.setattr("hetkern.ops.plain.attention._HELD_SCORES", 0)
    graph = cases.hubs()
    check("torch", graph, random_inputs(graph[0]))


@pytest.mark.parametrize("slope", [0.0, 0.01, 1.0, -0.5, 2.0])
def test_any_slope(backend, slope):
    graph = cases.instances()
    check(backend, graph, random_inputs(graph[0]), slope)


@settings(max_examples=12)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 60), st.integers(0, 3), st.integers(0, 2**31))
def test_random_graphs(backend, num_src, num_dst, count, num_blocks, seed):
    torch.manual_seed(seed)
    edges, size = cases.random_edges(num_src, num_dst, count), (num_src, num_dst)
    blocks = [(torch.randint(num_src, (b + 1,)), torch.randint(num_dst, (7 - b,))) for b in range(num_blocks)]
    graph = cases.from_blocks(blocks, edges, size, distinct=False) if blocks else cases.from_edges(edges, size)
    check(backend, graph, random_inputs(graph[0]), absolute=2e-5)


@pytest.mark.parametrize("make", [cases.sparse, cases.bicliques])
def test_tied_scores_and_scores_of_zero(backend, make):
    graph = make()
    h, s_src, s_dst = random_inputs(graph[0])
    check(backend, graph, [h, s_src.round(), s_dst.round()])


@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
@pytest.mark.parametrize("shift", [1e4, -1e4])
def test_scores_near_1e4_lose_nothing(backend, make, shift):
    graph = make()
    h, s_src, s_dst = random_inputs(graph[0])
    # Eighths and a slope of a quarter keep every score exact in float32, so any error is the softmax's.
    check(backend, graph, [h, (8 * s_src).round() / 8 + shift, (8 * s_dst).round() / 8], slope=0.25)


@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques, cases.instances])
def test_scores_spread_over_1e4(backend, make):
    graph = make()
    h, s_src, s_dst = random_inputs(graph[0])
    check(backend, graph, [h, (1e4 * s_src).round(), (1e4 * s_dst).round()], slope=0.25, absolute=2e-5)


@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
@pytest.mark.parametrize("mask", [-1.1e30, torch.finfo(torch.float32).min])
def test_huge_finite_masks_on_whole_rows_give_means(backend, make, mask):
    graph = make()
    h, s_src, s_dst = random_inputs(graph[0])
    check(backend, graph, [h, torch.full_like(s_src, mask), s_dst])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
def test_score_gradients_survive_half_features_of_mean_10(backend, make, dtype):
    graph = make()
    h, s_src, s_dst = random_inputs(graph[0])
    check(backend, graph, [(h + 10).to(dtype), s_src, s_dst], relative=2e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_row_of_70000_edges(backend, dtype):
    if backend == "triton" and device_of(backend) == "cpu" and dtype == torch.float32:
        pytest.skip("slow in the interpreter")
    graph = cases.from_edges(torch.stack([torch.arange(70_000), torch.zeros(70_000).long()]), (70_000, 1))
    device = device_of(backend)
    h, s_src = torch.rand(70_000, 1, 2).add(1).to(dtype), torch.full((70_000, 1), 0.3)
    s_src[0] = 1
    inputs = [h, s_src, torch.zeros(1, 1)]
    if backend == "triton" and device == "cpu":
        want = cases.reference(graph[1], *(x.double() for x in inputs))
        assert_near(hetkern.attention(graph[0], *inputs, backend=backend), want, 1e-3)
    else:
        check(backend, graph, inputs)


@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
def test_minus_infinity_masks_edges_segments_and_rows(backend, make):
    adjacency, edge_index = make()
    if make is cases.hubs:  # in source order, so that whole segments are masked
        adjacency, edge_index = cases.from_edges(edge_index[:, edge_index[0].argsort()], adjacency.size)
    h, s_src, s_dst = random_inputs(adjacency)
    s_src[: adjacency.num_src * 3 // 4, 0] = s_src[:, 1] = s_dst[3] = -torch.inf
    check(backend, (adjacency, edge_index), [h, s_src - 50, s_dst])


@pytest.mark.parametrize("make", [cases.sparse, cases.bicliques])
@pytest.mark.parametrize("poisoned", [0, 1], ids=["h", "s_src"])
@pytest.mark.parametrize("width", [8, 3])
def test_nan_reaches_only_the_rows_that_have_it_as_a_neighbour(backend, make, poisoned, width):
    adjacency, (src, dst) = make()
    for node in 0, int(src[0]), int(src[-1]):
        inputs = random_inputs(adjacency, 2, width)
        inputs[poisoned][node, 0] = torch.nan
        out, *_, d_dst = run(backend, adjacency, inputs, random_grad(adjacency, inputs[0]))
        reached = torch.zeros(adjacency.num_dst, 2, dtype=torch.bool)
        reached[dst[src == node], 0] = True
        assert torch.equal(out.isnan().all(2).cpu(), reached)
        assert out.cpu()[~reached].isfinite().all() and d_dst.cpu()[~reached].isfinite().all()


def test_nan_in_nodes_without_edges_goes_nowhere(backend):
    adjacency, _ = cases.sparse()
    inputs = random_inputs(adjacency, 2, 3)
    grad = random_grad(adjacency, inputs[0])
    want = run(backend, adjacency, inputs, grad)
    inputs[0][-1] = inputs[1][-1] = inputs[2][-1] = torch.nan
    assert_all_near(run(backend, adjacency, inputs, grad), want)


def test_strided_and_unaligned_inputs(backend):
    adjacency, edge_index = cases.sparse()
    device = device_of(backend)
    h = torch.randn(20 * 16 + 1, device=device)[1:].view(20, 2, 8)
    grad = torch.randn(12 * 16 + 1, device=device)[1:].view(12, 2, 8)
    scores = [torch.randn(2, 20, device=device).T, torch.randn(12, 1, device=device).expand(12, 2)]
    for inputs in [h, *scores], [torch.randn(20, 2, 16, device=device)[..., ::2], *scores]:
        want = expected(edge_index, [x.cpu() for x in inputs], grad)
        assert_all_near(run(backend, adjacency, inputs, grad), want)


@pytest.mark.parametrize("size", [(0, 0, 2, 4), (0, 3, 2, 4), (3, 0, 2, 4), (3, 3, 0, 4), (3, 3, 2, 0)], ids=str)
def test_empty_dimensions(backend, size):
    adjacency, _ = cases.from_edges(cases.random_edges(3, 3, 5 if min(size[:2]) else 0), size[:2])
    inputs = random_inputs(adjacency, *size[2:])
    out, *gradients = run(backend, adjacency, inputs, random_grad(adjacency, inputs[0]))
    assert out.shape == size[1:] and [d.shape for d in gradients] == [x.shape for x in inputs]
    assert not any(x.any() for x in (out, *gradients))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [cases.sparse, cases.hubs, cases.bicliques])
def test_inference_gives_the_training_output(backend, make, dtype):
    adjacency, edge_index = make()
    inputs, device = random_inputs(adjacency, dtype=dtype), device_of(backend)
    with torch.inference_mode():
        adjacency = adjacency.to(device)
        out = hetkern.attention(adjacency, *(x.to(device) for x in inputs), backend=backend)
    assert_all_near([out], [cases.reference(edge_index, *(x.double() for x in inputs))])
    if make is cases.sparse:  # what was built in inference mode serves for training
        check(backend, (adjacency, edge_index), inputs)


@pytest.mark.parametrize("make", [cases.sparse, cases.hubs, cases.instances])
def test_edge_terms(backend, make):
    adjacency, edge_index = make()
    if make is cases.instances:
        edge_index = adjacency.edge_index()
    terms = [torch.randn(adjacency.num_edges, 2), torch.randn(adjacency.num_edges, 2)]
    check(backend, (adjacency, edge_index), [*random_inputs(adjacency), *terms])


@pytest.mark.parametrize("name", ["edge_score", "edge_weight"])
def test_one_edge_term_for_all_heads(backend, name):
    adjacency, edge_index = cases.sparse()
    device, inputs, term = (
        device_of(backend),
        random_inputs(adjacency, 3, 5),
        torch.randn(adjacency.num_edges),
    )
    on_device, exact = term.to(device).requires_grad_(), term.double().requires_grad_()
    out = hetkern.attention(adjacency.to(device), *(x.to(device) for x in inputs), backend=backend, **{name: on_device})
    want = cases.reference(edge_index, *(x.double() for x in inputs), **{name: exact[:, None]})
    assert_near(out, want, 1e-5)
    assert_near(
        *torch.autograd.grad(out.square().sum(), on_device),
        *torch.autograd.grad(want.square().sum(), exact),
        1e-5,
    )


@pytest.mark.parametrize("by", ["edge", "source"])
@pytest.mark.parametrize("make", [cases.sparse, cases.hubs, cases.bicliques, cases.instances])
def test_dropout_applies_the_mask_that_the_weights_show(backend, make, by):
    adjacency, _ = make()
    device, inputs = device_of(backend), random_inputs(adjacency, 3, 4)
    if make is cases.sparse:
        inputs += [torch.randn(adjacency.num_edges, 3), torch.randn(adjacency.num_edges, 3)]
    grad, options = random_grad(adjacency, inputs[0]), {"dropout": 0.6, "dropout_by": by}
    torch.manual_seed(1)
    got = run(backend, adjacency, inputs, grad, **options)
    torch.manual_seed(1)
    flat = [torch.zeros_like(x, device=device) for x in inputs[:3]]
    _, weights = hetkern.attention(adjacency.expanded().to(device), *flat, return_weights=True, **options)
    mask = weights.cpu() > 0
    assert mask.any() and not mask.all()
    assert_all_near(got, expected(adjacency.edge_index(), inputs, grad, factor=mask.double() / 0.4))


def test_dropout_of_one_gives_zeros(backend):
    adjacency, _ = cases.sparse()
    inputs = random_inputs(adjacency)
    assert not any(x.any() for x in run(backend, adjacency, inputs, random_grad(adjacency, inputs[0]), dropout=1.0))


@pytest.mark.parametrize(("make", "dropout"), [(cases.hubs, 0.5), (cases.bicliques, 0.0)])
def test_same_seed_gives_same_bits_on_any_thread_count(backend, make, dropout):
    adjacency, _ = make()
    inputs, threads, results = random_inputs(adjacency), torch.get_num_threads(), []
    grad = random_grad(adjacency, inputs[0])
    for count in 3, 1:
        torch.manual_seed(1)
        torch.set_num_threads(count)
        results.append(run(backend, adjacency, inputs, grad, dropout=dropout))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_nothing_is_saved_for_each_edge(backend):
    adjacency, _ = cases.from_edges(cases.random_edges(6, 6, 300), (6, 6))
    inputs, sizes = random_inputs(adjacency), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
        run(backend, adjacency, inputs, random_grad(adjacency, inputs[0]), dropout=0.5)
    assert max(sizes) == inputs[0].numel()


def test_autocast_follows_the_features(backend):
    graph = cases.sparse()
    h, s_src, s_dst = random_inputs(graph[0])
    with torch.autocast(device_of(backend), torch.bfloat16):
        check(backend, graph, [h, s_src, s_dst])
        check(backend, graph, [h.bfloat16(), s_src.bfloat16(), s_dst])
