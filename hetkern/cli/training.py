"""What the `train` commands share: the progress bar, Ctrl-C and the table of results."""

import shlex
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hetkern.cli.errors import memory_advice
from hetkern.cli.output import console, print_table, say
from hetkern.training.folder import CHECKPOINT
from hetkern.training.job import MakeTask, Observer, train
from hetkern.training.loop import History
from hetkern.training.task import Settings

_REPORT_SECONDS = 30


def run_training(
    name: str,
    make_task: MakeTask,
    data: Path | None,
    out: Path | None,
    settings: Settings,
    *,
    device: str | None,
    overwrite: bool,
    resume: bool,
    advice: str,
    mmap: bool = False,
    pictures: bool = True,
) -> None:
    """Trains the model `name` and prints its scores. `advice` names the options that save memory."""
    if out is None and (resume or overwrite):
        raise ValueError("--resume and --overwrite need the run's folder as --out")
    flags = {"overwrite": overwrite, "resume": resume, "numbered": out is None, "mmap": mmap, "pictures": pictures}
    out = out or Path("runs", name if data is None else f"{name}-{data.resolve().stem}")
    bar = _Bar(settings.epochs)
    try:
        with memory_advice(advice):
            run = train(make_task, data, out, settings, device=device, observer=bar, **flags)
    except KeyboardInterrupt as interrupt:
        bar.stop()
        if bar.folder and (bar.folder / CHECKPOINT).exists():
            again = f"--out {shlex.quote(str(bar.folder))} --resume" + (" in place of --overwrite" if overwrite else "")
            say(f"interrupted; to go on, repeat the command with {again}", stderr=True)
        raise typer.Exit(128 + next(iter(interrupt.args), signal.SIGINT)) from None
    finally:
        bar.stop()
    if run is not None:
        metrics = {name: value for name, value in run.metrics.items() if name != "loss"}
        say("trained {epochs} epochs in {seconds:.1f} s and kept epoch {kept_epoch}".format(**metrics.pop("training")))
        _print_scores(metrics)
        say(f"saved in {bar.folder}")


class _Bar(Observer):
    """A live bar on a terminal, and in a log a line for each tenth of the epochs."""

    def __init__(self, epochs: int) -> None:
        columns = "epoch", MofNCompleteColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}")
        screen = console(stderr=True)
        self._progress = Progress(*columns, console=screen, disable=not screen.is_terminal)
        self._epochs, self._task = epochs, self._progress.add_task("", total=epochs, start=False)
        self._next_report = 0.0
        self.folder: Path | None = None

    def started(self, folder: Path, facts: dict[str, str]) -> None:
        for name, fact in facts.items():
            say(f"{name}: {fact}")
        self._progress.start_task(self._task)
        self._progress.start()
        self.folder = folder

    def advanced(self, epochs: float, history: History) -> None:
        if epochs > len(history):
            self._progress.update(self._task, completed=epochs)
            return
        scores = "  ".join(f"{name} {value:.4f}" for name, value in history[-1].items() if name != "epoch")
        self._progress.update(self._task, completed=epochs, description=scores)
        if self._progress.disable and epochs % max(self._epochs // 10, 1) == 0:
            say(f"epoch {len(history)}/{self._epochs}  {scores}", stderr=True)

    def reported(self, line: str) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self.stop()
            say(line, stderr=True)

    def stop(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


def _print_scores(metrics: Mapping[str, Any]) -> None:
    rows = [(name, "  ".join(f"{k} {v:.4f}" for k, v in scores.items())) for name, scores in _score_rows(metrics)]
    if rows:
        print_table(["result", "scores"], rows)


def _score_rows(metrics: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, float]]]:
    """Each group of numbers in the nested metrics, under the keys that lead to it."""
    if scores := {name: value for name, value in metrics.items() if isinstance(value, float)}:
        yield path.strip(), scores
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _score_rows(value, f"{path} {name}")
