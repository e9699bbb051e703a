import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import hetkern
from hetkern.data import synthetic
from tests.cli.support import run_command
from tests.prediction.support import (
    RECIPES,
    SHOP,
    TOLERANCE,
    append,
    assert_same_embeddings,
    each_model,
    each_run,
    edit,
)

EXACT = [recipe for recipe in RECIPES if "sampled" not in recipe]
NEW = {
    "products": ["N5,12.50,Brand New,steel oven unheard,", "N6,9.00,Brand New,pantry,"],
    "customers": ["K5,33,Atlantis"],
    "orders": ["K5,N5", "K5,P002", "C001,N5"],
}


def train(graph, tmp_path, recipe):
    graph.save(tmp_path / "graph.npz")
    model, *options = RECIPES[recipe].split()
    run_command("train", model, tmp_path / "graph.npz", "--out", tmp_path / "run", *options)
    return hetkern.load_run(tmp_path / "run")


@each_run
@pytest.mark.parametrize("data", [None, SHOP / "shop.toml"], ids=["stored", "read again"])
def test_the_training_graph_gets_the_scores_of_the_run(folder, data):
    table, scores = hetkern.predict(folder, data, probabilities=True)
    products, wanted = pd.read_csv(SHOP / "products.csv").fillna(""), hetkern.load_run(folder).metrics["test"]
    assert table["id"].tolist() == products["product"].tolist()
    assert table["label"].tolist() == products["department"].tolist()
    test = table[table["split"] == "test"]
    assert f1_score(test["label"], test["predicted"], average="macro") == pytest.approx(wanted["macro_f1"])
    assert scores["test"] == pytest.approx({"nodes": len(test)} | {k: wanted[k] for k in ("macro_f1", "micro_f1")})
    of_label = [row[f"p({row['label']})"] for _, row in test.iterrows()]
    assert -np.log(of_label).mean() == pytest.approx(wanted["loss"], abs=10 * TOLERANCE)
    np.testing.assert_array_equal(table["confidence"], table.filter(like="p(").max(axis=1))


@pytest.mark.parametrize("recipe", EXACT)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_the_order_of_rows_and_the_label_column_do_not_matter(folder, shop, seed):
    for name in "products", "customers", "orders":
        edit(shop, name, lambda t: t.drop(columns="department", errors="ignore").sample(frac=1, random_state=seed))
    assert_same_embeddings(hetkern.embed(folder, shop), hetkern.embed(folder))
    found, wanted = (hetkern.predict(folder, data).table.set_index("id").sort_index() for data in (shop, None))
    pd.testing.assert_frame_equal(found, wanted, atol=TOLERANCE)


@each_run
def test_new_nodes_do_not_depend_on_others_that_they_have_no_path_to(folder, shop):
    append(shop, **NEW)
    alone = hetkern.embed(folder, shop)
    others = [f"{name},5.00,Brand Far,tent trail,Garden" for name in ("A1", "N55", "Z1")]
    append(shop, products=others, customers=["A2,50,East"], orders=["A2,A1", "A2,Z1"])
    for name in "products", "customers", "orders":
        edit(shop, name, lambda table: table[::-1])
    assert_same_embeddings(hetkern.embed(folder, shop), alone)
    table, scores = hetkern.predict(folder, shop)
    assert set(table["id"][table["split"] == "new"]) == {"N5", "N6", "A1", "N55", "Z1"}
    assert scores["new"]["nodes"] == 3 and scores["test"]["nodes"] == 33


@each_model
def test_a_new_node_follows_its_edges(folder, shop):
    products = pd.read_csv(SHOP / "products.csv")
    orders = pd.read_csv(SHOP / "orders.csv").merge(products)
    for department, own in orders.groupby("department"):
        buyers, brand = own["customer"].value_counts().index[:6], own["brand"].mode()[0]
        append(shop, products=[f"{department},20,{brand},,"], orders=[f"{buyer},{department}" for buyer in buyers])
    new = hetkern.predict(folder, shop).table.query("split == 'new'")
    assert new["predicted"].tolist() == new["id"].tolist()


@each_model
def test_new_nodes_may_come_without_the_old_ones(folder, shop, caplog):
    edit(shop, "products", lambda table: table[:0])
    edit(shop, "orders", lambda table: table[:0])
    append(shop, products=["N1,9.00,Brand C,compost,"], orders=["C001,N1"])
    table, scores = hetkern.predict(folder, shop)
    assert table[["id", "label", "split"]].to_numpy().tolist() == [["N1", "", "new"]] and not scores
    assert "lacks 180 of the run's product nodes" in caplog.text


