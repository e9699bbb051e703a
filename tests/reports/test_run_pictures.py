import dataclasses
import json

import matplotlib.image
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

import hetkern
from hetkern.reports import run_pictures
from hetkern.reports.names import legible
from hetkern.training import job
from hetkern.training.run import CONFUSION, CURVES, MAP, PICTURES
from tests.cli.support import run_command
from tests.prediction.support import SHOP
from tests.reports.runs import made_up_run

AWKWARD = ["Машинное обучение", "自然言語処理", r"_$\nonsense$", "very long " * 30, "a\nb"]
TRAIN = "train", "han", SHOP / "shop.toml", "--epochs", 2, "--out"


@pytest.fixture(autouse=True)
def figures(monkeypatch, add_pictures):
    """Those that get saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(job, "add_pictures", add_pictures)
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (save(self, *a, **k), saved.append(self)))
    return saved


def pictures_in(folder):
    listed = {name for name in json.loads((folder / "run.json").read_text())["files"] if name.endswith(".png")}
    assert listed == {file.name for file in folder.glob("*.png")}
    assert all(matplotlib.image.imread(folder / name).std() > 0.05 for name in listed)
    return listed


def test_a_run_has_its_own_pictures_and_none_of_an_earlier_one(tmp_path):
    run_command(*TRAIN, tmp_path)
    assert pictures_in(tmp_path) == set(PICTURES)
    run_command(*TRAIN, tmp_path, "--overwrite", "--no-pictures")
    assert not pictures_in(tmp_path)


def test_a_run_without_labels_has_no_confusion_matrix(tmp_path):
    dataclasses.replace(hetkern.load(SHOP / "shop.toml"), y={}, splits={}).save(tmp_path / "graph.npz")
    run_command("train", "hetgnn", tmp_path / "graph.npz", "--out", tmp_path / "run", "--dim", 2, "--epochs", 1)
    assert pictures_in(tmp_path / "run") == set(PICTURES) - {CONFUSION}


def test_a_picture_that_fails_loses_nothing_else(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run_pictures, "draw_curves", lambda *_: 1 / 0)
    run_command(*TRAIN, tmp_path)
    assert "curves.png could not be drawn" in caplog.text
    assert pictures_in(tmp_path) == set(PICTURES) - {CURVES} and len(hetkern.predict(tmp_path).table) == 180


def test_a_users_picture_is_not_replaced(tmp_path):
    (tmp_path / MAP).write_text("mine")
    assert "is not from a hetkern run" in run_command(*TRAIN, tmp_path, "--overwrite", status=1)[1]


def test_the_confusion_matrix_counts_the_test_nodes(tmp_path, figures):
    run = made_up_run(600, list("abcd"))
    run_pictures.drawings(run)[CONFUSION](tmp_path / CONFUSION)
    test = hetkern.predict(run).table.query("split == 'test'")
    wanted = confusion_matrix(test["label"], test["predicted"])
    cells = {text.get_position()[::-1]: int(text.get_text()) for text in figures[0].axes[0].texts}
    assert sum(cells.values()) == 200 and all(wanted[place] == count for place, count in cells.items())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("nodes", "names", "multi_label"),
    [(3, ["one"], False), (500, AWKWARD, False), (9000, list(map(str, range(349))), False), (500, AWKWARD, True)],
    ids=["tiny", "awkward names", "349 classes", "multi-label"],
)
def test_everything_fits_in_the_picture(tmp_path, figures, nodes, names, multi_label):
    for name, draw in run_pictures.drawings(made_up_run(nodes, names, multi_label)).items():
        draw(tmp_path / name)
        drawn, page = figures[-1].get_tightbbox(), figures[-1].bbox_inches.padded(0.01)
        assert page.contains(*drawn.min) and page.contains(*drawn.max), name
        assert figures[-1].axes[0].get_position().width > 0.35, name


def test_names_that_would_look_alike_are_numbered():
    assert legible(["short", "a-1-b", "a-2-b", "\n"], [5, 6, 7, 8], width=5) == ["short", "a-1-b", "a-2-b", "#8 ?"]
    assert legible(["ok", "a-1-b", "a-2-b"], width=3) == ["ok", "#1 a…b", "#2 a…b"]
