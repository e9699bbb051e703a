"""A finished run, and its files."""

import csv
import dataclasses
import json
import zlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.nn.functional import linear

from hetkern.data import load
from hetkern.data.files import reading
from hetkern.graph.hetero import HeteroGraph
from hetkern.training.checkpoint import on_host
from hetkern.training.labels import Labels, choose_labels

VERSION = 1
FORMAT = "hetkern-run"
MANIFEST = "run.json"
_TENSORS = ("weights", "embeddings", "extras")
_ENTRIES = ("model", "config", "settings", "data")
_PARTS = ("nodes.npz", *(f"{name}.safetensors" for name in _TENSORS))  # the files that predictions rest on
FILES = ("metrics.json", "history.csv", *_PARTS)
PICTURES = CURVES, WEIGHTS, CONFUSION, MAP = "curves.png", "weights.png", "confusion.png", "embeddings.png"


@dataclass
class Run:
    """Everything needed to build a trained model again and apply it to new data.

    Attributes:
        model: "han" or "hetgnn".
        config: the model's own options, such as its meta-paths.
        settings: the loop's options.
        data: the absolute path of the training data; None for the built-in graph.
        nodes: the training graph without edges and features: its ids, class names, encoders, labels and splits.
        weights: the model's `state_dict`.
        embeddings: [nodes, width] by node type.
        extras: what else the model needs on new data, such as walk vectors.
        history: the loss and validation scores of each epoch.
    """

    model: str
    config: dict[str, Any]
    settings: dict[str, Any]
    data: str | None
    nodes: HeteroGraph
    weights: dict[str, Tensor]
    embeddings: dict[str, Tensor]
    extras: dict[str, Tensor]
    history: list[dict[str, float]]
    metrics: dict[str, Any]

    @property
    def labels(self) -> Labels | None:
        """The type, labels and split that the classifier learned from. None for a run without one."""
        target = (self.config["model"] if self.model == "han" else self.config).get("target")
        return None if target is None else choose_labels(self.nodes, target, self.config["split"])

    def classify(self, embeddings: Tensor) -> Tensor:
        """The logits [nodes, classes] of embeddings of the labelled type."""
        return linear(embeddings, *(self.weights[f"classifier.{name}"].to(embeddings) for name in ("weight", "bias")))

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes `FILES`, and returns the rest as entries for the manifest."""
        (folder / "metrics.json").write_text(json_text(self.metrics), encoding="utf-8")
        with open(folder / "history.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(self.history[0]))
            writer.writeheader()
            writer.writerows(self.history)
        for name in _TENSORS:
            if tensors := getattr(self, name):  # not by `save_file`, whose files only their owner can read
                (folder / f"{name}.safetensors").write_bytes(safetensors.torch.save(on_host(tensors)))
        self.nodes.save(folder / "nodes.npz")
        checksums = {name: _checksum(folder / name) for name in _PARTS if (folder / name).exists()}
        return {key: getattr(self, key) for key in _ENTRIES} | {"checksums": checksums}


def load_run(folder: str | PathLike[str]) -> Run:
    """The run that `hetkern train` left in a folder, on the CPU. No code from the folder is run."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    if manifest is None:
        raise FileNotFoundError(f"{folder} holds no finished run: it has no {MANIFEST} written by hetkern train")
    if manifest["version"] != VERSION:
        raise ValueError(f"{folder} has format version {manifest['version']}; upgrade hetkern, which reads {VERSION}")
    if "model" not in manifest:
        raise ValueError(f"the run in {folder} was stopped while it saved its results; train with --resume")
    try:
        for name in _PARTS:
            if name in manifest["files"] and _checksum(folder / name) != manifest["checksums"][name]:
                raise ValueError(f"the run in {folder} is damaged: {name} has changed, or is from another run")
        with (
            reading(f"the run in {folder} is damaged: history.csv"),
            open(folder / "history.csv", newline="", encoding="utf-8-sig") as file,
        ):
            history = [{name: json.loads(value) for name, value in row.items()} for row in csv.DictReader(file)]
        files = {name: folder / f"{name}.safetensors" for name in _TENSORS}
        tensors: dict[str, Any] = {
            name: safetensors.torch.load_file(file) if file.name in manifest["files"] else {}
            for name, file in files.items()
        }
        return Run(
            **{key: manifest[key] for key in _ENTRIES},
            nodes=load(folder / "nodes.npz"),
            **tensors,
            history=history,
            metrics=json.loads((folder / "metrics.json").read_bytes()),
        )
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"the run in {folder} is damaged ({type(error).__name__}: {error})") from error


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None where there is none, or the file of that name is some other program's."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    ours = isinstance(manifest, dict) and manifest.get("format") == FORMAT and "version" in manifest
    return manifest if ours and isinstance(manifest.get("files"), list) else None


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def without_edges_and_features(graph: HeteroGraph) -> HeteroGraph:
    return dataclasses.replace(graph, edges={name: edges[:, :0] for name, edges in graph.edges.items()}, x={})


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
