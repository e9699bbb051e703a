import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import example, given
from hypothesis import strategies as st

import hetkern
from hetkern.pyg import HANConv
from tests.pyg.support import (
    COUNTS,
    DEVICE,
    FORMS,
    METADATA,
    accelerated,
    assert_as_pyg,
    assert_same,
    fused_only,
    in_form,
    random_edges,
    random_inputs,
    results,
)
from tests.support import assert_near

RELATIONS = METADATA[1]


def layer(kind=pyg.HANConv, in_channels=5, **options):
    return kind(in_channels, 8, METADATA, heads=2, **options).to(DEVICE)


def size_of(relation, counts=COUNTS):
    return counts[relation[0]], counts[relation[2]]


@given(
    counts=st.fixed_dictionaries({kind: st.sampled_from([6, 1, 11, 0]) for kind in "abc"}),
    graphs=st.dictionaries(
        st.sampled_from(RELATIONS), st.tuples(st.sampled_from([25, 3, 0]), st.sampled_from(FORMS)), min_size=1
    ),
    heads=st.integers(1, 3),
    width=st.sampled_from([1, 3, 8]),
    slope=st.sampled_from([0.2, 0.0, 1.5, -0.3]),
)
def test_equals_pyg(counts, graphs, heads, width, slope):
    torch.manual_seed(0)
    widths = {"a": 3, "b": 5, "c": 2}
    conv = pyg.HANConv(widths, heads * width, METADATA, heads, slope).to(DEVICE)
    x = {kind: torch.randn(count, widths[kind], device=DEVICE) for kind, count in counts.items()}
    edges = {
        r: in_form(random_edges(*size_of(r, counts), count), size_of(r, counts), form)
        for r, (count, form) in graphs.items()
    }
    assert_as_pyg(conv, x, edges, True)
    assert_as_pyg(conv, x, edges)


@pytest.mark.parametrize("converted", [RELATIONS, RELATIONS[1::2], RELATIONS[:1]])
def test_takes_adjacencies(converted, types_run):
    x, edges = random_inputs()
    mixed = edges | {r: hetkern.Adjacency.from_edge_index(edges[r], size_of(r)) for r in converted}
    assert_as_pyg(layer(), x, edges, our_args=(x, mixed))


def test_reversed_flow_and_sparse_features():
    x, edges = random_inputs(dict.fromkeys("abc", 6))
    assert_as_pyg(layer(flow="target_to_source"), x, edges)
    conv, sparse = layer(), {kind: rows.to_sparse() for kind, rows in x.items()}
    assert_near(accelerated(conv)(sparse, edges)["a"], conv(x, edges)["a"], 1e-5)


def test_no_relations():
    assert layer(HANConv)(random_inputs()[0], {}) == dict.fromkeys("abc")


@pytest.fixture(params=["joined", "apart"])
def types_run(request, monkeypatch):
    if request.param == "apart":
        monkeypatch.setattr("hetkern.pyg.han_conv._SMALL_LAYER", {DEVICE: 0})


def test_what_the_loss_does_not_reach_has_no_gradient(types_run):
    theirs, inputs = layer(), random_inputs()
    ours = accelerated(theirs)
    for conv in theirs, ours:
        conv(*inputs)["a"].mul_(2).sum().backward()
    assert theirs.lin_src["c__v__b"].grad is None
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


