"""The classes of a graph's nodes: those that a run predicts, and those that are known."""

import numpy as np
import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph
from hetkern.training.matching import known_rows, why_unmatched
from hetkern.training.run import Run

SETS = ("train", "val", "test", "new", "")
_NEW, _NO_SET = SETS.index("new"), SETS.index("")


class Classes:
    """A labelled run's view of the nodes of its target type in a graph.

    Attributes:
        kind, names: the node type, and the run's classes.
        y: each node's label in the run's numbering: the graph's, or failing that the one that it had in training.
        sets: for each node, its place in `SETS`: its set in the run's split, or else whether it is new.
        absent: how many nodes of training the graph lacks.
    """

    def __init__(self, run: Run, graph: HeteroGraph) -> None:
        if (labels := run.labels) is None:
            raise ValueError("the run was trained without labels, so it has no classes; embed gives its embeddings")
        self.kind, self.names = labels.target, run.nodes.class_names(labels.target)
        if not graph.num_nodes.get(self.kind):
            raise ValueError(f"the run classifies nodes of type {self.kind!r}, but the graph has none")
        if why_unmatched(run.nodes, graph, self.kind):
            known = torch.full((graph.num_nodes[self.kind],), -1)
        else:
            known = known_rows(run.nodes, graph, self.kind)
        self.absent = len(labels.y) - int((known >= 0).sum())
        sets = torch.full((len(labels.y),), _NO_SET)
        for nth, rows in enumerate(labels.split):
            sets[rows] = nth
        self.sets, self.y = sets[known], labels.y[known]
        self.sets[known < 0], self.y[known < 0] = _NEW, -1
        if graph is not run.nodes and self.kind in graph.y:
            self._take_labels(graph)

    @property
    def multi_label(self) -> bool:
        return self.y.dim() == 2

    def labelled(self) -> Tensor:
        return (self.y[:, 0] if self.multi_label else self.y) >= 0

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def spelt(self, y: Tensor) -> np.ndarray:
        """Labels by name: several joined by "|", and none as ""."""
        if not self.multi_label:
            return np.array([*self.names, ""], dtype=object)[y.numpy()]
        chosen, names = (y > 0).numpy(), np.array(self.names, dtype=object)
        packed = np.packbits(chosen, axis=1)
        _, first, which = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        return np.array(["|".join(names[row]) for row in chosen[first]], dtype=object)[which]

    def _take_labels(self, graph: HeteroGraph) -> None:
        """Classes are matched by name, and those that the run does not know are left out."""
        y, number = graph.y[self.kind], {name: nth for nth, name in enumerate(self.names)}
        if y.dim() != self.y.dim():
            return
        places = torch.tensor([number.get(name, -1) for name in graph.class_names(self.kind)], dtype=torch.int64)
        rows = graph.labelled(self.kind).nonzero().flatten()
        if self.multi_label:
            self.y[rows] = 0
            self.y[rows[:, None], places[places >= 0]] = y[rows][:, places >= 0]
        else:
            self.y[rows] = places[y[rows]]
