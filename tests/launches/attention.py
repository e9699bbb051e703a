import torch

from hetkern.kernels import attention, biclique_sort
from hetkern.ops.scoring import Scoring, draw_seed
from tests.ops import attention_cases as cases


def both_passes(make, heads, width, dtype=torch.float32, dropout=0.0, terms=False):
    adjacency, _ = make()
    inputs = cases.random_inputs(adjacency, heads, width, dtype)
    term = torch.randn(adjacency.num_edges, heads) if terms else None
    scoring = Scoring(0.2, dropout, draw_seed("cpu") if dropout else None, term, term)
    out, sums = attention.attention_fwd(adjacency.layout, *inputs, scoring, train=True)
    attention.attention_bwd(adjacency.layout, out, *inputs, scoring, sums)


def launch():
    attention.worth_scanning = lambda layout, h: layout.bicliques is not None
    biclique_sort.MOST_COMPARISONS = 0
    both_passes(cases.bicliques, 8, 8)
    both_passes(cases.instances, 8, 8, torch.bfloat16, dropout=0.5)
    both_passes(cases.sparse, 3, 5, torch.float16, terms=True)
