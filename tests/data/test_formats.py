import pytest
import torch

import hetkern
from tests.data.support import write_files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.npz", "No such file"),
        ("t.csv", r"through a \.toml file"),
        ("g.yaml", r"expected an \.npz graph"),
        ("g.pt", r"expected an \.npz graph"),
        ("g.npz", "cut short or corrupt"),
        ("g.zip", "cut short or corrupt"),
        ("folder", r"did you mean .*graph\.toml"),
        ("folder/graph.toml", r"graph\.toml: .*line 1"),
    ],
)
def test_what_is_no_graph_is_named(tmp_path, name, message):
    write_files(tmp_path, dict.fromkeys(["t.csv", "g.yaml", "g.npz", "g.zip", "folder/graph.toml"], "a,b\n"))
    torch.save({}, tmp_path / "g.pt")
    with pytest.raises((ValueError, OSError), match=message):
        hetkern.load(tmp_path / name)


def test_a_graph_saved_under_any_name(tmp_path):
    hetkern.HeteroGraph({"a": 2}, {}).save(tmp_path / "my.graph")
    assert hetkern.load(tmp_path / "my.graph").num_nodes == {"a": 2}
