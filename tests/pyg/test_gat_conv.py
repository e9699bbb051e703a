import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer

import hetkern
from hetkern.pyg import GATConv
from tests.pyg.support import (
    DEVICE,
    FORMS,
    accelerated,
    assert_as_pyg,
    assert_same,
    fused_only,
    in_form,
    random_edges,
    results,
)
from tests.support import assert_near


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def layer(*args, **options):
    conv = pyg.GATConv(*args, **options).to(DEVICE)
    if conv.bias is not None:
        torch.nn.init.normal_(conv.bias)
    return conv


@settings(max_examples=80)
@given(
    options=st.fixed_dictionaries(
        {name: st.booleans() for name in ("concat", "add_self_loops", "bias", "residual")}
        | {"heads": st.integers(1, 3), "negative_slope": st.sampled_from([0.2, 0.0, 2.0])}
    ),
    in_channels=st.sampled_from([4, (4, 4)]),
    given_as=st.sampled_from(["tensor", "pair", "pair and size", "source", "source and size"]),
    counts=st.sampled_from([(7, 5), (4, 9), (1, 1), (0, 0)]),
    num_edges=st.sampled_from([30, 2, 0]),
    form=st.sampled_from(FORMS),
    weights=st.booleans(),
)
def test_equals_pyg(options, in_channels, given_as, counts, num_edges, form, weights):
    torch.manual_seed(0)
    size = (counts[0], counts[0]) if given_as in ("tensor", "source") else counts
    x = randn(size[0], 4)
    if given_as != "tensor":
        x = x, randn(size[1], 4) if given_as.startswith("pair") else None
    assert_as_pyg(
        layer(in_channels, 3, fill_value=1.0, **options),  # PyG's "mean" overruns on a tall sparse matrix
        x,
        in_form(random_edges(*size, num_edges), size, form),
        size=size if given_as.endswith("size") else None,
        return_attention_weights=weights and form not in ("coo", "csr"),
    )


@given(
    fill_value=st.sampled_from(["mean", "max", 0.5, torch.tensor([2.0])]),
    edge_dim=st.sampled_from([3, 1, -1, None]),
    loops=st.booleans(),
    num_edges=st.sampled_from([30, 0]),
    flow=st.sampled_from(["source_to_target", "target_to_source"]),
)
def test_edge_features(fill_value, edge_dim, loops, num_edges, flow):
    torch.manual_seed(0)
    conv = layer(4, 3, heads=2, add_self_loops=loops, edge_dim=edge_dim, fill_value=fill_value, flow=flow)
    inputs = randn(6, 4), random_edges(6, 6, num_edges), randn(num_edges) if edge_dim == 1 else randn(num_edges, 3)
    conv(inputs[0], random_edges(6, 6, 1), randn(1, 1 if edge_dim == 1 else 3))
    assert_as_pyg(conv, *inputs, return_attention_weights=True)
    assert_as_pyg(conv, *inputs[:2])


@pytest.mark.parametrize("in_channels", [4, (4, 6)])
def test_many_destinations_are_scored_without_their_projection(in_channels):
    conv, num_dst = layer(in_channels, 128, heads=2, residual=True), 300
    x = randn(7, 4), randn(num_dst, 4 if in_channels == 4 else 6)
    assert_as_pyg(conv, x, random_edges(7, num_dst, 600))


def test_lazy_edge_features_work_in_a_checkpoint():
    def gradients(conv):
        torch.manual_seed(0)
        checkpoint(conv, *inputs, use_reentrant=False).square().sum().backward()
        return [parameter.grad for parameter in conv.parameters()]

    theirs, inputs = layer(4, 3, heads=2, edge_dim=-1), (randn(6, 4), random_edges(6, 6, 20), randn(20, 2))
    assert_same(gradients(accelerated(theirs)), gradients(theirs))


def test_a_patched_edge_projection_is_called():
    conv, inputs = layer(4, 3, edge_dim=3), (randn(6, 4), random_edges(6, 6, 20), randn(20, 3))
    conv.lin_edge.forward = torch.neg
    assert_near(accelerated(conv)(*inputs), conv(*inputs), 1e-5)


def test_mean_loop_features_with_more_destinations_than_sources():
    conv, x, edges = layer(4, 3, edge_dim=2), (randn(3, 4), randn(8, 4)), random_edges(3, 8, 30)
    edge_attr, early = randn(30, 2), edges[1] < 3
    want = conv((x[0], x[1][:3]), edges[:, early], edge_attr[early])
    assert_near(accelerated(conv)(x, edges, edge_attr)[:3], want, 1e-5)


