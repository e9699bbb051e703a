import pytest

import hetkern
from tests.data.support import write_files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.npz", "No such file"),
        ("t.csv", r"through a \.toml file"),
        ("g.npz", "cut short or corrupt"),
        ("g.zip", "cut short or corrupt"),
        ("folder", r"did you mean .*graph\.toml"),
        ("folder/graph.toml", r"graph\.toml: .*line 1"),
    ],
)
def test_what_is_no_graph_is_named(tmp_path, name, message):
    write_files(tmp_path, dict.fromkeys(["t.csv", "g.npz", "g.zip", "folder/graph.toml"], "a,b\n"))
    with pytest.raises((ValueError, OSError), match=message):
        hetkern.load(tmp_path / name)
