import torch

from hetkern import HeteroGraph
from hetkern.graph.csr import hop_csr
from hetkern.graph.path import Hop
from hetkern.kernels import cover


def launch():
    graph = HeteroGraph({"node": 3}, {("node", "to", "node"): [[0, 1], [1, 2]]})
    step, ids = hop_csr(graph, Hop("node", "to", "node")), torch.zeros(3, dtype=torch.int32)
    sets = step, ids, cover.packed(step), ids.new_zeros(3, 2)
    cover.cover_count(*sets)
    cover.cover_fill(*sets, ids, step.indptr, ids)
