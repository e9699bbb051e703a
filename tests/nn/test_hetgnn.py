import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.nn import HetGNN, skipgram_loss
from tests.nn.hetgnn_reference import PlainHetGNN, plain_skipgram_loss
from tests.support import DEVICES, assert_near, device_of, needs_gpu, usable

pytestmark = pytest.mark.usefixtures("without_tf32")
WIDTHS = {"paper": [32, 7, 40], "author": [32, 5], "venue": [3]}
NODES = {"paper": 30, "author": 21, "venue": 3}
K = {"paper": 4, "author": 5, "venue": 2}


def random_inputs(widths=WIDTHS, nodes=NODES, k=K, centres=9, device="cpu", dtype=torch.float32):
    """Ragged and empty rows, and centres that repeat."""

    def table(kind):
        padding = torch.arange(k[kind]) >= torch.randint(k[kind] + 1, (centres, 1))
        return torch.randint(nodes[kind], padding.shape).masked_fill(padding, -1).to(device)

    content = {t: [torch.randn(nodes[t], width, device=device, dtype=dtype) for width in widths[t]] for t in widths}
    neighbours = {centre: {kind: table(kind) for kind in widths} for centre in widths}
    return content, neighbours, {kind: torch.randint(nodes[kind], (centres,), device=device) for kind in widths}


def joined(by_type):
    return torch.cat(list(by_type.values()))


def assert_agrees_with_plain(model, content, neighbours, centres, relative):
    plain = PlainHetGNN(model).double()
    content = {kind: [item.requires_grad_() for item in items] for kind, items in content.items()}
    exact = {kind: [item.detach().double().requires_grad_() for item in items] for kind, items in content.items()}
    got, got_weights = map(joined, model(content, neighbours, centres, return_weights=True))
    want, want_weights = map(joined, plain(exact, neighbours, centres))
    assert_near(got, want, relative, name="embeddings")
    assert_near(got_weights, want_weights, relative, name="type weights")
    grad = torch.randn_like(want)
    got.backward(grad.to(got))
    want.backward(grad)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, relative, relative / 100, name)
    for kind in content:
        for ours, theirs in zip(content[kind], exact[kind], strict=True):
            assert_near(ours.grad, theirs.grad, relative, relative / 100, f"content of {kind}")


