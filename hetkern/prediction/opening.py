"""From the arguments that users give to a run and a model on a graph."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from hetkern.data import load, synthetic
from hetkern.data.formats import fitted_otherwise
from hetkern.graph.hetero import HeteroGraph
from hetkern.prediction.applied import Applied, Report
from hetkern.prediction.han import AppliedHAN
from hetkern.prediction.hetgnn import AppliedHetGNN
from hetkern.training.folder import CHECKPOINT
from hetkern.training.run import MANIFEST, Run, load_run
from hetkern.training.world import choose_device

RunLike = Run | str | PathLike[str]
DataLike = HeteroGraph | str | PathLike[str] | None
_MODELS: dict[str, type[AppliedHAN | AppliedHetGNN]] = {"han": AppliedHAN, "hetgnn": AppliedHetGNN}


def open_run(run: RunLike) -> Run:
    if isinstance(run, Run):
        return run
    if (Path(run) / CHECKPOINT).exists() and not (Path(run) / MANIFEST).exists():
        raise FileNotFoundError(f"the run in {run} has not finished; if it was stopped, train with --resume")
    return load_run(run)


def check_embedded(run: Run, kinds: Iterable[str]) -> None:
    for kind in kinds:
        if kind not in run.embeddings:
            raise ValueError(f"the run embeds the node types {list(run.embeddings)}, not {kind!r}")


def apply(run: Run, data: DataLike, device: str | None, mmap: bool = False, report: Report = None) -> Applied:
    """The run's model on `data`, or else on the data that it was trained on."""
    chosen, encoders = choose_device(device), run.nodes.encoders
    if run.model not in _MODELS:
        raise ValueError(f"the run must be of {' or '.join(_MODELS)}, got one of {run.model}")
    if data is None and run.data is not None and not Path(run.data).exists():
        raise FileNotFoundError(f"the run's data is no longer at {run.data}; give its new place as DATA")
    data = run.data if data is None else data
    if not isinstance(data, HeteroGraph):
        data = synthetic.academic() if data is None else load(data, encoders, mmap)
    if fitted_otherwise(data, encoders):
        raise ValueError("the graph's features were fitted to other data; read it with encoders=run.nodes.encoders")
    return _MODELS[run.model](run, data.to("cpu"), chosen, report)
