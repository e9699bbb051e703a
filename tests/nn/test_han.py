import copy
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.utils import prune

from hetkern import HeteroGraph
from hetkern.graph.sparse_features import SparseFeatures
from hetkern.nn import HAN, pyg_form
from hetkern.sampling import MetapathSampler
from hetkern.training.capture import Captured
from tests.nn.han_reference import reference_han
from tests.support import DEVICES, assert_near, device_of, needs_gpu, usable

# Names that torch refuses for modules.
PAPER, AUTHOR, VENUE = "type", "a.b", "train"
ROUND_TRIPS = [f"{PAPER}-{AUTHOR}-{PAPER}", f"{PAPER}-{VENUE}-{PAPER}"]
MIXED = [ROUND_TRIPS[0], f"{PAPER}-{AUTHOR}", f"{VENUE}-{PAPER}", f"{AUTHOR}-{PAPER}"]
SMALL = {"heads": 2, "width": 4, "semantic_width": 6}


def small_graph(device="cpu", multi_label=False):
    """Papers have sparse features, authors dense ones and venues none. The last paper has no edge."""
    edges = {
        (AUTHOR, "writes", PAPER): torch.stack([torch.randint(7, (16,)), torch.randint(11, (16,))]),
        (PAPER, "in", VENUE): torch.stack([torch.arange(11), torch.arange(11) % 3]),
    }
    x = {PAPER: torch.randn(12, 9).relu().to_sparse_csr(), AUTHOR: torch.randn(7, 5)}
    y = torch.randint(2, (12, 3)) if multi_label else torch.arange(12) % 3
    y[::5] = -1
    return HeteroGraph({PAPER: 12, AUTHOR: 7, VENUE: 3}, edges, x=x, y={PAPER: y}).to(device)


def model_of(graph, paths, **options):
    model = HAN.from_graph(graph, paths, **(SMALL | options)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4)
    return model


def exact(model, graph):
    """A float64 copy of the model, and what the reference makes of it."""
    twin, x = copy.deepcopy(model).cpu().double(), {kind: x.to_dense().cpu().double() for kind, x in graph.x.items()}
    return twin, *reference_han(twin, x, model.prepare(graph)[1])


def check_against_reference(graph, model):
    inputs, y = model.prepare(graph), graph.y[PAPER]
    twin, embeddings, betas, _ = exact(model, graph)
    logits, rows = twin.classifier(embeddings[PAPER]), graph.labelled(PAPER).cpu()
    if y.dim() == 1:
        loss = torch.nn.functional.cross_entropy(logits[rows], y.cpu()[rows])
    else:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[rows], y.cpu()[rows].double())
    assert_near(model(*inputs), logits, 1e-5)
    for name, weight in model.semantic_weights(*inputs)[-1].items():
        assert_near(weight, betas[name], 1e-5, name=name)
    got = torch.autograd.grad(model.loss(*inputs, y), list(model.parameters()))
    want = torch.autograd.grad(loss, list(twin.parameters()), materialize_grads=True)
    for (name, _), own, right in zip(model.named_parameters(), got, want, strict=True):
        assert_near(own, right, 1e-5, 1e-7, name)


@pytest.mark.parametrize("backend", usable())
def test_two_layers_over_three_types_match_the_paper(backend):
    graph = small_graph(device_of(backend))
    check_against_reference(graph, model_of(graph, MIXED, layers=2, backend=backend))


@settings(max_examples=20)
@given(
    st.sampled_from(
        [(ROUND_TRIPS, 1), (ROUND_TRIPS[:1], 2), (MIXED, 3), ([f"{AUTHOR}-{PAPER}", f"{VENUE}-{PAPER}"], 2)]
    ),
    st.fixed_dictionaries(
        {
            "activation": st.sampled_from(["elu", "relu", "none"]),
            "node_attention": st.sampled_from(["learned", "uniform"]),
            "semantic_attention": st.sampled_from(["mean", "node", "uniform"]),
            "negative_slope": st.sampled_from([0.2, 0.5]),
        }
        | {name: st.booleans() for name in ("shared_projection", "projection_bias", "bias", "self_loops")}
    ),
    st.booleans(),
)
def test_every_option(paths_and_layers, options, multi_label):
    torch.manual_seed(0)
    graph, (paths, layers) = small_graph(multi_label=multi_label), paths_and_layers
    check_against_reference(graph, model_of(graph, paths, layers=layers, **options))


