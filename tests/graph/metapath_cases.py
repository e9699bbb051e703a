"""Random typed graphs with a path through them, and that path's matrix worked out densely."""

import contextlib
from unittest import mock

import torch
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.graph import cover, indexing
from hetkern.graph.path import Hop

# The real meta-paths: file, path, and the edges that the product has.
REAL = {
    "acm-pap": ("acm.npz", "paper-author-paper", 57_853),
    "acm-psp": ("acm.npz", "paper-subject-paper", 4_338_213),
    "acm3025-pap": ("acm3025.npz", "paper-paper", 29_281),
    "acm3025-psp": ("acm3025.npz", "paper-subject-paper", 2_210_761),
    "dblp-apa": ("dblp.npz", "author-paper-author", 11_113),
    "dblp-apcpa": ("dblp.npz", "author-paper-conference-paper-author", 5_000_495),
    "dblp-aptpa": ("dblp.npz", "author-paper-term-paper-author", 7_043_571),
    "imdb-mam": ("imdb.npz", "movie-actor-movie", 85_358),
    "imdb-mdm": ("imdb.npz", "movie-director-movie", 17_446),
    "academic-apa": ("hetgnn-academic", "author-paper-author", 117_311),
    "academic-apvpa": ("hetgnn-academic", "author-paper-venue-paper-author", 53_261_773),
    "yelp-ubu": ("yelp.npz", "user-business-user", 11_282_769),
    "yelp-bub": ("yelp.npz", "business-user-business", 9_867_256),
    "yelp-bcab": ("yelp.npz", "business-category-business", 42_620_674),
    "yelp-bcib": ("yelp.npz", "business-city-business", 37_281_139),
    "yelp-ubcabu": ("yelp.npz", "user-business-category-business-user", 217_847_255),
    "yelp-ubcibu": ("yelp.npz", "user-business-city-business-user", 176_493_779),
    "amazon-ubu": ("amazon-book.npz", "user/reviews/book/~reviews/user", 65_211_057),
    "amazon-bub": ("amazon-book.npz", "book/~reviews/user/reviews/book", 31_899_779),
    "aminer-pcp": ("aminer-large.npz", "paper-conference-paper", 389_129_899),
    "aminer-pyp": ("aminer-large.npz", "paper-year-paper", 821_356_187),
}


@contextlib.contextmanager
def eager_blocks(entry_cost=1, native=True):
    """Makes blocks pay on tiny graphs, and chunks tiny too. Without `native`, hides the C++ library."""
    changes = {"ENTRY_COST": entry_cost, "SCAN_COST": 0, "MIN_SAVING": 0, "CHUNK": {"cpu": 2000}}
    library = {"why_unusable": cover.why_unusable if native else lambda backend: "hidden"}
    with mock.patch.multiple(cover, **changes, **library), mock.patch.multiple(indexing, FEW_POSITIONS=500, **library):
        yield


def relation(rows, columns, kind, generator):
    """[2, edges] in which each row has one column, or a few popular ones, or a few at random."""
    if kind == "one" and columns:
        return torch.stack([torch.arange(rows), torch.randint(columns, (rows,), generator=generator)])
    chance = 0.7 / torch.arange(1, columns + 1) if kind == "popular" else 1.5 / max(columns, 1)
    return (torch.rand(rows, columns, generator=generator) < chance).nonzero().T


@st.composite
def graphs_and_paths(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    a, b, c = draw(st.sampled_from([(40, 6, 12), (150, 30, 70), (300, 4, 9), (20, 12, 130), (1, 2, 0)]))
    counts = {"a": a, "b": b, "c": c}
    kinds = st.sampled_from(["popular", "one", "sparse"])
    keys = [("a", "p", "b"), ("a", "q", "b"), ("c", "r", "a"), ("c", "s", "b"), ("a", "t", "a")]
    edges = {key: relation(counts[key[0]], counts[key[2]], draw(kinds), generator) for key in keys}
    every = [hop for key in keys for hop in (Hop(*key), Hop(*key).flipped())]
    hops = [draw(st.sampled_from(every))]
    for _ in range(draw(st.sampled_from([1, 1, 2, 0]))):
        hops.append(draw(st.sampled_from([hop for hop in every if hop.source == hops[-1].destination])))
    if len(hops) < 3 and draw(st.booleans()):
        hops += [hop.flipped() for hop in reversed(hops)]
    return HeteroGraph(counts, edges), hops


def expected(graph, hops, self_loops=False, instances=False):
    """[destinations, sources]: the number of edges that each pair should have."""
    counts = torch.eye(graph.num_nodes[hops[0].source], dtype=torch.float64)
    for hop in hops:
        step = torch.zeros(graph.num_nodes[hop.key[0]], graph.num_nodes[hop.key[2]], dtype=torch.float64)
        step[tuple(graph.edges[hop.key].cpu())] = 1
        counts = (step if hop.reverse else step.T) @ counts
    if self_loops and hops[0].source == hops[-1].destination:
        counts.diagonal().clamp_(min=1)
    return (counts if instances else counts.clamp(max=1)).long()


def held(adjacency):
    """[destinations, sources]: the number of edges that each pair has."""
    src, dst = adjacency.edge_index().cpu()
    cells = adjacency.num_dst * adjacency.num_src
    return (dst * adjacency.num_src + src).bincount(minlength=cells).view(adjacency.num_dst, adjacency.num_src)
