"""How meta-paths are spelt, and which ones a graph suggests.

These are one path::

    "paper-author-paper"
    "paper/written_by/author/~written_by/paper"
    [("paper", "written_by", "author"), ("author", "~written_by", "paper")]

A path is written in the order that it is walked, and `~` marks a relation that is walked against its direction.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from hetkern.graph.indexing import pair_keys, sorted_keys

if TYPE_CHECKING:
    from hetkern.graph.hetero import HeteroGraph

_SPELLINGS_SHOWN = 8
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "~": "%7E"})


class Hop(NamedTuple):
    """A step from `source` to `destination`. With `reverse`, the relation is stored the other way round."""

    source: str
    relation: str
    destination: str
    reverse: bool = False

    @property
    def key(self) -> tuple[str, str, str]:
        """The relation's key in `HeteroGraph.edges`."""
        return (self.destination, self.relation, self.source) if self.reverse else self[:3]

    def flipped(self) -> "Hop":
        """The same step, walked back."""
        return Hop(self.destination, self.relation, self.source, not self.reverse)


Hops = tuple[Hop, ...]
PathSpec = str | Sequence[Sequence[Any]]


def resolve(graph: "HeteroGraph", path: PathSpec) -> Hops:
    """The hops that a path means in this graph. Raises ValueError if it means none, or more than one thing."""
    if isinstance(path, str):
        readings = _read_string(graph, path)
    else:
        readings = [[_read_hop(graph, hop) for hop in _checked_list(path)]]
    every = itertools.chain.from_iterable(itertools.product(*reading) for reading in readings)
    hops, *others = itertools.islice(every, _SPELLINGS_SHOWN + 1)
    if others:
        shown = [spelling(meaning) for meaning in (hops, *others)][:_SPELLINGS_SHOWN]
        more = ", ..." if len(others) == _SPELLINGS_SHOWN else ""
        raise ValueError(f"meta-path {path!r} is ambiguous; write one of {', '.join(shown)}{more}")
    for before, after in itertools.pairwise(hops):
        if before.destination != after.source:
            raise ValueError(
                f"meta-path {path!r} is broken: a hop ends at {before.destination!r}, "
                f"but the next starts at {after.source!r}"
            )
    return hops


def spelling(hops: Sequence[Hop]) -> str:
    """The string that names every relation. It means the same in any graph that has them, so it is the one to store."""
    steps = (f"/{'~' * hop.reverse}{_escaped(hop.relation)}/{_escaped(hop.destination)}" for hop in hops)
    return _escaped(hops[0].source) + "".join(steps)


def path_name(graph: "HeteroGraph", path: PathSpec) -> str:
    """The name to show: the short string where that resolves to this path, and otherwise its full spelling."""
    hops = resolve(graph, path)
    short = "-".join([hops[0].source, *(hop.destination for hop in hops)])
    try:
        return short if resolve(graph, short) == hops else spelling(hops)
    except ValueError:
        return spelling(hops)