def test_lazy_sizes():
    conv, inputs = GATConv((-1, -1), 3, edge_dim=-1).to(DEVICE), (randn(6, 4), random_edges(6, 6, 9), randn(9, 2))
    with fused_only():
        conv(*inputs)
    theirs = layer((4, 4), 3, edge_dim=2)
    theirs.load_state_dict(conv.state_dict(), strict=True)
    assert repr(conv) == "GATConv((-1, -1), 3, heads=1)"
    assert_as_pyg(theirs, *inputs, ours=conv)


@pytest.mark.parametrize("loops", [False, True])
def test_takes_an_adjacency(loops):
    conv, x, edges = layer(4, 3, heads=2, add_self_loops=loops, edge_dim=2), randn(5, 4), random_edges(5, 5, 20)
    adjacency, edge_attr = hetkern.Adjacency.from_edge_index(edges, (5, 5)), randn(20, 2)
    assert_as_pyg(conv, x, edges, our_args=(x, adjacency))
    assert_as_pyg(conv, x, edges, edge_attr, our_args=(x, adjacency, edge_attr), return_attention_weights=True)


@pytest.mark.parametrize("small_graph", [1 << 20, 0])
def test_dropout_masks_parallel_edges_apart_and_alike_in_both_passes(monkeypatch, small_graph):
    monkeypatch.setattr("hetkern.pyg.listed_layout._SMALL_GRAPH", small_graph)
    conv, x = GATConv(4, 3, heads=2, dropout=0.5, bias=False).to(DEVICE), randn(3, 4).requires_grad_()
    out, ((src, dst), alpha) = conv(x, random_edges(3, 3, 600), return_attention_weights=True)
    assert 0.3 < (alpha[(src == 0) & (dst == 1)] == 0).float().mean() < 0.7
    messages = (alpha[..., None] * conv.lin(x).view(3, 2, 3)[src]).flatten(1)
    want, grad = torch.zeros_like(out).index_add(0, dst, messages), randn(3, 6)
    assert_near(out, want, 1e-5)
    assert_near(*(torch.autograd.grad(y, x, grad, retain_graph=True)[0] for y in (out, want)), 1e-4)


@pytest.mark.parametrize("options", [{"aggr": "mean"}, {"aggr": "max"}, {}])
def test_what_the_kernels_lack_runs_in_pyg(options):
    conv, inputs = layer(4, 3, heads=2, **options), (randn(6, 4), in_form(random_edges(6, 6, 20), (6, 6), "coo"))
    asked = {"return_attention_weights": not options}
    assert_same(*(results(model, inputs, asked, torch.float32) for model in (accelerated(conv), conv)))


def test_subclasses():
    class GATConv(hetkern.pyg.GATConv):
        pass

    class Doubled(GATConv):
        def message(self, x_j, alpha):
            return 2 * super().message(x_j, alpha)

    theirs, inputs = layer(4, 3, bias=False), (randn(6, 4), random_edges(6, 6, 20))
    for kind, factor in (GATConv, 1), (Doubled, 2):
        ours = kind(4, 3, bias=False).to(DEVICE)
        ours.load_state_dict(theirs.state_dict())
        assert_near(ours(*inputs), factor * theirs(*inputs), 1e-5)
        ours.register_edge_update_forward_hook(lambda conv, inputs, alpha: 3 * alpha)
        assert_near(ours(*inputs), 3 * factor * theirs(*inputs), 1e-5)


@pytest.mark.parametrize("algorithm", [GNNExplainer(epochs=3), AttentionExplainer()])
@pytest.mark.parametrize("explained_before", [False, True])
def test_explainers(algorithm, explained_before):
    def edge_mask(model):
        torch.manual_seed(0)
        config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
        return Explainer(model, algorithm, "model", config, edge_mask_type="object")(x, edges, index=1).edge_mask

    theirs, x, edges = pyg.GAT(4, 6, 2, heads=2).to(DEVICE), randn(6, 4), random_edges(6, 6, 20)
    edges = edges[:, edges[0] != edges[1]]
    if explained_before:
        edge_mask(theirs)
    ours = accelerated(theirs)
    assert_near(edge_mask(ours), edge_mask(copy.deepcopy(theirs)), 1e-4)
    assert_as_pyg(theirs, x, edges, ours=ours)


