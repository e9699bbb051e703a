"""HAN's rule for stopping early."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class EarlyStopping:
    """Patience starts again when validation loss or accuracy is at its best.

    Weights are kept when both are at their best, as in the paper's code, and also when both are as good as the kept
    weights' own. Without that, one stray record of accuracy can hold on to barely trained weights for the whole run.
    """

    best_loss: float = math.inf
    best_accuracy: float = -math.inf
    kept_loss: float = math.inf
    kept_accuracy: float = -math.inf
    waited: int = 0
    kept_epoch: int = 0  # counted from 1; 0 while no weights are kept

    def keeps(self, epoch: int, scores: Mapping[str, float]) -> bool:
        """Records an epoch's validation scores, and tells whether its weights are the ones to keep."""
        at_best = []
        loss, accuracy = scores.get("loss", math.inf), scores.get("accuracy", -math.inf)
        if "loss" in scores:
            at_best.append(loss <= self.best_loss)
        if "accuracy" in scores:
            at_best.append(accuracy >= self.best_accuracy)
        if not at_best:
            return False
        self.best_loss, self.best_accuracy = min(self.best_loss, loss), max(self.best_accuracy, accuracy)
        self.waited = 0 if any(at_best) else self.waited + 1
        keep = loss <= self.kept_loss and accuracy >= self.kept_accuracy
        if keep:
            self.kept_epoch, self.kept_loss, self.kept_accuracy = epoch, loss, accuracy
        return keep
