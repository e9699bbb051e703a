import torch

from hetkern.kernels import metapath_neighbours, walks


def launch():
    ptr, ids = torch.zeros(4, dtype=torch.int64), torch.zeros(4, dtype=torch.int32)
    walks.uniform_walks(ptr, ids, ids, 30, key=1)
    walks.restart_walks(ptr, ids, ids, ids[:3], ids, ids, 100, 1000, 2**31, key=1)
    for visits in (1, 100, 4096):
        walks.most_visited(ids.new_zeros(4, visits), ids, ids, ids.new_zeros(4, 20))
    for hops, fanout, walkers in ((1, 1, 1), (1, 20, 20), (2, 20, 80), (4, 1024, 4096)):
        metapath_neighbours.metapath_neighbours([ptr] * hops, [ids] * hops, ptr, fanout, walkers, hops > 1, key=1)