@pytest.mark.parametrize("device", DEVICES)
def test_pyg_form_is_hanconv(device):
    pyg, graph = pytest.importorskip("torch_geometric.nn"), small_graph(device)
    model = model_of(graph, ROUND_TRIPS, **pyg_form(2, 4))
    (layer,), (x, adjacencies) = model.layers, model.prepare(graph)
    conv = pyg.HANConv(9, 8, (["p"], [("p", "0", "p"), ("p", "1", "p")]), heads=2).to(device)
    state = {f"k_lin.{name}": value for name, value in layer.semantic.hidden.state_dict().items()}
    state |= {"proj.p.weight": layer.projections[0].weight[0].T, "proj.p.bias": layer.projections[0].bias[0]}
    for side in "src", "dst":
        state |= {f"lin_{side}.p__{nth}__p": att[None] for nth, att in enumerate(getattr(layer, f"att_{side}"))}
    conv.load_state_dict(state | {"q": layer.semantic.query[None]})
    edges = {("p", str(nth), "p"): adjacency.edge_index() for nth, adjacency in enumerate(adjacencies.values())}
    assert_near(model.embed(x, adjacencies)[PAPER], conv({"p": graph.x[PAPER].to_dense()}, edges)["p"], 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("paths", [MIXED, [ROUND_TRIPS[0], f"{VENUE}-{PAPER}"]])
def test_with_stored_weights_blocks_give_the_whole_graphs_result(device, paths):
    graph = small_graph(device)
    model, seeds = model_of(graph, paths, layers=2), torch.tensor([11, 4, 2], device=device)
    whole = model(*model.prepare(graph))
    blocks = MetapathSampler(graph, model.spellings, [16, 16]).sample({PAPER: seeds}, 0)
    x = {kind: graph.x[kind].to_dense()[ids] for kind, ids in blocks[0].nodes.items() if kind in graph.x}
    assert not torch.allclose(model(x, blocks), whole[seeds], atol=1e-5)
    model.store_semantic_weights(*model.prepare(graph))
    assert_near(model(x, blocks), whole[seeds], 1e-5)


def test_a_batch_of_no_nodes_gives_every_parameter_a_gradient_of_zero():
    graph, none = small_graph(), torch.zeros(0, dtype=torch.int64)
    model = model_of(graph, ROUND_TRIPS).train()
    blocks = MetapathSampler(graph, model.spellings, 4).sample({PAPER: none}, 0)
    model.loss({PAPER: torch.zeros(0, 9)}, blocks, none).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_config_and_weights_rebuild_a_model_with_its_stored_weights():
    graph, other = small_graph(), small_graph()
    model = model_of(graph, MIXED[::-1], layers=2)
    model.store_semantic_weights(*model.prepare(graph))
    rebuilt = HAN.from_config(json.loads(json.dumps(model.config, sort_keys=True))).eval()
    rebuilt.load_state_dict(model.state_dict())
    for same in rebuilt, pickle.loads(pickle.dumps(model)):
        assert torch.equal(same(*same.prepare(other)), model(*model.prepare(other)))
    with pytest.raises(ValueError, match="version 2"):
        HAN.from_config(model.config | {"version": 2})


def test_training_forgets_stored_weights():
    graph, other = small_graph(), small_graph()
    model = model_of(graph, ROUND_TRIPS)
    fresh = model(*model.prepare(other))
    model.store_semantic_weights(*model.prepare(graph))
    assert not torch.equal(model(*model.prepare(other)), fresh)
    with torch.no_grad():
        model.train()(*model.prepare(graph))
    assert not torch.equal(model.eval()(*model.prepare(other)), fresh)
    model.train()(*model.prepare(graph))
    assert torch.equal(model.eval()(*model.prepare(other)), fresh)


def test_an_averaged_model_drops_stored_weights_with_its_source():
    graph, other = small_graph(), small_graph()
    model = model_of(graph, ROUND_TRIPS)
    model.store_semantic_weights(*model.prepare(graph))
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    assert torch.equal(averaged(*model.prepare(other)), model(*model.prepare(other)))
    model.train()(*model.prepare(graph))
    averaged.update_parameters(model)
    assert torch.equal(averaged(*model.prepare(other)), model.eval()(*model.prepare(other)))


@pytest.mark.parametrize("pruned", [False, True])
def test_loss_follows_a_pruned_or_replaced_classifier(pruned):
    graph = small_graph()
    model, y = model_of(graph, ROUND_TRIPS), graph.y[PAPER]
    if pruned:
        for linear in model.classifier, model.layers[0].semantic.hidden:
            prune.l1_unstructured(linear, "weight", 0.5)
    else:
        model.classifier = torch.nn.Sequential(torch.nn.Tanh(), model.classifier)
    inputs = model.prepare(graph)
    for _ in range(2):
        (loss := model.loss(*inputs, y)).backward()
    assert_near(loss, torch.nn.functional.cross_entropy(model(*inputs), y, ignore_index=-1), 1e-6)


@pytest.mark.parametrize("semantic", ["mean", "node"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hooked_or_wrapped_semantic_layer_is_called(semantic, wrapped):
    graph = small_graph()
    model = model_of(graph, MIXED, layers=2, semantic_attention=semantic)
    same, inputs = copy.deepcopy(model), model.prepare(graph)
    for layer, twin in zip(model.layers, same.layers, strict=True):
        hidden = layer.semantic.hidden
        hidden.register_forward_hook(lambda _, __, out: -out)
        layer.semantic.hidden = torch.nn.Sequential(hidden) if wrapped else hidden
        twin.semantic.query.data.neg_()
    assert_near(model(*inputs), same(*inputs), 1e-5)
    for got, want in zip(model.semantic_weights(*inputs), same.semantic_weights(*inputs), strict=True):
        assert_near(torch.stack(list(got.values())), torch.stack(list(want.values())), 1e-5)


def test_each_types_embeddings_may_be_edited_in_place():
    graph = small_graph()
    model = HAN({PAPER: 9, AUTHOR: 5}, {f"{PAPER}-{AUTHOR}": (PAPER, AUTHOR), f"{AUTHOR}-{PAPER}": (AUTHOR, PAPER)})
    inputs, att = model.eval().prepare(graph), model.layers[0].att_src
    got, want = (sum(f(z).sum() for z in model.embed(*inputs).values()) for f in (torch.relu_, torch.relu))
    assert torch.equal(*torch.autograd.grad(got, att), *torch.autograd.grad(want, att))


def test_a_call_with_labels_gives_the_loss_and_reaches_ddp(tmp_path):
    graph = small_graph()
    model, y, reduced = model_of(graph, ROUND_TRIPS), graph.y[PAPER], []
    inputs = model.prepare(graph)

    def hook(_, bucket):
        reduced.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(None, bucket)

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(None, hook)
        (loss := ddp(*inputs, y, mean=False)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert sum(reduced) == sum(x.numel() for x in model.parameters())
    assert_near(loss, torch.nn.functional.cross_entropy(model(*inputs), y, ignore_index=-1, reduction="sum"), 1e-6)


@pytest.mark.parametrize("semantic", ["mean", "node", "uniform"])
def test_explanations_hold_the_attention_weights(semantic):
    graph = small_graph()
    model = model_of(graph, MIXED, layers=2, semantic_attention=semantic)
    (x, adjacencies), (_, _, betas, alphas) = model.prepare(graph), exact(model, graph)
    for name, (weight, s_src, s_dst) in model.explain(x, adjacencies)[-1].items():
        (sources,), (alpha,) = adjacencies[name].neighbours([3]), adjacencies[name].attention_weights([3], s_src, s_dst)
        assert_near(alpha, alphas[name][3, sources], 1e-5)
        assert_near(weight.mean(), betas[name], 1e-5)


def test_the_steps_of_a_layer_give_its_result():
    graph = small_graph()
    model = model_of(graph, ROUND_TRIPS)
    (layer,), (x, adjacencies) = model.layers, model.prepare(graph)
    projected = layer.project(PAPER, x[PAPER])
    messages = torch.stack([layer.attend(adjacencies[name], *projected[name]) for name in layer.into[PAPER]])
    weights = layer.semantic.scores(PAPER, messages).mean(1).softmax(0)
    assert_near(layer.semantic.combine(PAPER, messages, weights), model.embed(x, adjacencies)[PAPER], 1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_each_path_drops_its_own_inputs(shared):
    model = model_of(small_graph(), ROUND_TRIPS, shared_projection=shared).train()
    model.layers[0].projections[0].weight.data.fill_(1)
    one, other = model.layers[0].project(PAPER, torch.ones(12, 9)).values()
    assert not torch.equal(one.h, other.h)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dropout_by", ["edge", "source"])
def test_a_seed_repeats_a_training_step(device, dropout_by):
    graph = small_graph(device)
    model = model_of(graph, MIXED, layers=2, dropout_by=dropout_by).train()
    inputs = model.prepare(graph)

    def gradients(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(model.loss(*inputs, graph.y[PAPER]), list(model.parameters()))

    assert all(map(torch.equal, gradients(1), gradients(1)))
    assert not torch.equal(gradients(1)[0], gradients(2)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_autocast(device):
    graph = small_graph(device)
    model = model_of(graph, MIXED, layers=2)
    inputs = model.prepare(graph)
    with torch.autocast(device, torch.bfloat16):
        loss = model.loss(*inputs, graph.y[PAPER])
    loss.backward()
    assert_near(loss, model.loss(*inputs, graph.y[PAPER]), 0.03)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph(device):
    graph = small_graph(device)
    model = model_of(graph, [ROUND_TRIPS[0], f"{VENUE}-{PAPER}"]).train()
    inputs, results = (*model.prepare(graph), graph.y[PAPER]), []
    for loss in model.loss, torch.compile(model.loss, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(loss(*inputs), list(model.parameters())))
    for eager, compiled in zip(*results, strict=True):
        assert_near(compiled, eager, 1e-5, 1e-7)


@needs_gpu
def test_replays_of_a_cuda_graph_draw_new_masks():
    graph = small_graph("cuda")
    model = model_of(graph, MIXED, layers=2).train()
    inputs = model.prepare(graph)

    def gradient():
        return torch.autograd.grad(model.loss(*inputs, graph.y[PAPER]), list(model.parameters()))[0]

    def five(step):
        torch.manual_seed(0)
        return torch.stack([step().clone() for _ in range(5)])

    assert torch.equal(five(Captured(gradient, graph.device)), five(gradient))


def test_featureless_nodes_by_id():
    model = model_of(small_graph(), [f"{VENUE}-{PAPER}"])
    vectors = model.inputs({}, {VENUE: torch.tensor([2, -1])})[VENUE]
    assert torch.equal(vectors, torch.stack([model.vectors[0].weight[2], torch.zeros(8)]))
    with pytest.raises(IndexError, match="got 3 for 3 nodes"):
        model.inputs({}, {VENUE: torch.tensor([3])})


def test_without_labels_every_destination_type_is_embedded():
    graph = small_graph()
    graph = HeteroGraph(graph.num_nodes, graph.edges, x=graph.x)
    model = model_of(graph, MIXED)
    inputs = model.prepare(graph)
    assert isinstance(inputs[0][PAPER], SparseFeatures)
    assert {kind: z.shape for kind, z in model.embed(*inputs).items()} == {PAPER: (12, 8), AUTHOR: (7, 8)}
    with pytest.raises(ValueError, match="no classifier"):
        model(*inputs)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "at least one meta-path"),
        (ROUND_TRIPS * 2, {}, "is given twice"),
        (MIXED, {}, "does not reach the target type 'type' in 1 layer"),
        ([f"{PAPER}-{AUTHOR}"], {}, "no meta-path ends in the target type"),
        (ROUND_TRIPS, {"heads": 0}, "heads must be a positive integer"),
        (ROUND_TRIPS, {"activation": "gelu"}, "activation must be one of"),
        (ROUND_TRIPS, {"dropout": 2}, "dropout must be between"),
    ],
)
def test_bad_settings_are_named(paths, options, message):
    with pytest.raises(ValueError, match=message):
        HAN.from_graph(small_graph(), paths, **options)


def test_bad_inputs_are_named():
    graph = small_graph()
    model = model_of(graph, ROUND_TRIPS)
    x, adjacencies = model.prepare(graph)
    for error, message, arguments in [
        (ValueError, "no features for type 'type'", ({}, adjacencies)),
        (ValueError, r"must have shape \[nodes, 9\]", ({PAPER: torch.ones(12, 8)}, adjacencies)),
        (ValueError, "must have 13 sources", ({PAPER: torch.ones(13, 9)}, adjacencies)),
        (ValueError, "no adjacency for meta-path", (x, {})),
        (TypeError, r"needs a hetkern\.Adjacency", (x, {name: a.edge_index() for name, a in adjacencies.items()})),
        (TypeError, "graph must be", (x, graph)),
        (TypeError, "graph must be", (x, list(adjacencies.values()))),
        (TypeError, "x must be", (graph.x[PAPER], adjacencies)),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)