def test_a_propagate_set_on_the_layer_runs():
    conv, x, edges = pyg.GATConv(4, 3, bias=False).to(DEVICE), randn(6, 4), random_edges(6, 6, 20)
    plain, propagate = conv(x, edges), conv.propagate
    conv.propagate = lambda *args, **kwargs: 2 * propagate(*args, **kwargs)
    assert_near(hetkern.accelerate(conv)(x, edges), 2 * plain, 1e-5)


def test_edge_features_with_a_middle_dimension():
    assert_as_pyg(layer(4, 3, heads=2, edge_dim=5), randn(6, 4), random_edges(6, 6, 20), randn(20, 1, 5))


def test_forward_mode_derivatives():
    conv, x, edges = layer(4, 3), randn(6, 4), random_edges(6, 6, 20)
    with forward_ad.dual_level():
        outs = [f(forward_ad.make_dual(x, x), edges) for f in (accelerated(conv), conv)]
        assert_near(*(forward_ad.unpack_dual(out).tangent for out in outs), 1e-5)


def test_make_fx_does_not_keep_the_example_graph():
    conv, x, edges = layer(4, 3, add_self_loops=False), randn(6, 4), random_edges(6, 6, 20)
    ours = accelerated(conv)
    traced = make_fx(lambda x, edges: ours(x, edges))(x, edges)
    assert_near(traced(x, edges.flip(0)), conv(x, edges.flip(0)), 1e-5)


def test_function_transforms_and_tracing():
    conv, x, edges = layer(4, 3), randn(6, 4), random_edges(6, 6, 20)
    ours = accelerated(conv)
    assert_near(*(torch.func.grad(lambda x, f=f: f(x, edges).square().sum())(x) for f in (ours, conv)), 1e-5)
    with pytest.warns((torch.jit.TracerWarning, DeprecationWarning)):
        traced = torch.jit.trace(ours, (x, edges))
    assert_near(traced(x, edges.flip(0)), conv(x, edges.flip(0)), 1e-5)


def test_a_half_precision_hub_does_not_overflow():
    conv = GATConv(1, 1, add_self_loops=False, bias=False).to(DEVICE, torch.float16)
    edges, x = torch.zeros(2, 70_000, dtype=torch.int64, device=DEVICE), randn(1, 1).half()
    assert_near(conv(x, edges), conv.lin(x), 1e-3)


def test_the_output_may_be_edited_in_place():
    conv, inputs = layer(4, 3, heads=2, bias=False), (randn(6, 4), random_edges(6, 6, 20))
    assert_same(*(torch.autograd.grad(f(*inputs).relu_().sum(), f.lin.weight) for f in (accelerated(conv), conv)))


def test_autocast_returns_float32():
    conv, inputs = layer(4, 3, heads=2, bias=False, edge_dim=2), (randn(6, 4), random_edges(6, 6, 20), randn(20, 2))
    with torch.autocast(DEVICE, torch.bfloat16), fused_only():
        out = accelerated(conv)(*inputs)
    assert out.dtype == torch.float32
    assert_near(out, conv(*inputs), 0.02)


def test_bad_input():
    conv, x, edges = GATConv(4, 3).to(DEVICE), randn(6, 4), random_edges(6, 6, 20)
    with pytest.raises(IndexError, match="destination in edge_index is out of range"):
        conv((x, x[:2]), edges)
    with pytest.raises(ValueError, match="expected size 7"):
        conv(x, edges, size=(7, 6))
    with pytest.raises(AssertionError, match="Static graphs"):
        conv(x[None], edges)


def test_a_sparse_matrix_runs_under_compile():
    conv, inputs = layer(4, 3), (randn(6, 4), in_form(random_edges(6, 6, 20), (6, 6), "csr"))
    assert_as_pyg(conv, *inputs, ours=torch.compile(accelerated(conv), backend="eager"))


@pytest.mark.parametrize("by_edge", [False, True])
def test_compiles_whole_once_for_all_edge_counts(compiled, by_edge):
    conv = layer(4, 3, heads=2, edge_dim=2)
    ours = compiled(accelerated(conv), dynamic=True)
    for count in 20, 31, 57:
        inputs = randn(6, 4), random_edges(6, 6, count), randn(count, 2) if by_edge else None
        assert_as_pyg(conv, *inputs, ours=ours, return_attention_weights=by_edge)
