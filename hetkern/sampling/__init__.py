"""Walks, neighbour samplers and mini-batch loaders. A seed gives the same result on every backend."""

from hetkern.sampling.han import HANBatch, HANLoader
from hetkern.sampling.hetgnn import HetGNNBatch, HetGNNLoader, SkipGramLoader
from hetkern.sampling.metapath import Block, MetapathSampler
from hetkern.sampling.restart import restart_neighbours, restart_visits
from hetkern.sampling.table import NeighbourBlock, NeighbourTable
from hetkern.sampling.triples import TripleSampler
from hetkern.sampling.walks import NegativeSampler, WalkGraph, random_walks, window_pairs

__all__ = [
    "Block",
    "HANBatch",
    "HANLoader",
    "HetGNNBatch",
    "HetGNNLoader",
    "MetapathSampler",
    "NegativeSampler",
    "NeighbourBlock",
    "NeighbourTable",
    "SkipGramLoader",
    "TripleSampler",
    "WalkGraph",
    "random_walks",
    "restart_neighbours",
    "restart_visits",
    "window_pairs",
]
