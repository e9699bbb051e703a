"""The dense ops around attention, at the usual width and at the widest that their kernels take."""

import torch

from hetkern.graph.sparse_features import SparseFeatures
from hetkern.kernels import classifier_loss, path_scores, project, semantic_attention
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.scoring import Scoring, draw_seed


def both_ways(module, *arguments):
    op = module.__name__.rpartition(".")[2]
    outputs, kept = getattr(module, f"{op}_fwd")(*arguments)
    getattr(module, f"{op}_bwd")(outputs, kept, [True] * len(arguments), *arguments)


def launch():
    mask = Scoring(0.0, 0.6, draw_seed("cpu"), None, None)
    sparse = SparseFeatures(torch.ones(200, 128))
    for heads, width, classes in (8, 64, 349), (4, 256, 40):
        z, weight, bias = torch.ones(200, width), torch.ones(2, 128, width), torch.ones(2, width)
        project.sum_bags(sparse, weight, bias, mask, by_node=True)
        project.sum_bags(sparse, torch.ones(2, 200, width), None, mask, by_node=False)
        both_ways(project, torch.ones(200, 128), weight, bias, mask, torch.float32)
        att = bias.view(2, heads, -1)
        both_ways(path_scores, z.view(200, heads, -1), att, att, Wiring((200,), (0, 0), (0, 0), (200, 200)))
        scorer = weight[0], torch.ones(128), torch.ones(128)
        both_ways(semantic_attention, z, bias, None, *scorer, (Group(2, 100),), "elu")
        labels = torch.zeros(200, dtype=torch.int64)
        both_ways(classifier_loss, z, torch.ones(classes, width), torch.ones(classes), labels, True)
