"""The graphs that several benchmarks share. Synthetic ones are a twentieth of their size on the CPU."""

import functools

import torch

import hetkern
from bench.support import DEVICE, ON_GPU, data_path
from hetkern.data import synthetic

SCALE = 1.0 if ON_GPU else 0.05
REAL = {
    "imdb-mam": ("imdb.npz", "movie-actor-movie"),
    "acm-psp": ("acm.npz", "paper-subject-paper"),
    "dblp-apcpa": ("dblp.npz", "author-paper-conference-paper-author"),
    "dblp-aptpa": ("dblp.npz", "author-paper-term-paper-author"),
    "amazon-ubu": ("amazon-book.npz", "user/reviews/book/~reviews/user"),
    "yelp-ubcibu": ("yelp.npz", "user-business-city-business-user"),
    "aminer-pcp": ("aminer-large.npz", "paper-conference-paper"),
}
HAN_PATHS = {
    "imdb": ["movie-actor-movie", "movie-director-movie"],
    "acm": ["paper-author-paper", "paper-subject-paper"],
    "dblp": ["author-paper-author", "author-paper-conference-paper-author", "author-paper-term-paper-author"],
}
SHAPES = [(8, 8), (8, 16), (4, 64), (1, 128), (3, 5)]
RANDOM = {"tiny": (100, 600, 0.0), "skewed": (2_000_000, 40_000_000, 2.0), "thin": (4_000_000, 24_000_000, 0.0)}


@functools.cache
def mag_like(scale):
    return synthetic.mag_like(scale, DEVICE, features=False)


def stored(name):
    """The graph as users get it: meta-paths keep their bicliques."""
    if name in REAL:
        file, path = REAL[name]
        return hetkern.load(data_path(file)).to(DEVICE).metapath(path)
    if name == "mag-like-pap":
        return mag_like(SCALE).metapath("paper-author-paper")
    nodes, edges, sigma = RANDOM[name]
    if name != "tiny":
        nodes, edges = int(SCALE * nodes), int(SCALE * edges)
    pairs = (log_normal_ids(edges, nodes, sigma) * nodes + log_normal_ids(edges, nodes, sigma)).unique()
    return hetkern.Adjacency.from_edge_index(torch.stack([pairs % nodes, pairs // nodes]), (nodes, nodes))


@functools.lru_cache(maxsize=1)
def csr(name):
    """The graph with every edge explicit."""
    return stored(name).expanded()


def typed_graph(types, relations, nodes, edges):
    """PyG's (x_dict, edge_index_dict), at random."""
    kinds = [f"type{number}" for number in range(types)]
    x = {kind: torch.randn(nodes, 64, device=DEVICE) for kind in kinds}
    names = [(kinds[number // types % types], f"r{number}", kinds[number % types]) for number in range(relations)]
    return x, {name: torch.randint(nodes, (2, edges), device=DEVICE) for name in names}


def log_normal_ids(count, nodes, sigma):
    weight = (sigma * torch.randn(nodes, dtype=torch.float64, device=DEVICE)).exp().cumsum(0)
    draws = torch.rand(count, dtype=torch.float64, device=DEVICE) * weight[-1]
    return torch.searchsorted(weight, draws).clamp(max=nodes - 1)
