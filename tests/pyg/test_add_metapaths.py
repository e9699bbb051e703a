import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.transforms as transforms
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, HeteroData
from torch_geometric.utils import coalesce

from hetkern import HeteroGraph
from hetkern.pyg import AddMetaPaths, HANConv
from tests.pyg.support import DEVICE, accelerated, assert_as_pyg, random_edges
from tests.support import assert_near

PATHS = [
    [("a", "r", "b"), ("b", "s", "c")],
    [("a", "b"), ("b", "a")],
    [("c", "t", "c"), ("c", "u", "a"), ("a", "r", "b")],
    [("a", "b"), ("b", "c"), ("c", "a")],
]
FIRST = "a", "metapath_0", "c"


@pytest.fixture(autouse=True)
def _bicliques_in_small_graphs(monkeypatch):
    monkeypatch.setattr("hetkern.graph.cover.ENTRY_COST", 1)
    monkeypatch.setattr("hetkern.graph.cover.SCAN_COST", 0)


def random_data(seed=0, edges=40):
    torch.manual_seed(seed)
    data = HeteroData({kind: {"x": torch.randn(count, 5)} for kind, count in zip("abcd", (30, 4, 25, 2), strict=True)})
    for src, name, dst in "arb", "bsc", "ctc", "cua":
        pairs = random_edges(data[src].num_nodes, data[dst].num_nodes, edges, "cpu")
        data[src, name, dst].edge_index = coalesce(pairs, num_nodes=30)
    data["b", "rev_r", "a"].edge_index = data["r"].edge_index.flip(0)
    return data


def both(**options):
    data = random_data()
    return [kind(PATHS, **options)(data).to(DEVICE) for kind in (AddMetaPaths, transforms.AddMetaPaths)]


def is_unlisted(data):
    return all(data[relation].edge_index.adjacency is not None for relation in data.metapath_dict)


@given(st.integers(0, 99), st.sampled_from([40, 5, 0]), st.tuples(st.booleans(), st.booleans(), st.booleans()))
def test_gives_the_edges_of_pyg(seed, edges, drops):
    data = random_data(seed, edges)
    ours, theirs = AddMetaPaths(PATHS, *drops)(data), transforms.AddMetaPaths(PATHS, *drops)(data)
    assert ours.metadata() == theirs.metadata()
    assert ours.metapath_dict == theirs.metapath_dict
    assert len(data.edge_types) == 5
    for relation in ours.metapath_dict:
        assert torch.equal(ours[relation].edge_index, coalesce(theirs[relation].edge_index, num_nodes=30))


@pytest.mark.parametrize("edit", ["shuffled", "one edge moved"])
def test_a_reverse_relation_is_read_unless_it_is_the_original_flipped(edit):
    data = random_data()
    back = data["rev_r"].edge_index
    if edit == "shuffled":
        data["rev_r"].edge_index = back[:, torch.randperm(back.shape[1])]
    else:
        back[1, 0] = next(node for node in range(30) if node not in back[1])
    ours, theirs = (kind(PATHS[1:2])(data)["metapath_0"] for kind in (AddMetaPaths, transforms.AddMetaPaths))
    assert torch.equal(ours.edge_index, coalesce(theirs.edge_index, num_nodes=30))


@pytest.mark.parametrize("drop", [False, True])
def test_han_conv_takes_the_result_without_listing_it(drop):
    ours, theirs = both(drop_orig_edge_types=drop)
    conv = pyg.HANConv(5, 8, theirs.metadata(), heads=2).to(DEVICE)
    assert_as_pyg(conv, theirs.x_dict, theirs.edge_index_dict, our_args=(ours.x_dict, ours.edge_index_dict))
    assert is_unlisted(ours)
    assert ours[FIRST].edge_index.adjacency.layout.bicliques is not None


def test_a_path_too_large_to_list_trains():
    count = 200_000
    data = HeteroData(a={"x": torch.randn(count, 2)}, b={"num_nodes": 1}, c={"x": torch.randn(count, 2)})
    data["a", "b"].edge_index = torch.stack([torch.arange(count), torch.zeros(count).long()])
    data["b", "c"].edge_index = data["a", "b"].edge_index.flip(0)
    data = AddMetaPaths([[("a", "b"), ("b", "c")]], drop_orig_edge_types=True)(data).to(DEVICE)
    assert data.num_edges == count**2
    conv = HANConv(2, 4, data.metadata()).to(DEVICE)
    out = conv(data.x_dict, data.edge_index_dict)["c"]
    out.sum().backward()
    last = {FIRST: data["a"].x.new_tensor([range(count), [0] * count]).long()}
    assert_near(out[-1:], pyg.HANConv.forward(conv, {"a": data["a"].x, "c": data["c"].x[-1:]}, last)["c"], 1e-3)
    gat, x = pyg.GATConv(2, 4).to(DEVICE), (data["a"].x, data["c"].x)
    assert_near(accelerated(gat)(x, data[FIRST].edge_index)[:1], gat((x[0], x[1][:1]), last[FIRST]), 1e-3)
    with pytest.raises(MemoryError, match="40,000,000,000 edges"):
        data[FIRST].edge_index.max()


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        HeteroData.clone,
        HeteroData.detach,
        HeteroData.contiguous,
        lambda data: data.cpu().to(DEVICE),
        lambda data: data.apply(torch.Tensor.int, "edge_index"),
        torch.inference_mode()(lambda data: data.to("cpu").to(DEVICE)),
        lambda data: pickle.loads(pickle.dumps(data)),
        lambda data: repr(data) and data,
    ],
)
def test_copies_and_moves_stay_unlisted(change):
    ours, theirs = both()
    changed = change(ours)
    assert is_unlisted(changed)
    assert changed[FIRST].edge_index.tolist() == coalesce(theirs[FIRST].edge_index, num_nodes=30).tolist()


