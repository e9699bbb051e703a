import pytest
import torch
import torch_geometric.nn as pyg

from hetkern.pyg import fused_layer
from tests.pyg.support import METADATA, accelerated, assert_same, fused_only, random_edges, random_inputs, results


def han():
    return pyg.HANConv(5, 8, METADATA, heads=2), random_inputs(device="cpu")


def gat():
    return pyg.GATConv(5, 4, heads=2), (torch.randn(9, 5), random_edges(9, 9, 30, "cpu"))


@pytest.mark.parametrize("make", [han, gat])
def test_float64_runs_in_pyg_only_where_the_graph_is_small(make, monkeypatch):
    conv, inputs = make()
    want, ours = results(conv.double(), inputs, {}, torch.float64), accelerated(conv)
    assert_same(results(ours, inputs, {}, torch.float64), want, 0)
    monkeypatch.setattr(fused_layer, "_FEW_MESSAGES", 100)
    with fused_only():
        assert_same(results(ours, inputs, {}, torch.float64), want, 1e-12)
