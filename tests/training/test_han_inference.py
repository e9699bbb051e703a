import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.graph.memory import MetapathTooLargeError
from hetkern.graph.metapath import Metapath
from hetkern.nn import HAN
from hetkern.training.han import infer, inference
from tests.support import DEVICES, assert_near
from tests.training.tasks import PATHS, small_graph


def model_for(graph, device="cpu", **options):
    return HAN.from_graph(graph, PATHS, **{"layers": 2} | options).to(device).eval()


def whole(model, graph, instances=False):
    """The embeddings of one ordinary forward pass."""
    with torch.no_grad():
        return model.embed(*model.prepare(graph.to(model.classifier.weight.device), instances))["paper"]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    chunk=st.integers(3, 50),
    piece_bytes=st.sampled_from([1000, 5000, 1 << 30]),
    mode=st.sampled_from(["mean", "node", "uniform"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_chunks_equal_the_whole_graph(device, seed, chunk, piece_bytes, mode, flags):
    sparse, instances, shared = flags
    graph = small_graph(seed, sparse=sparse)
    model = model_for(graph, device, semantic_attention=mode, shared_projection=shared)
    want = whole(model, graph, instances)
    (_, want_weights) = model.semantic_weights(*model.prepare(graph.to(device), instances))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference, "PIECE_BYTES", piece_bytes)
        embeddings, (_, weights) = infer(model, graph, instances=instances, chunk=chunk)
    assert_near(embeddings["paper"], want, 1e-5)
    assert_near(torch.stack(list(weights.values())), torch.stack(list(want_weights.values())), 1e-5)


def test_rows_that_do_not_fit_are_halved(monkeypatch):
    graph, adjacency = small_graph(), Metapath.adjacency
    model = model_for(graph)
    want = whole(model, graph)

    def at_most(limit):
        def limited(path, rows=None):
            if rows is None or len(rows) > limit:
                raise MetapathTooLargeError("too large")
            return adjacency(path, rows)

        return limited

    monkeypatch.setattr(Metapath, "adjacency", at_most(7))
    assert_near(infer(model, graph).embeddings["paper"], want, 1e-5)
    monkeypatch.setattr(Metapath, "adjacency", at_most(0))
    with pytest.raises(MetapathTooLargeError):
        infer(model, graph)


def test_new_nodes_do_not_change_the_others():
    graph = small_graph()
    model = model_for(graph)
    before = infer(model, graph).embeddings["paper"]
    counts = {"paper": 400, "author": graph.num_nodes["author"] + 1, "venue": graph.num_nodes["venue"]}
    x = {"paper": torch.cat([graph.x["paper"], 5 + torch.randn(400 - len(before), 6)])}
    known = {"author": torch.tensor([*range(graph.num_nodes["author"]), -1])}
    after = infer(model, HeteroGraph(counts, graph.edges, x), known=known).embeddings["paper"]
    assert_near(after[: len(before)], before, 1e-6)


def test_sampled_inference_does_not_depend_on_the_chunks_and_tends_to_exact():
    graph = small_graph()
    model = model_for(graph)
    want = whole(model, graph)
    assert_near(infer(model, graph, fanout=200, chunk=7).embeddings["paper"], want, 1e-5)
    one, other = (infer(model, graph, fanout=2, chunk=chunk).embeddings["paper"] for chunk in (7, 100))
    assert_near(one, other, 1e-6)
    assert (one - want).norm() > 0.01 * want.norm()


def test_other_features_are_refused():
    graph = small_graph()
    with pytest.raises(ValueError, match="takes 6 features of 'paper', but the graph has 0"):
        infer(model_for(graph), dataclasses.replace(graph, x={}))