@each_model
def test_several_labels_a_node(tmp_path, recipe):
    graph = hetkern.load(SHOP / "shop.toml")
    y = graph.y["product"][:, None]
    y = torch.where(y < 0, -1, torch.cat([y == 0, y != 1, y == 1], 1).long())
    graph = dataclasses.replace(graph, y={"product": y}, classes={"product": ["a", "b", "c"]})
    run = train(graph, tmp_path, recipe)
    reordered = dataclasses.replace(graph, y={"product": y.flip(1)}, classes={"product": ["c", "b", "a"]})
    table, scores = hetkern.predict(run, reordered, probabilities=True)
    p = table.filter(like="p(").to_numpy()
    assert table["predicted"].tolist() == ["|".join(np.array(["a", "b", "c"])[row > 0.5]) for row in p]
    assert table["label"].tolist() == [
        ["a|b", "c", "b", ""][nth] for nth in hetkern.load(SHOP / "shop.toml").y["product"]
    ]
    np.testing.assert_allclose(table["confidence"], np.maximum(p, 1 - p).prod(1), rtol=1e-5)
    assert scores["test"]["macro_f1"] == pytest.approx(run.metrics["test"]["macro_f1"])
    found = hetkern.explain(run, "P001")
    assert (found.predicted, found.label) == (table["predicted"][0], "c")


@each_model
def test_a_graph_without_ids_features_or_splits(tmp_path, recipe):
    shop = hetkern.load(SHOP / "shop.toml")
    graph = hetkern.HeteroGraph(shop.num_nodes, shop.edges, y=shop.y)
    run = train(graph, tmp_path, recipe)
    larger = hetkern.HeteroGraph(shop.num_nodes | {"product": 181}, shop.edges)
    table, scores = hetkern.predict(run, larger)
    assert table["id"].tolist() == list(map(str, range(181))) and table["split"][180] == "new"
    assert scores["test"]["macro_f1"] == pytest.approx(run.metrics["test"]["macro_f1"])
    assert hetkern.explain(run, 180, larger).predicted == table["predicted"][180]


def test_a_run_without_labels_embeds_and_explains(tmp_path):
    run = train(dataclasses.replace(hetkern.load(SHOP / "shop.toml"), y={}, splits={}), tmp_path, "hetgnn")
    table = hetkern.embed(run, types=["brand", "customer"])
    np.testing.assert_array_equal(table.iloc[:, 2:], torch.cat([run.embeddings["customer"], run.embeddings["brand"]]))
    assert hetkern.explain(run, "Brand C")[:6] == ("brand", "Brand C", "", "", "", {})
    with pytest.raises(ValueError, match="trained without labels"):
        hetkern.predict(run)


@each_model
def test_data_that_the_run_does_not_fit_is_refused(folder, shop):
    with pytest.raises(ValueError, match="classifies nodes of type 'product', but the graph has none"):
        hetkern.predict(folder, synthetic.academic())
    with pytest.raises(ValueError, match="not 'shelf'"):
        hetkern.embed(folder, types=["shelf"])
    append(shop, **NEW)
    with pytest.raises(ValueError, match="fitted to other data"):
        hetkern.predict(folder, hetkern.load(shop))


def test_the_stored_nodes_need_no_data(shop, tmp_path):
    run_command("train", "han", shop, "--out", tmp_path / "run", "--epochs", 1)
    shutil.rmtree(shop.parent)
    assert len(hetkern.predict(tmp_path / "run").table) == 180
    with pytest.raises(FileNotFoundError, match="no longer at"):
        hetkern.explain(tmp_path / "run", "P001")


@each_model
def test_the_movie_table_from_end_to_end(data_dir, tmp_path, recipe):
    shutil.copy(data_dir / "tables" / "movie_metadata.csv", tmp_path)
    movies = shutil.copy(SHOP.parent / "movies.toml", tmp_path)
    model, *options = RECIPES[recipe].split()
    run_command("train", model, movies, "--out", tmp_path / "run", *options)
    run = hetkern.load_run(tmp_path / "run")
    table, scores = hetkern.predict(run, movies)
    assert scores["test"]["macro_f1"] == pytest.approx(run.metrics["test"]["macro_f1"], abs=TOLERANCE)
    found = hetkern.explain(run, "Avatar\xa0")
    assert (found.id, found.label, found.predicted) == ("Avatar", "Action", table["predicted"][0])
    assert {"Aliens", "James Cameron"} & set(found.neighbours["id"])


def test_ids_match_in_other_letter_case_unless_case_tells_two_apart(trained, shop):
    run = hetkern.load_run(trained("hetgnn"))
    edit(shop, "products", lambda rows: rows.assign(brand=rows["brand"].str.upper()))
    assert_same_embeddings(hetkern.embed(run, shop, types="product"), hetkern.embed(run, types="product"))
    graph = hetkern.load(SHOP / "shop.toml")
    graph.ids["product"][:3] = ["p001", "x", "X"]
    assert hetkern.predict(run, graph).table["split"][0] == "new"
