"""Options that several commands have. Each command gives its own defaults."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    Path | None,
    Argument(
        metavar="DATA",
        help="A graph: .npz, .toml, or an HGB or OGB folder. [default: a built-in graph]",
        show_default=False,
    ),
]
Mmap = Annotated[bool, Option("--mmap", help="Leave the features of an uncompressed .npz on disk.")]
Target = Annotated[str | None, Option(metavar="TYPE", help="The node type to classify. [default: the labelled one]")]
Split = Annotated[str | None, Option(metavar="NAME", help="The train, validation and test sets. [default: the first]")]
Seed = Annotated[int, Option(metavar="N", help="Decides the weights, dropout and sampling.")]
Epochs = Annotated[int, Option(metavar="N", help="The most epochs to train.")]
Patience = Annotated[int, Option(metavar="N", help="Stop after N epochs without a best validation score.")]
Dropout = Annotated[float, Option(metavar="P", help="The share dropped in training.")]
LearningRate = Annotated[float, Option("--lr", metavar="RATE", help="Adam's learning rate.")]
WeightDecay = Annotated[float, Option(metavar="RATE", help="Adam's weight decay.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]
CudaGraphs = Annotated[bool, Option(help="Replay steps from CUDA graphs where shapes allow.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run's folder. [default: a new one under runs/]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run in --out.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out, with the same options.")]
CheckpointSeconds = Annotated[float, Option(metavar="SECONDS", help="The time between checkpoints.")]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="The folder that `hetkern train` saved.")]
OverwriteFile = Annotated[bool, Option("--overwrite", help="Replace the file --out if it exists.")]
Pictures = Annotated[bool, Option(help="Draw the curves, weights, confusion matrix and embeddings.")]
