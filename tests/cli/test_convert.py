import shutil

import pytest

import hetkern
from hetkern.cli import main
from tests.data.support import EXAMPLES, plain


@pytest.fixture(autouse=True)
def _shop(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "shop", tmp_path / "shop"))


def convert(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["convert", *arguments])
    return stop.value.code


def add_product(row):
    with open("products.csv", "a") as file:
        file.write(row + "\n")


def test_the_file_holds_the_graph(capsys):
    assert convert("shop.toml", "out/shop.npz", "--no-compress") == 0
    assert "product: 180 nodes" in capsys.readouterr().out
    assert plain(hetkern.load("out/shop.npz", mmap=True)) == plain(hetkern.load("shop.toml"))


def test_like_keeps_the_feature_columns():
    convert("shop.toml", "old.npz")
    add_product("P999,5000,Brand Z,unheard of,Garden")
    assert convert("shop.toml", "new.npz", "--like", "old.npz") == 0
    assert hetkern.load("new.npz").x["product"][:180].tolist() == hetkern.load("old.npz").x["product"].tolist()


def test_nothing_is_replaced_unasked(capsys):
    assert convert("shop.toml", "shop.npz") == 0
    assert convert("shop.toml", "shop.npz") == convert("shop.toml", "orders.csv", "--overwrite") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert convert("shop.toml", "shop.npz", "--overwrite") == 0


def test_bad_data_gives_one_line_and_no_file(capsys, tmp_path):
    add_product("P001,1,Brand A,again,Garden")
    assert convert("shop.toml", str(tmp_path / "shop.npz")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: products.csv: line 182, column 'product': product 'P001' is on line 2 already")
    assert [path.name for path in tmp_path.iterdir()] == ["shop"]
