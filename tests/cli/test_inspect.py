import pytest

from hetkern import HeteroGraph
from hetkern.cli import main
from hetkern.data import synthetic
from hetkern.graph import memory, metapath


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["inspect", *map(str, arguments)])
        assert stop.value.code == status
        out, err = capsys.readouterr()
        return (out + err).splitlines()

    return run


def row(lines, path):
    (line,) = (line for line in lines if path in line.split())
    return line


def test_lists_types_relations_and_exact_sizes(inspect):
    graph, lines = synthetic.academic(), inspect()
    assert lines[0].startswith("paper: 2,400 nodes") and row(lines, "author/writes/paper:").endswith("edges")
    for path in ("paper-author-paper", "paper-venue-paper"):
        assert row(lines, path).split()[0] == f"{graph.metapath(path).num_edges:,}"
        assert row(lines, path).endswith("(default)")


def test_options_choose_the_paths(inspect):
    path = "author-paper-venue-paper-author"
    assert row(inspect("--target", "author"), path).endswith("(default)")
    counted = synthetic.academic().metapath(path, instances=True).num_edges
    assert inspect("--metapath", path, "--instances")[-1].split()[0] == f"{counted:,}"


def test_estimates_and_paths_that_do_not_fit_are_marked(inspect, monkeypatch):
    monkeypatch.setattr(metapath, "CHEAP_INSTANCES", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1000)
    line = row(inspect(), "paper-author-paper")
    assert line.split()[0].startswith("~") and line.endswith("(default, estimated, too large here)")
    monkeypatch.setattr(metapath, "available_bytes", lambda device: 1000)
    monkeypatch.setattr(metapath, "_SURELY_FREE", 0)
    assert inspect("--metapath", "author-paper-venue-paper-author")[-1].endswith("(too large to measure)")


def test_a_large_schema_is_cut_short_and_names_stay_text(inspect, tmp_path):
    edges = {("[red]a", f"r{n}", "b"): [[0], [n]] for n in range(50)}
    HeteroGraph({"[red]a": 1, "b": 50}, edges).save(tmp_path / "graph.npz")
    lines = inspect(tmp_path / "graph.npz")
    assert row(lines, "[red]a/r0/b/~r0/[red]a").split()[0] == "1" and "first 40" in lines[-1]


def test_a_graph_without_edges(inspect, tmp_path):
    HeteroGraph({"a": 1}, {}).save(tmp_path / "graph.npz")
    assert inspect(tmp_path / "graph.npz")[-1] == "There are no meta-paths to list."


@pytest.mark.parametrize("option", ["--target", "--metapath"])
def test_an_unknown_type_is_one_line(inspect, option):
    (line,) = inspect(option, "book", status=1)
    assert "no node type 'book'" in line
