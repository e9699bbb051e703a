"""Made-up runs of any size, whose classes are clusters that a linear classifier mostly tells apart."""

import torch

from hetkern import HeteroGraph
from hetkern.training.run import Run


def made_up_run(nodes, names, multi_label=False, width=64):
    centres, rows = torch.randn(len(names), width), torch.arange(nodes)
    y = torch.multinomial(1 / torch.arange(1.0, len(names) + 1), nodes, replacement=True)
    z, bias = torch.randn(nodes, width).mul_(2.5).add_(centres[y]), -centres.square().sum(1) / 2
    if multi_label:
        y = torch.nn.functional.one_hot(y, len(names)) | (torch.rand(nodes, len(names)) < 0.3 / len(names))
    splits = {"thirds": [rows[nth::3] for nth in range(3)]}
    graph = HeteroGraph({"paper": nodes}, {}, y={"paper": y}, splits=splits, classes={"paper": names})
    history = [{"epoch": n, "loss": 1 / n, "val_loss": 1.5 / n, "val_accuracy": 1 - 1 / n} for n in range(1, 201)]
    paths = {f"paper-{name}-paper": 2.0**-nth for nth, name in enumerate(names[:6], 1)}
    metrics = {"semantic_weights": paths, "training": {"kept_epoch": 180}}
    config, weights = (
        {"model": {"target": "paper"}, "split": "thirds"},
        {"classifier.weight": centres, "classifier.bias": bias},
    )
    return Run("han", config, {}, None, graph, weights, {"paper": z}, {}, history, metrics)
