"""One run from start to end: the folder, the data, the loop and the results."""

import dataclasses
import json
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hetkern.data import load, synthetic
from hetkern.graph.hetero import HeteroGraph
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.folder import CHECKPOINT, RunFolder, claim
from hetkern.training.loop import History, Trainer
from hetkern.training.run import Run, without_edges_and_features
from hetkern.training.task import Settings, Task
from hetkern.training.world import World, describe_device, join

MakeTask = Callable[[HeteroGraph, World], Task]
_FEATURES = "features checksum"  # not taken of features that stay on disk, so a run may resume either way


class Observer:
    """Is told how a job goes, on rank 0. This one says nothing."""

    def started(self, folder: Path, facts: dict[str, str]) -> None:
        """Training is about to start."""

    def advanced(self, epochs: float, history: History) -> None:
        """A step or an epoch has ended."""

    def reported(self, line: str) -> None:
        """The task has said how its final evaluation is going."""


def train(
    make_task: MakeTask,
    data: Path | None,
    out: Path,
    settings: Settings,
    *,
    device: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    numbered: bool = False,
    mmap: bool = False,
    pictures: bool = True,
    observer: Observer | None = None,
) -> Run | None:
    """Trains a task on `data` (by default the built-in graph) and saves the run in `out`.

    Under torchrun only rank 0 reads or writes `out`; the others return None. `resume` starts afresh where nothing
    was saved yet. `numbered` takes a new folder, `out` or else `out`-2 and so on. `mmap` leaves the features on disk.
    """
    with join(device) as world, claim(out, overwrite, resume, numbered) if world.rank == 0 else nullcontext() as folder:
        saved = world.broadcast(folder.read_checkpoint() if folder and resume else b"")
        graph = load_data(data, mmap)
        torch.manual_seed(settings.seed)
        task = make_task(graph, world)
        if world.rank:  # the same weights, but other dropout masks
            torch.manual_seed(settings.seed + (world.rank << 20))
        trainer, identity = Trainer(task, settings, world), _identity(task, graph, settings, world, mmap)
        facts = {"device": _describe(world), **task.facts}
        if saved:
            checkpoint = Checkpoint.decode(saved, str(out / CHECKPOINT))
            _check_same(checkpoint.record["identity"], identity)
            trainer.restore(checkpoint)
            if (done := len(trainer.history)) > settings.epochs:
                raise ValueError(f"cannot resume with --epochs {settings.epochs}: the run has already done {done}")
            facts["resuming"] = f"after epoch {done}"

        def save(checkpoint: Checkpoint) -> None:
            if folder:
                folder.save_checkpoint(checkpoint._replace(record={**checkpoint.record, "identity": identity}))

        observer = observer if observer and folder else Observer()
        observer.started(folder.path if folder else out, facts)
        task.report = observer.reported
        start = time.perf_counter()
        trainer.fit(observer.advanced, save)
        seconds = time.perf_counter() - start
        with torch.no_grad():
            metrics, embeddings, extras = task.finish()
        if folder is None:
            return None
        epochs = len(trainer.history)
        course = {"epochs": epochs, "kept_epoch": trainer.stopping.kept_epoch or epochs, "seconds": seconds}
        run = Run(
            model=task.name,
            config=task.config,
            settings=dataclasses.asdict(settings),
            data=None if data is None else str(data.resolve()),
            nodes=without_edges_and_features(graph),
            weights=task.model.state_dict(),
            embeddings=embeddings,
            extras=dict(extras),
            history=trainer.history,
            metrics={**metrics, "loss": trainer.history[-1]["loss"], "training": course | facts},
        )
        folder.save(run)
        if pictures:
            add_pictures(folder, run)
        return run


def load_data(data: Path | None, mmap: bool = False) -> HeteroGraph:
    return synthetic.academic() if data is None else load(data, mmap=mmap)


def add_pictures(folder: RunFolder, run: Run) -> None:
    """The run is saved by now, so a picture that fails for any reason costs only a warning."""
    with _warning_only("the pictures"):
        from hetkern.reports.run_pictures import drawings

        for name, draw in drawings(run).items():
            with _warning_only(name):
                folder.add(name, draw)


@contextmanager
def _warning_only(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.getLogger("hetkern.training").warning("the run is saved, but %s could not be drawn: %r", what, error)


def _describe(world: World) -> str:
    return describe_device(world.device) + (f", {world.size} ranks" if world.size > 1 else "")


def _identity(task: Task, graph: HeteroGraph, settings: Settings, world: World, mmap: bool) -> dict[str, Any]:
    """What may not change when a run resumes, as it reads back from JSON."""
    fixed = {name: getattr(settings, name) for name in ("lr", "weight_decay", "seed")}
    identity = {
        "kind of model": task.name,
        **fixed,
        **task.config,
        "ranks": world.size,
        "data checksum": _checksum(_sampled_data(graph)),
        _FEATURES: None if mmap else _checksum(x for x in graph.x.values() if not x.is_sparse_csr),
    }
    return json.loads(json.dumps(identity))


def _sampled_data(graph: HeteroGraph) -> Iterator[Tensor]:
    """The edges, labels, splits and sparse features, and some rows of the dense ones, which may lie on disk."""
    yield from (*graph.edges.values(), *graph.y.values(), *(ids for split in graph.splits.values() for ids in split))
    for x in graph.x.values():
        if x.is_sparse_csr:
            yield from (x.crow_indices(), x.col_indices(), x.values())
        else:
            yield x[:: 1 + x.numel() // 2**20].float()


def _checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.contiguous().numpy().reshape(-1).data, total)
    return total


def _check_same(saved: dict[str, Any], now: dict[str, Any], within: str = "") -> None:
    for name in {**now, **saved}:
        was, became = saved.get(name), now.get(name)
        if isinstance(was, dict) and isinstance(became, dict):
            _check_same(was, became, f" (in {name})")
        elif was != became and not (name == _FEATURES and None in (was, became)):
            raise ValueError(
                f"cannot resume: {name} was {was} and is now {became}{within}; give the same data and options"
            )
