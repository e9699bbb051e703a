import pytest
import torch
import torch_geometric.transforms as transforms
from torch_geometric.data import Data, HeteroData

from hetkern import HeteroGraph
from hetkern.data import synthetic
from tests.pyg.support import in_form


def test_round_trip():
    graph = synthetic.academic()
    data = graph.to_pyg()
    assert data.validate()
    back = HeteroGraph.from_pyg(data)
    assert back.num_nodes == graph.num_nodes
    torch.testing.assert_close((back.edges, back.x, back.y), (graph.edges, graph.x, graph.y), rtol=0, atol=0)
    for got, want in zip(back.splits["default"], graph.splits["random"], strict=True):
        assert torch.equal(got, want.sort().values)


def test_reverse_relations_are_those_of_to_undirected_and_keep_paths_plain():
    graph = synthetic.academic()
    data = graph.to_pyg(reverse=True)
    torch.testing.assert_close(data.edge_index_dict, transforms.ToUndirected()(graph.to_pyg()).edge_index_dict)
    back, path = HeteroGraph.from_pyg(data), "paper-author-paper"
    assert back.metapath(path).num_edges == graph.metapath(path).num_edges
    with pytest.raises(ValueError, match="cannot add the reverse"):
        back.to_pyg(reverse=True)


@pytest.mark.parametrize("key, form", [("edge_index", "EdgeIndex"), ("adj_t", "csr"), ("adj_t", "coo")])
def test_graphs_and_labels_as_pyg_keeps_them(key, form):
    edges = torch.tensor([[0, 2, 2], [1, 0, 1]])
    paper = {"x": torch.eye(3).to_sparse(), "y": torch.tensor([[1.0], [torch.nan], [0.0]])}
    data = HeteroData(paper=paper | {"train_mask": torch.tensor([True, False, False])}, venue={"num_nodes": 2})
    data["paper", "in", "venue"][key] = in_form(edges, (3, 2), form)
    graph = HeteroGraph.from_pyg(data)
    assert torch.equal(graph.edges["paper", "in", "venue"], edges)
    assert graph.y["paper"].tolist() == [1, -1, 0]
    assert [part.tolist() for part in graph.splits["default"]] == [[0], [], []]
    assert torch.equal(graph.to_pyg()["paper"].x, torch.eye(3))


def test_bad_input():
    with pytest.raises(TypeError, match="got Data"):
        HeteroGraph.from_pyg(Data())
    with pytest.raises(ValueError, match="split must be one of"):
        synthetic.academic().to_pyg("other")
    with pytest.raises(ValueError, match="one split"):
        HeteroGraph.from_pyg(HeteroData(a={"num_nodes": 2, "y": torch.arange(2), "train_mask": torch.eye(2).bool()}))
    with pytest.raises(ValueError, match="neither edge_index nor adj_t"):
        HeteroGraph.from_pyg(HeteroData({"a": {"num_nodes": 2}, ("a", "r", "a"): {"weight": torch.ones(2)}}))
