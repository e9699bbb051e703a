import numpy as np
import pandas as pd
import pytest

import hetkern
from tests.cli.support import run_command
from tests.prediction.support import append, each_model


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@each_model
def test_names_stay_text_in_tables_and_on_the_terminal(folder, shop):
    append(shop, products=[f"{name},9.00,Brand C,compost," for name in ("007", "=1+1", '"a,[b]c"', "犬")])
    out, _ = run_command("predict", folder, shop)
    assert "wrote 184 predictions to predictions.csv, 4 of them for new nodes" in out
    assert f"{hetkern.load_run(folder).metrics['test']['micro_f1']:.2f}"[:3] in out
    assert pd.read_csv("predictions.csv", dtype=str)["id"].tolist()[-4:] == ["007", "'=1+1", "a,[b]c", "犬"]
    out, _ = run_command("explain", folder, "a,[b]c", shop, "--top", 2, "--out", "why.tsv")
    assert out.startswith("product a,[b]c (new)\npredicted: ") and "the 2 " in out
    assert pd.read_csv("why.tsv", sep="\t").columns.tolist() == ["part", "type", "id", "weight", "label"]


@each_model
@pytest.mark.parametrize(("name", "read"), [("z.csv", pd.read_csv), ("z.parquet", pd.read_parquet)])
def test_embeddings_read_back_bit_for_bit(folder, name, read):
    run_command("embed", folder, "--type", "product", "--out", name)
    written = read(name).filter(like="z").to_numpy(np.float32)
    np.testing.assert_array_equal(written, hetkern.load_run(folder).embeddings["product"])


@pytest.mark.parametrize("command", [["predict"], ["embed"], ["explain", "P001"]], ids=lambda words: words[0])
def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(trained, shop, tmp_path, command):
    out = tmp_path / "here" / "out.csv"
    out.write_text("mine")
    arguments = command[0], trained("han"), *command[1:]
    assert "--overwrite" in run_command(*arguments, "--out", out, status=1)[1]
    append(shop, orders=["C001,P999"])
    _, error = run_command(*arguments, shop, "--out", out, "--overwrite", status=1)
    assert "unknown product 'P999'" in error and error.count("\n") == 1
    assert [file.read_text() for file in out.parent.iterdir()] == ["mine"]
    run_command(*arguments, "--out", out, "--overwrite")
    assert "P001" in out.read_text()


def test_an_interrupted_run_is_to_be_resumed(tmp_path):
    (tmp_path / "checkpoint.safetensors").touch()
    assert "train with --resume" in run_command("predict", tmp_path, status=1)[1]
