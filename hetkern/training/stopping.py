"""HAN's rule for stopping early."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class EarlyStopping:
    """Patience starts again when validation loss or accuracy is at its best. Weights are kept when both are."""

    best_loss: float = math.inf
    best_accuracy: float = -math.inf
    waited: int = 0
    kept_epoch: int = 0  # counted from 1; 0 while no weights are kept

    def keeps(self, epoch: int, scores: Mapping[str, float]) -> bool:
        """Records an epoch's validation scores, and tells whether its weights are the ones to keep."""
        at_best = []
        if "loss" in scores:
            at_best.append(scores["loss"] <= self.best_loss)
            self.best_loss = min(self.best_loss, scores["loss"])
        if "accuracy" in scores:
            at_best.append(scores["accuracy"] >= self.best_accuracy)
            self.best_accuracy = max(self.best_accuracy, scores["accuracy"])
        if not at_best:
            return False
        self.waited = 0 if any(at_best) else self.waited + 1
        if all(at_best):
            self.kept_epoch = epoch
        return all(at_best)
