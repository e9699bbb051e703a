from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import elu, leaky_relu, linear

from hetkern.dgl import adjacency_from_dgl, graph_from_dgl, han_from_dgl
from tests.support import assert_near

PATHS = [["pa", "ap"], ["cites"]]


class Graph:
    """The part of DGLGraph's interface that the converters use."""

    is_block = False

    def __init__(self):
        pa, cites = torch.randint(9, (2, 14), dtype=torch.int32), torch.randint(9, (2, 20), dtype=torch.int32)
        self.held = {("paper", "pa", "author"): pa, ("author", "ap", "paper"): pa.flip(0)}
        self.held["paper", "cites", "paper"] = cites
        self.counts = {"author": 9, "paper": 12}
        self.ntypes, self.canonical_etypes = list(self.counts), list(self.held)
        data = {"feat": torch.randn(12, 5), "label": torch.arange(12) % 3, "train_mask": (torch.arange(12) < 4).byte()}
        self.nodes = {"author": SimpleNamespace(data={}), "paper": SimpleNamespace(data=data)}
        self.num_nodes = self.num_src_nodes = self.num_dst_nodes = self.counts.__getitem__

    def to_canonical_etype(self, etype):
        return next(relation for relation in self.held if etype in (relation, relation[1]))

    def edges(self, etype):
        return tuple(self.held[self.to_canonical_etype(etype)])

    def dense(self, etype):
        src, _, dst = self.to_canonical_etype(etype)
        return torch.zeros(self.counts[src], self.counts[dst]).index_put(self.edges(etype), torch.ones(()))


def checkpoint(heads=(2, 2), features=5, width=3, bias=True):
    shapes = {}
    for layer, count in enumerate(heads):
        for path in range(len(PATHS)):
            own = {"attn_l": (1, count, width), "attn_r": (1, count, width), "fc.weight": (count * width, features)}
            own |= {"bias": (count * width,)} if bias else {}
            shapes |= {f"layers.{layer}.gat_layers.{path}.{key}": shape for key, shape in own.items()}
        features = count * width
        own = {"0.weight": (128, features), "0.bias": (128,), "2.weight": (1, 128)}
        shapes |= {f"layers.{layer}.semantic_attention.project.{key}": shape for key, shape in own.items()}
    shapes |= {"predict.weight": (3, features), "predict.bias": (3,)}
    return {key: torch.randn(shape) / 2 for key, shape in shapes.items()}


def example_logits(weights, graph, layers):
    """What DGL's example computes, on dense matrices in float64."""
    weights, x = {key: value.double() for key, value in weights.items()}, graph.nodes["paper"].data["feat"].double()
    joined = [(graph.dense("pa") @ graph.dense("ap")).T > 0, graph.dense("cites").T > 0]
    for layer in range(layers):
        z = []
        for path, mask in enumerate(joined):
            own = {key.split(f"{layer}.gat_layers.{path}.")[-1]: value for key, value in weights.items()}
            h = linear(x, own["fc.weight"]).unflatten(1, own["attn_l"].shape[1:])
            scores = leaky_relu((h * own["attn_r"]).sum(2)[:, None] + (h * own["attn_l"]).sum(2), 0.2)
            alpha = scores.masked_fill(~mask[..., None], -torch.inf).softmax(1).nan_to_num()
            z.append(elu(torch.einsum("ijh,jhd->ihd", alpha, h).flatten(1) + own.get("bias", 0)))
        z, scorer = torch.stack(z), f"layers.{layer}.semantic_attention.project"
        hidden = linear(z, weights[f"{scorer}.0.weight"], weights[f"{scorer}.0.bias"]).tanh()
        x = (linear(hidden, weights[f"{scorer}.2.weight"]).mean(1, keepdim=True).softmax(0) * z).sum(0)
    return linear(x, weights["predict.weight"], weights["predict.bias"])


def test_graph():
    theirs = Graph()
    graph = graph_from_dgl(theirs)
    assert graph.num_nodes == theirs.counts
    for relation, edges in graph.edges.items():
        assert torch.equal(edges, theirs.dense(relation).nonzero().T)
    assert torch.equal(graph.x["paper"], theirs.nodes["paper"].data["feat"])
    assert graph.splits["default"].train.tolist() == [0, 1, 2, 3]


def test_adjacency_keeps_the_edge_order():
    theirs = Graph()
    adjacency = adjacency_from_dgl(theirs, "pa")
    assert adjacency.size == (12, 9)
    assert torch.equal(adjacency.edge_index(), torch.stack(theirs.edges("pa")).long())


@pytest.mark.parametrize("heads, bias", [((2,), True), ((2, 2), True), ((4,), False)])
def test_checkpoint_gives_the_same_logits(heads, bias):
    theirs, weights = Graph(), checkpoint(heads, bias=bias)
    graph = graph_from_dgl(theirs)
    model = han_from_dgl(weights, graph, PATHS).eval()
    assert_near(model(*model.prepare(graph)), example_logits(weights, theirs, len(heads)), 1e-5)


def test_bad_input():
    graph = graph_from_dgl(Graph())
    for weights, paths, message in [
        (checkpoint(), PATHS[:1], "has no 'layers.0.gat_layers.1"),
        (checkpoint(), [*PATHS, "paper-paper"], "lacks 'layers.0.gat_layers.2"),
        (checkpoint(features=6), PATHS, "features that the model was trained on"),
        (checkpoint(heads=(2, 1)), PATHS, "same number of heads"),
        (checkpoint(), [["pa", "ap"], ["pf"]], "edge type 'pf'"),
        (checkpoint(), [["pa", "ap"], ["ap"]], "start and end in one node type"),
    ]:
        with pytest.raises(ValueError, match=message):
            han_from_dgl(weights, graph, paths)
    with pytest.raises(TypeError, match="must be a DGLGraph"):
        graph_from_dgl(graph)
