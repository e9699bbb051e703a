import numpy as np
import pandas as pd
import pytest
import torch

import hetkern
from hetkern.training.han import han_from_run
from tests.prediction.support import SHOP, TOLERANCE, append, each_model


@pytest.mark.parametrize("recipe", ["han", "han, two layers", "hetgnn", "hetgnn, held out"])
@pytest.mark.parametrize("node", ["P007", "N1"])
def test_it_explains_what_predict_gives(folder, shop, node):
    append(shop, products=["N1,9.00,Brand New,compost,"], orders=["C001,N1"])
    found = hetkern.explain(folder, node, shop)
    row = hetkern.predict(folder, shop, probabilities=True).table.set_index("id").loc[node]
    assert (found.predicted, found.label, found.split) == tuple(row[["predicted", "label", "split"]])
    assert found.probabilities == pytest.approx({k: row[f"p({k})"] for k in found.probabilities}, abs=TOLERANCE)
    assert found.parts["weight"].sum() == pytest.approx(1, abs=1e-5) and found.parts["weight"].is_monotonic_decreasing


@pytest.mark.parametrize("recipe", ["han", "han, two layers"])
def test_the_weights_are_those_of_han_on_the_whole_graph(folder):
    run, graph = hetkern.load_run(folder), hetkern.load(SHOP / "shop.toml")
    model, found = han_from_run(run), hetkern.explain(run, "P007")
    x, adjacencies = model.prepare(graph, run.config["instances"])
    with torch.no_grad():
        paths = model.explain(x, adjacencies)[-1]
    assert set(found.parts["part"]) == set(paths)
    for name, (weight, s_src, s_dst) in paths.items():
        own = float(weight[6] if weight.dim() else weight)
        assert found.parts.set_index("part")["weight"][name] == pytest.approx(own, abs=TOLERANCE)
        (sources,) = adjacencies[name].neighbours([6])
        shares = torch.nn.functional.leaky_relu((s_src[sources] + s_dst[6]).double(), 0.2).softmax(0).mean(1)
        wanted = pd.Series(shares, graph.ids[model.paths[name][0]][sources.numpy()]).groupby(level=0).sum()
        rows = found.neighbours[found.neighbours["part"] == name].set_index("id")["weight"]
        assert rows.is_monotonic_decreasing and len(rows) == len(wanted)
        np.testing.assert_allclose(rows, wanted[rows.index], atol=TOLERANCE)


def test_hetgnn_explains_any_type(trained):
    found = hetkern.explain(trained("hetgnn"), "C001")
    bought = pd.read_csv(SHOP / "orders.csv").query("customer == 'C001'")["product"]
    assert (found.kind, found.predicted) == ("customer", "")
    assert set(found.parts["part"]) == {"own content", "brand", "customer", "product"}
    assert found.neighbours.query("type == 'product'")["id"].iloc[0] in set(bought)


@each_model
def test_a_node_with_no_edges(folder, shop):
    append(shop, products=["N1,9.00,,compost,"])
    found = hetkern.explain(folder, "N1", shop)
    assert set(found.neighbours["id"]) <= {"N1"} and sum(found.probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("recipe", "node", "kind", "message"),
    [
        ("han", "p007", None, "no product 'p007'; did you mean 'P007'"),
        ("han", "C001", None, "'C001' is of type 'customer', not 'product'"),
        ("han", "C001", "customer", r"embeds the node types \['product'\]"),
        ("hetgnn", "", None, "there is no"),
    ],
)
def test_an_unknown_node_is_refused(folder, node, kind, message):
    with pytest.raises(ValueError, match=message):
        hetkern.explain(folder, node, kind=kind)


def test_an_id_that_lost_its_leading_zeros_gets_a_hint(trained):
    graph = hetkern.load(SHOP / "shop.toml")
    graph.ids["product"][6] = "00007"
    with pytest.raises(ValueError, match="did you mean '00007'"):
        hetkern.explain(trained("han"), 7, graph)
