"""A finished run of either model, applied to a graph and read under the user's own names."""

from hetkern.prediction.explanation import Explanation, explain
from hetkern.prediction.tables import Predictions, embed, predict

__all__ = ["Explanation", "Predictions", "embed", "explain", "predict"]
