import torch

from hetkern.kernels.edge_digest import edge_digest_fwd
from hetkern.ops.edge_digest import EdgeList, Ids


def launch():
    ids = Ids(torch.zeros(8, dtype=torch.int64), 1, 0)
    for packed in None, torch.zeros(2, 8, dtype=torch.int32):
        edge_digest_fwd([EdgeList(ids, ids)], torch.zeros(1, 12, dtype=torch.int64), 2**62 + 1, packed)