@given(
    heard=st.sets(st.sampled_from("ab"), min_size=1),
    spoilt=st.sampled_from(
        ["a", "b", "c", *(f"lin_{end}.{'__'.join(r)}" for end in ("src", "dst") for r in RELATIONS)]
    ),
    value=st.sampled_from([torch.nan, torch.inf]),
    create_graph=st.booleans(),
)
@example(heard={"a"}, spoilt="c", value=torch.nan, create_graph=False)
@example(heard={"a"}, spoilt="a", value=torch.nan, create_graph=False)
@example(heard={"a"}, spoilt="lin_src.a__t__b", value=torch.nan, create_graph=True)
def test_a_type_that_the_loss_ignores_spoils_no_gradient(heard, spoilt, value, create_graph):
    def gradients(conv):
        out = conv(x, edges)
        loss = sum(out[kind].square().sum() for kind in heard)
        return torch.autograd.grad(loss, list(conv.parameters()), create_graph=create_graph, allow_unused=True)

    torch.manual_seed(0)
    conv, (x, edges) = layer(), random_inputs({"a": 5, "b": 5, "c": 5})
    x = {kind: torch.cat([rows, rows[:1]]) for kind, rows in x.items()}
    edges["a", "t", "b"][0, 0] = edges["c", "v", "b"][0, 0] = 5  # the last nodes have no other edges
    (x[spoilt] if spoilt in x else conv.get_parameter(spoilt)).data[-1, 0] = value
    for ours, theirs in zip(gradients(accelerated(conv)), gradients(conv), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None and theirs.isfinite().all():
            assert_near(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("create_graph", [False, True])
def test_only_an_ignored_type_is_trained(create_graph):
    conv, scale = layer(HANConv).requires_grad_(False), torch.ones((), device=DEVICE, requires_grad=True)
    leaves, out = [scale, conv.proj["c"].weight.requires_grad_()], conv(*random_inputs())["a"]
    got = torch.autograd.grad((scale * out).sum(), leaves, create_graph=create_graph, allow_unused=True)
    assert_same(got, [out.sum(), None])


@pytest.mark.parametrize("hooked", ["proj.c.weight", "lin_dst.c__v__b", "features"])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_is_called_only_with_a_gradient(hooked, register):
    conv, (x, edges), calls = layer(HANConv), random_inputs(), []
    getattr(x["c"].requires_grad_() if hooked == "features" else conv.get_parameter(hooked), register)(calls.append)
    conv(x, edges)["a"].sum().backward()
    assert not calls
    conv(x, edges)["b"].sum().backward()
    assert len(calls) == 1


def test_each_backward_pass_reaches_only_its_own_types():
    def gradients(conv):
        out = conv(*inputs)
        out["b"].sum().backward(retain_graph=True)
        return torch.autograd.grad(out["a"].sum(), list(conv.parameters()), allow_unused=True)

    conv, inputs = layer(), random_inputs()
    assert_same(gradients(accelerated(conv)), gradients(conv))


@pytest.mark.parametrize("create_graph", [False, True])
def test_ignoring_a_type_keeps_the_dropout_masks(create_graph):
    conv = layer(HANConv, dropout=0.5)
    out, leaves = conv(*random_inputs()), [conv.q, conv.proj["a"].weight, conv.proj["b"].weight]
    want = torch.autograd.grad(out["a"].sum() + 0 * out["b"].sum(), leaves, retain_graph=True)
    assert_same(torch.autograd.grad(out["a"].sum(), leaves, create_graph=create_graph), want)


def test_a_second_layer_passes_on_what_the_loss_ignores():
    def gradients(first, second):
        loss = second(first(x, edges), {r: edges[r] for r in RELATIONS[1:3]})["a"].sum()
        return torch.autograd.grad(loss, [*first.parameters(), *second.parameters()], allow_unused=True)

    convs, (x, edges) = (layer(), layer(in_channels=8)), random_inputs({"a": 9, "b": 7}, RELATIONS[:4])
    assert_same(gradients(*map(accelerated, convs)), gradients(*convs))


def test_unconnected_types_take_a_backward_pass_each():
    theirs, inputs = layer(), random_inputs(relations=[("a", "s", "a"), ("c", "v", "b")])
    ours = accelerated(theirs)
    for conv in theirs, ours:
        out = conv(*inputs)
        out["a"].sum().backward()
        out["b"].sum().backward()
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


def test_a_nan_spreads_through_the_semantic_weights():
    x, edges = random_inputs()
    x["b"][edges["b", "r", "a"][0, 0], 0] = torch.nan
    assert layer(HANConv)(x, edges)["a"].isnan().all()


def test_second_derivatives(types_run):
    def penalty_gradients(conv):
        rows = x["b"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(conv(x | {"b": rows}, edges)["a"].square().sum(), rows, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(conv.parameters()), allow_unused=True)

    conv, (x, edges) = layer(), random_inputs()
    assert_same(penalty_gradients(accelerated(conv)), penalty_gradients(conv))


def test_starts_and_saves_as_pyg():
    torch.manual_seed(1)
    ours = layer(HANConv)
    torch.manual_seed(1)
    theirs = layer()
    assert repr(ours) == repr(theirs) == "HANConv(8, heads=2)"
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    theirs.load_state_dict(ours.state_dict(), strict=True)


def test_lazy_layer_loads_a_checkpoint_and_leaves_absent_types_lazy():
    theirs, ours, (x, edges) = layer(), layer(HANConv, -1), random_inputs()
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert_as_pyg(theirs, x, edges, ours=ours)
    fresh = layer(HANConv, -1)
    assert fresh({"a": x["a"]}, {RELATIONS[1]: edges[RELATIONS[1]]})["a"].shape == (9, 8)
    assert isinstance(fresh.proj["b"].weight, torch.nn.UninitializedParameter)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda conv: pickle.loads(pickle.dumps(conv))])
def test_copies(clone):
    theirs, inputs = layer(), random_inputs()
    ours = accelerated(theirs)
    ours(*inputs)
    assert_as_pyg(theirs, *inputs, ours=clone(ours))


def test_dropout_is_unbiased_and_only_in_training():
    conv, (x, edges) = layer(HANConv, dropout=0.5), random_inputs(edges=2000)
    exact = conv.eval()(x, edges, return_attention_weights=True)[1][RELATIONS[0]]
    dropped = conv.train()(x, edges, return_attention_weights=True)[1][RELATIONS[0]]
    kept = dropped != 0
    assert 0.45 < kept.float().mean() < 0.55
    assert_near(dropped[kept], 2 * exact[kept], 1e-5)
    assert not layer(HANConv, dropout=1.0)(x, edges)["a"].any()


class Exposed(pyg.HANConv):
    """PyG's layer, with the masks multiplied in and the weights kept."""

    def forward(self, x, edges, edge_mask_dict, return_attention_weights):
        self.masks, self.weights = [edge_mask_dict.get(r) for r in edges], []
        return super().forward(x, edges), dict(zip(edges, self.weights, strict=True))

    def message(self, x_j, alpha_i, alpha_j, index, size_i):
        scores = torch.nn.functional.leaky_relu(alpha_i + alpha_j, self.negative_slope)
        alpha, mask = pyg.conv.han_conv.softmax(scores, index, None, size_i), self.masks.pop(0)
        self.weights.append(alpha if mask is None else alpha * mask.view(len(mask), -1))
        return (x_j * self.weights[-1][..., None]).flatten(1)


@pytest.mark.parametrize("converted", [[], RELATIONS[:2], RELATIONS])
def test_edge_masks_and_weights(converted):
    theirs, ours, (x, edges) = layer(Exposed), layer(HANConv), random_inputs()
    ours.load_state_dict(theirs.state_dict())
    masks = {RELATIONS[0]: torch.rand(20, device=DEVICE), RELATIONS[3]: torch.rand(20, 2, device=DEVICE)}
    mixed = edges | {r: hetkern.Adjacency.from_edge_index(edges[r], size_of(r)) for r in converted}
    assert_as_pyg(theirs, x, edges, ours=ours, our_args=(x, mixed), edge_mask_dict=masks, return_attention_weights=True)


def test_hooks_take_the_path_of_pyg():
    theirs, inputs, fired = layer(), random_inputs(), []
    ours = accelerated(theirs)
    for conv in theirs, ours:
        handle = conv.register_message_forward_hook(lambda conv, inputs, out: fired.append(conv) or out * 2)
    assert_same(results(ours, inputs, {}, torch.float32), results(theirs, inputs, {}, torch.float32))
    assert fired.count(ours) == len(RELATIONS)
    with pytest.raises(ValueError, match="need the fused kernels"):
        ours(*inputs, return_attention_weights=True)
    handle.remove()
    with fused_only():
        ours(*inputs)


def test_a_patched_semantic_layer_is_called():
    theirs, inputs = layer(), random_inputs()
    theirs.k_lin.forward = torch.neg
    assert_same(*(results(conv, inputs, {}, torch.float32) for conv in (accelerated(theirs), theirs)))


@pytest.mark.parametrize("bad", [-1, 7, 2**32, 2**40])
def test_an_id_out_of_range_names_its_relation(bad):
    conv, (x, edges) = layer(HANConv), random_inputs()
    conv(x, edges)
    edges["b", "u", "a"][0, 4] = bad
    with pytest.raises(IndexError, match=f"source in b/u/a is out of range: got {bad} for 7 nodes"):
        conv(x, edges)


def test_bad_input():
    conv, (x, edges), relation = layer(HANConv), random_inputs(), RELATIONS[0]
    one = edges[relation]
    for error, features, graphs in [
        (ValueError, x, {relation: one.float()}),
        (ValueError, x, {relation: one[0]}),
        (ValueError, x, {relation: one.t()}),
        (ValueError, x, {relation: in_form(one, (7, 9), "csr").to_sparse_csc()}),
        (ValueError, x, {relation: in_form(one, (8, 9), "csr")}),
        (ValueError, x, {relation: hetkern.Adjacency.from_edge_index(one, (8, 9))}),
        (AttributeError, x, {("b", "unknown", "a"): one}),
        (KeyError, {"a": x["a"]}, edges),
        (KeyError, x | {"d": x["a"]}, edges),
        (TypeError, x | {"c": None}, edges),
    ]:
        with pytest.raises(error):
            conv(features, graphs)
    with pytest.raises(ValueError, match="multiple of heads"):
        HANConv(5, 7, METADATA, heads=2)(x, edges)
    with pytest.raises(ValueError, match=r"edge_mask_dict.*must have shape \[20, 2\]"):
        conv(x, edges, edge_mask_dict={relation: torch.ones(19, device=DEVICE)})
    with pytest.raises(ValueError, match="not in edge_index_dict"):
        conv(x, edges, edge_mask_dict={("a", "r", "b"): torch.ones(20, device=DEVICE)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler(dtype):
    theirs, (x, edges) = layer(), random_inputs()
    ours, scaler = accelerated(theirs), torch.amp.GradScaler(DEVICE, init_scale=128)
    optimiser = torch.optim.SGD(ours.parameters(), 0.1)
    with torch.autocast(DEVICE, dtype), fused_only():
        out, beta = ours(x, edges, True)
    assert out["a"].dtype == beta["a"].dtype == torch.float32
    scaler.scale(out["a"].square().sum()).backward()
    scaler.step(optimiser)
    want = theirs(x, edges)["a"]
    want.square().sum().backward()
    assert_near(out["a"], want, 0.02)
    assert_near(ours.proj["b"].weight.grad, theirs.proj["b"].weight.grad, 0.05)


def test_compiles_whole_once_for_all_sizes(compiled):
    conv = layer()
    ours = compiled(accelerated(conv), dynamic=True)
    for count in 20, 31, 57:
        x, edges = random_inputs({"a": count - 1, "b": count - 3, "c": count - 7}, RELATIONS[:3], count)
        assert_as_pyg(conv, x, edges, True, ours=ours)
    edges[RELATIONS[0]].data[0] = 0
    assert_as_pyg(conv, x, edges, True, ours=ours)


def test_compiles_with_adjacencies_masks_and_weights(compiled):
    conv, (x, edges) = layer(HANConv), random_inputs(relations=RELATIONS[:2])
    edges[RELATIONS[0]] = hetkern.Adjacency.from_edge_index(edges[RELATIONS[0]], (7, 9))
    edges[RELATIONS[1]] = in_form(edges[RELATIONS[1]], (9, 9), "EdgeIndex")
    options = {"edge_mask_dict": {RELATIONS[1]: torch.rand(20, device=DEVICE)}, "return_attention_weights": True}
    assert_same(*(results(model, (x, edges), options, torch.float32) for model in (compiled(conv), conv)))


@pytest.mark.parametrize("with_gradients", [True, False])
def test_exports(with_gradients):
    conv, inputs = layer(), random_inputs(relations=RELATIONS[:2])
    with torch.set_grad_enabled(with_gradients):
        program = torch.export.export(accelerated(conv), inputs).module()
    x, edges = random_inputs(relations=RELATIONS[:2])
    x["a"].requires_grad_()
    outs = [f(x, edges)["a"] for f in (program, conv)]
    assert_near(*outs, 1e-5)
    assert_near(*(torch.autograd.grad(out.sum(), x["a"])[0] for out in outs), 1e-4)
