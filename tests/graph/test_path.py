import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hetkern
from hetkern import HeteroGraph
from hetkern.graph.path import Hop, default_metapaths, goes_there_and_back, path_name, resolve, spelling

WRITES = Hop("author", "writes", "paper")
PAP = (WRITES.flipped(), WRITES)


def academic(**more):
    edges = {
        ("author", "writes", "paper"): [[0, 0, 1], [0, 1, 2]],
        ("paper", "in", "venue"): [[0, 1, 2], [0, 0, 1]],
        ("paper", "cites", "paper"): [[0, 1], [1, 2]],
    }
    edges |= {tuple(key.split("_")): ends for key, ends in more.items()}
    return HeteroGraph({"paper": 3, "author": 2, "venue": 2, "hermit": 1}, edges)


@pytest.mark.parametrize(
    "path",
    [
        "paper-author-paper",
        "paper/~writes/author/writes/paper",
        [("paper", "~writes", "author"), ("author", "writes", "paper")],
        [("paper", "author"), ("author", "paper")],
        PAP,
        json.loads(json.dumps(PAP)),
    ],
)
def test_every_spelling_gives_the_same_hops(path):
    assert resolve(academic(), path) == PAP
    assert path_name(academic(), path) == "paper-author-paper"


def test_a_directed_relation_within_a_type_needs_its_direction():
    with pytest.raises(ValueError, match="ambiguous; write one of paper/cites/paper, paper/~cites/paper"):
        resolve(academic(), "paper-paper")
    assert resolve(academic(), "paper/~cites/paper") == (Hop("paper", "cites", "paper", reverse=True),)
    assert path_name(academic(), [("paper", "cites", "paper")]) == "paper/cites/paper"


def test_two_relations_between_two_types_are_ambiguous():
    graph = academic(author_reviews_paper=[[0, 1, 1], [2, 0, 1]])
    with pytest.raises(ValueError, match=r"paper/~writes/author/writes/paper.*paper/~reviews/author/reviews/paper"):
        resolve(graph, "paper-author-paper")


def test_a_stored_reverse_is_no_second_meaning():
    graph = academic(paper_by_author=[[0, 1, 2], [0, 0, 1]])
    assert resolve(graph, "paper-author-paper") == PAP
    assert goes_there_and_back(graph, resolve(graph, "paper/by/author/writes/paper"))
    assert default_metapaths(graph, "author") == default_metapaths(academic(), "author")


def test_a_relation_that_only_looks_like_a_reverse_is_a_second_meaning():
    graph = academic(paper_by_author=[[0, 1, 2], [0, 1, 0]])
    assert not goes_there_and_back(graph, resolve(graph, "paper/by/author/writes/paper"))
    with pytest.raises(ValueError, match="ambiguous"):
        resolve(graph, "paper-author-paper")


def test_type_names_may_hold_dashes():
    edges = {("a-b", "r", "c"): [[0], [0]], ("c", "s", "a"): [[0], [0]]}
    counts = dict.fromkeys(["a", "a-b", "b-c", "c"], 1)
    assert [hop.destination for hop in resolve(HeteroGraph(counts, edges), "a-b-c-a-b")] == ["c", "a-b"]
    with pytest.raises(ValueError, match="ambiguous; write one of") as error:
        resolve(HeteroGraph(counts, {**edges, ("a", "t", "b-c"): [[0], [0]]}), "a-b-c")
    assert "a-b/r/c" in str(error.value) and "a/t/b-c" in str(error.value)


def test_a_long_ambiguous_path_is_refused_quickly():
    graph = HeteroGraph({"a": 2, "a-a": 2}, {("a", "r", "a"): [[0], [1]], ("a", "s", "a-a"): [[0], [1]]})
    with pytest.raises(ValueError, match=r"ambiguous.*\.\.\."):
        resolve(graph, "-".join("a" * 200))


@pytest.mark.parametrize(
    ("path", "error", "words"),
    [
        ("paper-autor-paper", ValueError, "no node type 'autor'; the graph has 'paper', 'author'"),
        ("papr/in/venue", ValueError, "no node type 'papr'"),
        ("paper/in/vnue", ValueError, "no node type 'vnue'"),
        ("author-venue", ValueError, "no relation joins 'author' and 'venue'; the relations are author/writes/paper"),
        ("paper/writes/author", ValueError, "no hop paper/writes/author; it has paper/~writes/author"),
        ("paper/in", ValueError, "alternate types and relations"),
        ("paper", ValueError, "at least two node types"),
        ("", ValueError, "no node type ''"),
        ([], ValueError, "at least one hop"),
        ([("paper", "venue"), ("paper", "author")], ValueError, "ends at 'venue', but the next starts at 'paper'"),
        (("author", "writes", "paper"), TypeError, "put one hop in a list"),
        ([("paper",)], TypeError, "a hop must be"),
        (None, TypeError, "string or a list of hops"),
    ],
)
def test_errors_name_the_cause(path, error, words):
    with pytest.raises(error, match=words):
        resolve(academic(), path)


@given(st.data())
def test_names_parse_back_whatever_they_hold(data):
    names = st.text("ab-/~%2F", min_size=1, max_size=4)
    types = data.draw(st.lists(names, min_size=1, max_size=3, unique=True))
    keys = data.draw(st.lists(st.tuples(st.sampled_from(types), names, st.sampled_from(types)), min_size=1, max_size=4))
    graph = HeteroGraph(dict.fromkeys(types, 2), {key: [[0], [1]] for key in keys})
    every = [hop for key in keys for hop in (Hop(*key), Hop(*key).flipped())]
    hops = [data.draw(st.sampled_from(every))]
    for _ in range(data.draw(st.integers(0, 3))):
        hops.append(data.draw(st.sampled_from([hop for hop in every if hop.source == hops[-1].destination])))
    assert resolve(graph, spelling(hops)) == resolve(graph, path_name(graph, hops)) == tuple(hops)


def test_default_metapaths():
    graph = academic()
    within = ["paper/cites/paper", "paper/~cites/paper"]
    assert default_metapaths(graph, "paper") == [*within, "paper-author-paper", "paper-venue-paper"]
    assert default_metapaths(graph, "author") == ["author-paper-author", "author-paper-venue-paper-author"]
    assert default_metapaths(graph, "hermit") == []
    with pytest.raises(ValueError, match="no node type 'book'"):
        default_metapaths(graph, "book")


@pytest.mark.parametrize(
    ("name", "initials"),
    [("acm", "pap psp"), ("acm3025", "pp psp"), ("dblp", "apa apcpa aptpa"), ("imdb", "mam mdm")],
)
def test_default_metapaths_of_real_graphs_are_the_published_ones(data_dir, name, initials):
    graph = hetkern.load(data_dir / f"{name}.npz")
    paths = default_metapaths(graph, graph.labelled_type)
    assert sorted("".join(word[0] for word in path.split("-")) for path in paths) == initials.split()