@pytest.mark.parametrize("backend", usable("triton", "cpu", "torch"))
def test_outputs_and_gradients_agree_with_the_plain_version(backend):
    device = device_of(backend)
    assert_agrees_with_plain(HetGNN(WIDTHS, 32, backend=backend).to(device), *random_inputs(device=device), 2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_the_papers_sizes_agree_with_the_plain_version(device):
    widths, k = {"paper": [128] * 5, "author": [128, 300], "venue": [128]}, {"paper": 10, "author": 10, "venue": 3}
    assert_agrees_with_plain(HetGNN(widths).to(device), *random_inputs(widths, k=k, centres=50, device=device), 2e-5)


@settings(max_examples=15)
@given(
    widths=st.dictionaries(
        st.one_of(st.text(max_size=3), st.sampled_from(["a.b", "training", "forward"])),
        st.lists(st.integers(1, 8), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    ),
    dim=st.sampled_from([2, 6, 8]),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(1, 6)),
)
def test_any_schema_agrees_with_the_plain_version(widths, dim, sizes):
    torch.manual_seed(0)
    inputs = random_inputs(widths, dict.fromkeys(widths, sizes[0]), dict.fromkeys(widths, sizes[1]), sizes[2])
    assert_agrees_with_plain(HetGNN(widths, dim), *inputs, 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_loss_agrees_with_its_formula(device):
    embeddings = {"a": torch.randn(5, 8, device=device), "b": 30 * torch.randn(4, 8, device=device)}
    leaves, triples = [x.requires_grad_() for x in embeddings.values()], torch.randint(9, (3, 40), device=device)
    got, want = skipgram_loss(embeddings, triples), plain_skipgram_loss(joined(embeddings).double(), triples)
    assert_near(got, want, 1e-6)
    torch.testing.assert_close(torch.autograd.grad(got, leaves), torch.autograd.grad(want, leaves))
    assert skipgram_loss(embeddings, triples[:, :0]) == 0


def test_a_node_without_neighbours_gets_its_content_embedding():
    model, (content, _, _) = HetGNN(WIDTHS, 32), random_inputs()
    out, weights = model(content, {"author": {}}, return_weights=True)
    torch.testing.assert_close(out["author"], model.encode(content)["author"])
    assert weights["author"].tolist() == [[1, 0, 0, 0]] * NODES["author"]


def test_tables_may_differ_in_width_or_be_left_out():
    model, (content, neighbours, centres) = HetGNN(WIDTHS, 32), random_inputs()
    neighbours["author"]["paper"][:, 2:] = neighbours["venue"]["author"][:] = -1
    want = model(content, neighbours, centres)
    neighbours["author"]["paper"] = neighbours["author"]["paper"][:, :2].int()
    del neighbours["venue"]["author"]
    torch.testing.assert_close(model(content, neighbours, centres), want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("centres", [0, 4])
def test_every_parameter_gets_a_gradient_from_a_batch_of_one_type(device, centres):
    model = HetGNN(WIDTHS, 32).to(device)
    joined(model(*random_inputs({"author": WIDTHS["author"]}, centres=centres, device=device))).sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert not any(p.grad.any() for p in model.encoders[model.types.index("paper")].parameters())


def test_weights_load_into_a_model_whose_types_came_in_another_order():
    model, other, inputs = HetGNN(WIDTHS, 32), HetGNN(dict(reversed(WIDTHS.items())), 32), random_inputs()
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close(other(*inputs), model(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_sparse_items_give_what_dense_ones_do(device):
    model, (content, *rest) = HetGNN(WIDTHS, 32).to(device), random_inputs(device=device)
    content = {kind: [item.relu() for item in items] for kind, items in content.items()}
    sparse = {kind: [item.to_sparse_csr() for item in items] for kind, items in content.items()}
    got, want = (torch.autograd.grad(joined(model(x, *rest)).sum(), model.parameters()) for x in (sparse, content))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("autocast", [False, True])
def test_sparse_items_in_half_precision(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, (content, *rest) = HetGNN(WIDTHS, dim=32).to(dtype), random_inputs(dtype=dtype)
    sparse, results = {kind: [x.to_sparse_csr() for x in items] for kind, items in content.items()}, []
    for items in sparse, content:
        with torch.autocast("cpu", enabled=autocast):
            out = joined(model(items, *rest))
        results.append([out, *torch.autograd.grad(out.square().sum(), model.encoders[0].projections[1].weight)])
    for got, want in zip(*results, strict=True):
        assert_near(got, want, 0.03)


@pytest.mark.parametrize("kinds", [["paper"], list(WIDTHS)])
def test_embeddings_may_be_edited_in_place(kinds):
    model, (content, neighbours, _) = HetGNN(WIDTHS, dim=8), random_inputs()
    inputs = content, {kind: neighbours[kind] for kind in kinds}, {kind: torch.zeros(9).long() for kind in kinds}
    got, want = (sum(f(z).sum() for z in model(*inputs).values()) for f in (torch.relu_, torch.relu))
    assert torch.equal(*torch.autograd.grad(got, model.attention.u), *torch.autograd.grad(want, model.attention.u))


def test_a_triple_out_of_range_is_named():
    with pytest.raises(IndexError, match="a row in triples is out of range: got 7 for 3"):
        skipgram_loss(torch.randn(3, 4), torch.tensor([[0], [1], [7]]))


def test_dropout_acts_only_in_training():
    model, inputs = HetGNN(WIDTHS, 32, dropout=0.5), random_inputs()
    assert not torch.equal(joined(model(*inputs)), joined(model(*inputs)))
    assert_near(joined(model.eval()(*inputs)), joined(PlainHetGNN(model)(*inputs)[0]), 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast(device):
    model, inputs = HetGNN(WIDTHS, 32).to(device), random_inputs(device=device)
    with torch.autocast(device, torch.bfloat16):
        out = joined(model(*inputs))
    out.sum().backward()
    assert_near(out, joined(model(*inputs)), 3e-2)
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_repeat_bit_for_bit(device):
    model, inputs = HetGNN(WIDTHS, 32).to(device), random_inputs(centres=4000, device=device)
    first, second = (torch.autograd.grad(joined(model(*inputs)).square().sum(), model.parameters()) for _ in range(2))
    assert all(map(torch.equal, first, second))


@torch._dynamo.config.patch(allow_rnn=True)
def test_compiles_whole_and_takes_other_batch_sizes():
    model = HetGNN({"a": [4, 3], "b": [4]}, 4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for centres in 5, 7:
        inputs = random_inputs({"a": [4, 3], "b": [4]}, {"a": 6, "b": 3}, {"a": 2, "b": 2}, centres)
        got, want = (torch.autograd.grad(joined(m(*inputs)).sum(), model.parameters()) for m in (compiled, model))
        torch.testing.assert_close(got, want)


@needs_gpu
def test_a_captured_step_follows_new_neighbours_after_other_sizes_have_run():
    model, (content, neighbours, centres) = HetGNN(WIDTHS, 32).cuda(), random_inputs(device="cuda")
    eager = copy.deepcopy(model)

    def gradients(module):
        return torch.autograd.grad(joined(module(content, neighbours, centres, check=False)).sum(), module.parameters())

    with torch.cuda.stream(torch.cuda.Stream()):
        gradients(model)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradients(model)
    for count in range(10, 30):
        eager(*random_inputs(centres=count, device="cuda"))
    neighbours["paper"]["author"].copy_(neighbours["venue"]["author"])
    graph.replay()
    torch.testing.assert_close(captured, gradients(eager))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, n, c: x.update(topic=[]), ValueError, "content has the node type 'topic'"),
        (lambda x, n, c: x["paper"].pop(), ValueError, r"content\['paper'\] must be items .* widths \[32, 7, 40\]"),
        (lambda x, n, c: x["author"].__setitem__(1, torch.ones(2, 5)), ValueError, r"\[\[21, 32\], \[2, 5\]\]"),
        (lambda x, n, c: x.update(venue=x["venue"][0]), TypeError, "must be a list of tensors"),
        (lambda x, n, c: n["paper"].update(topic=None), ValueError, r"neighbours\['paper'\] has the node type"),
        (lambda x, n, c: n["paper"].update(venue=torch.zeros(2, 2).long()), ValueError, r"shape \[9, k\]"),
        (lambda x, n, c: n["paper"]["venue"].fill_(3), IndexError, "neighbours"),
        (lambda x, n, c: c["venue"].fill_(-1), IndexError, r"centres\['venue'\] is out of range"),
        (lambda x, n, c: c.pop("venue"), ValueError, "must name the same types"),
    ],
)
def test_bad_input_is_named(spoil, error, message):
    inputs = random_inputs()
    spoil(*inputs)
    with pytest.raises(error, match=message):
        HetGNN(WIDTHS, 32)(*inputs)


@pytest.mark.parametrize(("widths", "dim"), [({}, 8), ({"a": []}, 8), ({"a": [0]}, 8), ({"a": [4]}, 7)])
def test_bad_sizes_are_refused(widths, dim):
    with pytest.raises(ValueError, match=r"widths|dim"):
        HetGNN(widths, dim)
