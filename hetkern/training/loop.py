"""The training loop of every model."""

import dataclasses
import inspect
import math
import operator
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hetkern.training.adam import Adam
from hetkern.training.capture import Captured
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.stopping import EarlyStopping
from hetkern.training.task import Settings, Task
from hetkern.training.world import World

History = list[dict[str, float]]
Progress = Callable[[float, History], None]  # takes the epochs done, with the fraction of this one


class Trainer:
    """Adam on a task's loss, with validation after each epoch and early stopping.

    On one device the host waits for the GPU once an epoch. On several, gradients are averaged by DDP, with each
    rank's batch weighted by its size.

    Attributes:
        history: for each epoch, "epoch" (from 1), "loss", and the validation scores as "val_loss" and so on.
    """

    def __init__(self, task: Task, settings: Settings, world: World) -> None:
        self.task, self.settings, self.world = task, settings, world
        self.history: History = []
        self.stopping = EarlyStopping()
        self._optimizer = Adam(task.model.parameters(), settings.lr, settings.weight_decay)
        self._weights = task.model.state_dict()
        self._kept = {name: weight.clone() for name, weight in self._weights.items()}
        self._steps = self._examples = 0  # so far in this epoch
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        self._loss: nn.Module = _Loss(task, world.device)
        if world.size > 1:
            self._loss = _data_parallel(self._loss)
        capture = settings.cuda_graphs and world.size == 1
        captured = Captured(self._descend, world.device)
        self._captured = captured if capture and task.static else None
        self._validate: Callable[[], dict[str, Tensor]] = task.validate
        if capture and task.static_validation:
            self._validate = Captured(task.validate, world.device, share=captured)

    def fit(self, progress: Progress | None = None, save: Callable[[Checkpoint], None] | None = None) -> None:
        """Trains until the epochs or the patience run out, then puts the kept weights into the model.

        `save` gets a checkpoint now and then, at the end, and before Ctrl-C or SIGTERM raises KeyboardInterrupt,
        whose argument is the signal.
        """
        saved_at = time.monotonic()
        with _deferred_interrupt() as signals:
            while len(self.history) < self.settings.epochs and self.stopping.waited < self.settings.patience:
                for done in self._epoch():
                    if progress:
                        progress(done, self.history)
                    due = time.monotonic() - saved_at >= self.settings.checkpoint_seconds
                    stop, wanted = self.world.tally(len(signals), due)
                    if save and (stop or wanted):
                        save(self.checkpoint())
                        saved_at = time.monotonic()
                    if stop:
                        raise KeyboardInterrupt(*signals)
            if save:
                save(self.checkpoint())
        if any(self.world.tally(len(signals))):
            raise KeyboardInterrupt(*signals)
        self.task.model.eval()
        if self.stopping.kept_epoch:
            torch._foreach_copy_(list(self._weights.values()), list(self._kept.values()))

    def checkpoint(self) -> Checkpoint:
        """All that `restore` needs to go on to the same bits. Its tensors are live. Every rank must call it."""
        own = {"loss_sum": self._loss_sum.cpu(), "random.cpu": torch.get_rng_state()}
        if self.world.device.type == "cuda":
            own["random.cuda"] = torch.cuda.get_rng_state(self.world.device)
        by_rank = {name: self.world.gather(x[None], self.world.size) for name, x in own.items()}
        position = {"history": self.history, "steps": self._steps, "examples": self._examples}
        return Checkpoint({**position, "stopping": dataclasses.asdict(self.stopping)}, self._state() | by_rank)

    def restore(self, checkpoint: Checkpoint) -> None:
        record, tensors = checkpoint
        for name, live in self._state().items():
            if name not in tensors or tensors[name].shape != live.shape:
                raise ValueError(f"the checkpoint is of another model: it has no {name} of shape {list(live.shape)}")
            live.copy_(tensors[name])
        self.history, self._steps, self._examples = record["history"], record["steps"], record["examples"]
        self.stopping = EarlyStopping(**record["stopping"])
        rank, device = self.world.rank, self.world.device
        self._loss_sum.copy_(tensors["loss_sum"][rank])
        torch.set_rng_state(tensors["random.cpu"][rank].clone())
        if device.type == "cuda" and "random.cuda" in tensors:
            torch.cuda.set_rng_state(tensors["random.cuda"][rank].clone(), device)

    def _state(self) -> dict[str, Tensor]:
        parts = {"weights": self._weights, "kept": self._kept, "adam": self._optimizer.tensors()}
        return {f"{part}.{name}": x for part, tensors in parts.items() for name, x in tensors.items()}

    def _epoch(self) -> Iterator[float]:
        """Runs what is left of an epoch, and yields the epochs done wherever a checkpoint can be taken."""
        epoch = len(self.history)
        self.task.model.train()
        batches = self.task.batches(epoch, self._steps)
        count, remaining = operator.length_hint(batches), iter(batches)
        while True:
            batch = next(remaining, None)
            size = 0 if batch is None else self.task.size(batch)
            busy, examples = self.world.tally(batch is not None, size)
            if not busy:
                break
            if self._captured:
                loss = self._captured(batch)
            else:
                loss = self._descend(batch, size * self.world.size / max(examples, 1))
            self._loss_sum.add_(loss, alpha=size)
            self._steps, self._examples = self._steps + 1, self._examples + examples
            yield epoch + self._steps / (max(count, self._steps) + 1)
        self._end_epoch(epoch + 1)
        yield epoch + 1

    def _descend(self, batch: Any, weight: float = 1.0) -> Tensor:
        self._optimizer.zero_grad()
        loss = self._loss(batch)
        (loss if weight == 1 else loss * weight).backward()
        self._optimizer.step()
        return loss.detach()

    def _end_epoch(self, epoch: int) -> None:
        self.task.model.eval()
        with torch.no_grad():
            scores = self._validate()
        loss_sum, *values = torch.stack([self.world.sum(self._loss_sum), *scores.values()]).tolist()
        validation = dict(zip(scores, values, strict=True))
        line = {"loss": loss_sum / max(self._examples, 1)} | {f"val_{k}": value for k, value in validation.items()}
        for name, value in line.items():
            if not math.isfinite(value):
                raise ValueError(f"{name} became {value} in epoch {epoch}; lower the learning rate or scale features")
        if self.stopping.keeps(epoch, validation):
            torch._foreach_copy_(list(self._kept.values()), list(self._weights.values()))
        self.history.append({"epoch": epoch, **line})
        self._steps = self._examples = 0
        self._loss_sum.zero_()


class _Loss(nn.Module):
    """A task's loss as the `forward` that DDP watches.

    A rank that has run out of batches must still take part in the others' step. Its loss is `idle`, a zero that
    touches none of the model's parameters.
    """

    def __init__(self, task: Task, device: torch.device) -> None:
        super().__init__()
        self.task, self.model = task, task.model
        self.idle = nn.Parameter(torch.zeros((), device=device))

    def forward(self, batch: Any) -> Tensor:
        return 0 * self.idle if batch is None else self.task.loss(batch)


def _data_parallel(module: nn.Module) -> nn.Module:
    """DDP that leaves buffers alone at each step. The option's name depends on torch's version."""
    ddp = nn.parallel.DistributedDataParallel
    renamed = "forward_sync_buffers" in inspect.signature(ddp).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return ddp(module, find_unused_parameters=True, **options)


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Only notes the first SIGINT or SIGTERM, in the list that it gives. A second acts as usual."""
    signals: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def defer(number: int, _: object) -> None:
        signals.append(number)
        restore()

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        restore()