def test_the_rest_of_pyg_takes_the_result():
    ours, theirs = both()
    conv = pyg.HANConv(5, 8, theirs.metadata()).to(DEVICE)
    assert_as_pyg(conv, theirs.x_dict, theirs.edge_index_dict, ours=conv, our_args=(ours.x_dict, ours.edge_index_dict))
    assert ours.validate()
    assert Batch.from_data_list([ours, both()[0]]).num_edges == 2 * theirs.num_edges
    assert torch.equal(pickle.loads(pickle.dumps(ours))[FIRST].edge_index, ours[FIRST].edge_index)


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, torch.detach, torch.from_dlpack])
def test_an_edit_is_seen(alias):
    data = both()[0]
    conv = pyg.HANConv(5, 8, data.metadata()).to(DEVICE)
    before = accelerated(conv)(data.x_dict, data.edge_index_dict)["c"]
    alias(data[FIRST].edge_index)[0] = 3
    assert (data[FIRST].edge_index[0] == 3).all()
    assert_as_pyg(conv, data.x_dict, data.edge_index_dict)
    assert not torch.allclose(before, conv(data.x_dict, data.edge_index_dict)["c"])


@pytest.mark.parametrize("loops", [True, False])
def test_gat_conv_takes_the_result(loops):
    (ours, theirs), conv = both(), pyg.GATConv(5, 3, add_self_loops=loops).to(DEVICE)
    for relation in ours.metapath_dict:
        x = ours[relation[0]].x, ours[relation[2]].x
        assert_as_pyg(conv, x, theirs[relation].edge_index, our_args=(x, ours[relation].edge_index))
        assert ours[relation].edge_index.adjacency is not None
        assert_as_pyg(conv, x, ours[relation].edge_index, return_attention_weights=True)


def test_compiles_whole(compiled):
    ours, theirs = both(drop_orig_edge_types=True)
    conv = pyg.HANConv(5, 8, theirs.metadata()).to(DEVICE)
    our_args = ours.x_dict, ours.edge_index_dict
    assert_as_pyg(conv, theirs.x_dict, theirs.edge_index_dict, ours=compiled(accelerated(conv)), our_args=our_args)
    assert is_unlisted(ours)


@pytest.mark.parametrize("options", [{"weighted": True}, {"max_sample": 2}])
def test_weights_and_samples_are_those_of_pyg(options):
    ours, theirs = (kind(PATHS, **options)(random_data())[FIRST] for kind in (AddMetaPaths, transforms.AddMetaPaths))
    assert all(torch.equal(ours[key], value) for key, value in theirs.items())


def test_int32_stays_and_repeated_edges_count_once():
    data = random_data()
    want = AddMetaPaths(PATHS)(data)[FIRST].edge_index
    got = AddMetaPaths(PATHS)(data.apply(lambda edges: edges.int().repeat(1, 2), "edge_index"))[FIRST].edge_index
    assert got.dtype == torch.int32
    assert got.tolist() == want.tolist()


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize("has_a_store", [True, False])
def test_a_middle_type_needs_no_count(has_a_store):
    data = HeteroData({"a": {"x": torch.ones(3, 1)}} | ({"b": {}} if has_a_store else {}))
    data["a", "r", "b"].edge_index = torch.tensor([[0, 1], [4, 0]])
    data["b", "s", "a"].edge_index = torch.tensor([[4, 6], [2, 0]])
    assert HeteroGraph.from_pyg(data).num_nodes == {"a": 3, "b": 7}
    assert AddMetaPaths([PATHS[1]])(data)["a", "metapath_0", "a"].edge_index.tolist() == [[0], [2]]


def test_bad_input():
    data = random_data()
    with pytest.raises(ValueError, match="is not among the edge types"):
        AddMetaPaths([[("a", "b"), ("b", "d")]])(data)
    with pytest.raises(TypeError, match="in place"):
        AddMetaPaths(PATHS)(data)[FIRST].edge_index.t_()
    data["a", "again", "b"].edge_index = data["r"].edge_index
    with pytest.raises(ValueError, match="could be any of"):
        AddMetaPaths(PATHS)(data)
    with pytest.warns(UserWarning, match="max_samples"):
        AddMetaPaths(PATHS, max_samples=1)
