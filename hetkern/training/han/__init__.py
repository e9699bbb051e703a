"""Training HAN on a whole graph, across ranks or on sampled batches, and applying it in chunks."""

from hetkern.training.han.inference import han_from_run, infer
from hetkern.training.han.plan import Plan
from hetkern.training.han.tasks import han_task

__all__ = ["Plan", "han_from_run", "han_task", "infer"]
