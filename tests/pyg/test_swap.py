import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, HeteroData

import hetkern
from tests.pyg.support import DEVICE, METADATA, accelerated, assert_as_pyg, fused_only, random_edges, random_inputs
from tests.support import assert_near, run_python

CYCLE = METADATA[0], [*METADATA[1], ("a", "w", "c")]


class TwoHANs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList([pyg.HANConv(5, 8, CYCLE, heads=2), pyg.HANConv(8, 3, CYCLE)])

    def forward(self, x, edge_index):
        return self.convs[1](self.convs[0](x, edge_index), edge_index)


class TwoGATs(torch.nn.Module):
    def __init__(self, kind=pyg.GATConv):
        super().__init__()
        self.first = kind((5, 5), 4, heads=2, add_self_loops=False)
        self.second = kind((8, 8), 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


MODELS = {
    "HANConv": TwoHANs,
    "to_hetero": lambda: pyg.to_hetero(TwoGATs(), CYCLE),
    "HeteroConv": lambda: pyg.HeteroConv({r: pyg.GATConv(5, 3, add_self_loops=r[0] == r[2]) for r in CYCLE[1]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_equal_pyg(name):
    assert_as_pyg(MODELS[name]().to(DEVICE), *random_inputs(relations=CYCLE[1]))


def test_to_hetero_takes_the_drop_in():
    theirs, ours = (pyg.to_hetero(TwoGATs(kind), CYCLE).to(DEVICE) for kind in (pyg.GATConv, hetkern.pyg.GATConv))
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert_as_pyg(theirs, *random_inputs(relations=CYCLE[1]), ours=ours)
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.HeteroConv({("a", "t", "b"): hetkern.pyg.GATConv(5, 3)})


def random_batch():
    def random_data():
        x, edges = random_inputs(relations=CYCLE[1], edges=int(torch.randint(30, ())))
        return HeteroData({k: {"x": v} for k, v in x.items()} | {k: {"edge_index": v} for k, v in edges.items()})

    return Batch.from_data_list([random_data(), random_data()])


@pytest.mark.parametrize("new_batches", [False, True])
def test_a_live_optimiser_follows_the_same_losses(new_batches):
    def losses(model, swap_at):
        optimiser, found = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.001), []
        for step, batch in enumerate(batches):
            if step == swap_at:
                assert hetkern.accelerate(model) is model
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch.x_dict, batch.edge_index_dict)["a"], labels)
            loss.backward()
            optimiser.step()
            found.append(loss.detach())
        return torch.stack(found)

    batches = [random_batch() for _ in range(15)] if new_batches else [random_batch()] * 15
    theirs, labels = TwoHANs().to(DEVICE), torch.randint(3, (18,)).to(DEVICE)
    ours = copy.deepcopy(theirs)
    parameters = list(ours.parameters())
    with fused_only():
        assert_near(losses(ours, swap_at=3), losses(theirs, swap_at=None), 1e-4)
    assert all(type(conv) is hetkern.pyg.HANConv for conv in ours.convs)
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))


def test_module_hooks_stay_and_a_second_call_changes_nothing():
    conv, seen = pyg.GATConv(-1, 3).to(DEVICE), []
    conv.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    with fused_only():
        out = hetkern.accelerate(hetkern.accelerate(conv))(torch.randn(4, 2).to(DEVICE), random_edges(4, 4, 5))
    assert seen == [out]


def test_says_what_it_leaves():
    class Own(pyg.GATConv):
        pass

    with pytest.warns(UserWarning, match="left the subclass Own"):
        assert type(hetkern.accelerate(Own(2, 2))) is Own
    with pytest.warns(UserWarning, match="found no HANConv or GATConv"):
        hetkern.accelerate(pyg.GCNConv(2, 2))
    with pytest.raises(TypeError, match="got type"):
        hetkern.accelerate(Own)


def test_inductor(compiled):
    conv = pyg.GATConv(4, 3, heads=2).to(DEVICE)
    ours, x = compiled(accelerated(conv), backend="inductor", dynamic=True), torch.randn(9, 4).to(DEVICE)
    for count in 20, 31:
        assert_as_pyg(conv, x, random_edges(9, 9, count), ours=ours)


def test_pyg_is_optional():
    program = "import sys; sys.modules['torch_geometric'] = None; from hetkern import *; print('imported'); "
    program += "from hetkern import accelerate"
    out, err = run_python("-c", program, fails=True)
    assert "imported" in out and "pip install torch-geometric" in err