def goes_there_and_back(graph: "HeteroGraph", hops: Hops) -> bool:
    """Whether the second half of a path retraces the first, over the same relations or their stored reverses."""
    pairs = zip(hops[: len(hops) // 2], (hop.flipped() for hop in reversed(hops)), strict=False)
    return len(hops) % 2 == 0 and all(there == back or _mirrors(graph, there, back) for there, back in pairs)


def default_metapaths(graph: "HeteroGraph", target: str) -> list[str]:
    """The names of the paths from `target` back to itself that the graph makes plain; none if it has no edges.

    Each relation within the type gives one hop, and each relation to another type gives a path there and back.
    Where there is only one such relation, the paths through it to the types beyond are added.
    """
    outward = [hop for hop in _hops_with_edges(graph, target) if hop.destination != target]
    return list(candidate_metapaths(graph, target, beyond=len(outward) == 1))


def candidate_metapaths(graph: "HeteroGraph", target: str, beyond: bool = True) -> Iterator[str]:
    """The names of the paths of one, two and (with `beyond`) four hops that `default_metapaths` chooses among."""
    first = _hops_with_edges(graph, target)
    outward = [hop for hop in first if hop.destination != target]
    yield from (path_name(graph, [hop]) for hop in first if hop.destination == target)
    yield from (path_name(graph, [hop, hop.flipped()]) for hop in outward)
    for near in outward if beyond else ():
        for far in _hops_with_edges(graph, near.destination):
            if far.destination not in (target, near.destination):
                yield path_name(graph, [near, far, far.flipped(), near.flipped()])


def _checked_list(path: Any) -> Sequence[Any]:
    if not isinstance(path, Sequence):
        raise TypeError(f"a meta-path must be a string or a list of hops, got {type(path).__name__}")
    if isinstance(path, Hop):
        return [path]
    if not path:
        raise ValueError("a meta-path needs at least one hop, got none")
    if isinstance(path[0], str):
        raise TypeError(f"a meta-path is a list of hops, got {path!r}; put one hop in a list, or join types with '-'")
    return path


def _read_hop(graph: "HeteroGraph", hop: Any) -> list[Hop]:
    """What one element of a list may mean."""
    match hop:
        case (str(source), str(destination)):
            return _distinct(graph, _between(graph, source, destination))
        case (str(source), str(relation), str(destination)):
            marked = [Hop(source, relation[1:], destination, True)] if relation.startswith("~") else []
            return [_first_stored(graph, Hop(source, relation, destination), *marked)]
        case (str(source), str(relation), str(destination), bool(reverse)):
            return [_first_stored(graph, Hop(source, relation, destination, reverse))]
    raise TypeError(f"a hop must be (source, relation, destination) or (source, destination), got {hop!r}")


def _read_string(graph: "HeteroGraph", path: str) -> list[list[list[Hop]]]:
    """Each way to read a string, as what each of its hops may mean."""
    words = path.split("/")
    if len(words) > 1 and len(words) % 2 and unquote(words[0]) in graph.num_nodes:
        steps = zip(words[:-1:2], words[1::2], words[2::2], strict=True)
        hops = (Hop(unquote(a), unquote(r.removeprefix("~")), unquote(b), r.startswith("~")) for a, r, b in steps)
        return [[[_first_stored(graph, hop)] for hop in hops]]
    splits = [types for types in _splits(graph, path) if len(types) > 1]
    if not splits:
        raise ValueError(_unreadable(graph, path))
    meanings = {pair: _read_hop(graph, pair) for types in splits for pair in set(itertools.pairwise(types))}
    return [[meanings[pair] for pair in itertools.pairwise(types)] for types in splits]


def _splits(graph: "HeteroGraph", path: str) -> list[tuple[str, ...]]:
    """The first few ways to cut a string into related types at its dashes, which the names may hold too."""
    related = {
        pair for source, _, destination in graph.edges for pair in ((source, destination), (destination, source))
    }
    text = path + "-"
    ending: dict[int, dict[str, list[tuple[str, ...]]]] = {}  # by position, then by last type
    for at in range(len(text)):
        for name in graph.num_nodes if at == 0 or at in ending else ():
            if text.startswith(name + "-", at):
                before = (way for last, ways in ending.get(at, {}).items() if (last, name) in related for way in ways)
                ways = [(*way, name) for way in itertools.islice(before if at else [()], _SPELLINGS_SHOWN + 1)]
                ending.setdefault(at + len(name) + 1, {})[name] = ways
    return list(itertools.chain.from_iterable(ending.get(len(text), {}).values()))


def _unreadable(graph: "HeteroGraph", path: str) -> str:
    """Why a string is no path."""
    if path in graph.num_nodes:
        return f"meta-path {path!r} needs at least two node types, joined by '-'"
    if "/" in path and path.split("/")[0] in graph.num_nodes:
        return f"meta-path {path!r} must alternate types and relations, as in type/relation/type/~relation/type"
    types: list[str] = []
    rest = path + "-"
    while rest:
        fitting = [name for name in graph.num_nodes if rest.startswith(name + "-")]
        if not fitting:
            word = rest.split("-")[0].split("/")[0]
            return f"in meta-path {path!r}, {_unknown_type(graph, word)}"
        types.append(max(fitting, key=len))
        rest = rest[len(types[-1]) + 1 :]
    source, destination = next(pair for pair in itertools.pairwise(types) if not _stored_between(graph, *pair))
    return f"in meta-path {path!r}, {_unrelated(graph, source, destination)}"


def _first_stored(graph: "HeteroGraph", *candidates: Hop) -> Hop:
    source, _, destination, _ = candidates[0]
    stored = _between(graph, source, destination)
    for hop in candidates:
        if hop in stored:
            return hop
    wanted = "/".join((source, "~" * candidates[0].reverse + candidates[0].relation, destination))
    raise ValueError(f"the graph has no hop {wanted}; it has {', '.join(spelling([hop]) for hop in stored)}")


def _between(graph: "HeteroGraph", source: str, destination: str) -> list[Hop]:
    """The hops from one type to another, or an error if there are none."""
    for name in (source, destination):
        if name not in graph.num_nodes:
            raise ValueError(_unknown_type(graph, name))
    if hops := _stored_between(graph, source, destination):
        return hops
    raise ValueError(_unrelated(graph, source, destination))


def _stored_between(graph: "HeteroGraph", source: str, destination: str) -> list[Hop]:
    return [hop for hop in _hops_from(graph, source) if hop.destination == destination]


def _hops_from(graph: "HeteroGraph", source: str) -> Iterator[Hop]:
    for key in graph.edges:
        yield from (hop for hop in (Hop(*key), Hop(*key).flipped()) if hop.source == source)


def _hops_with_edges(graph: "HeteroGraph", source: str) -> list[Hop]:
    if source not in graph.num_nodes:
        raise ValueError(_unknown_type(graph, source))
    return _distinct(graph, (hop for hop in _hops_from(graph, source) if graph.edges[hop.key].shape[1]))


def _distinct(graph: "HeteroGraph", hops: Iterable[Hop]) -> list[Hop]:
    """These hops from one type, less those that only mirror an earlier one, as a stored reverse relation does."""
    kept: list[Hop] = []
    for hop in hops:
        if not any(_mirrors(graph, earlier, hop) for earlier in kept):
            kept.append(hop)
    return kept


def _mirrors(graph: "HeteroGraph", one: Hop, other: Hop) -> bool:
    if (one.source, one.destination) != (other.source, other.destination) or one.reverse == other.reverse:
        return False
    edges, twin = graph.edges[one.key], graph.edges[other.key]
    return edges.shape == twin.shape and sorted_keys(pair_keys(edges[1], edges[0])).equal(pair_keys(twin[0], twin[1]))


def _escaped(name: str) -> str:
    return name.translate(_ESCAPES)


def _unknown_type(graph: "HeteroGraph", name: str) -> str:
    return f"there is no node type {name!r}; the graph has {', '.join(map(repr, graph.num_nodes))}"


def _unrelated(graph: "HeteroGraph", source: str, destination: str) -> str:
    relations = ", ".join("/".join(key) for key in graph.edges) or "none"
    return f"no relation joins {source!r} and {destination!r}; the relations are {relations}"
