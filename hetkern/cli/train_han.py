"""`hetkern train han`."""

from functools import partial
from typing import Annotated

from typer import Option

from hetkern.cli import options

_METAPATH = (
    "Such as paper-author-paper, or with relations named, paper/~writes/author/writes/paper, where ~ walks one "
    "backwards. Repeat for several. [default: those that the graph makes plain]"
)
_FANOUT = "Train on sampled batches, with at most N neighbours on each path. Give it once, or once for each layer."


def train_han(
    data: options.Data = None,
    metapath: Annotated[list[str] | None, Option(metavar="PATH", help=_METAPATH)] = None,
    target: options.Target = None,
    split: options.Split = None,
    seed: options.Seed = 0,
    epochs: options.Epochs = 200,
    patience: options.Patience = 100,
    lr: options.LearningRate = 0.005,
    weight_decay: options.WeightDecay = 0.001,
    dropout: options.Dropout = 0.6,
    dropout_by: Annotated[
        str, Option(metavar="edge|source", help="What attention dropout draws for; source is faster on dense paths.")
    ] = "edge",
    layers: Annotated[int, Option(metavar="N", help="The number of layers.")] = 1,
    heads: Annotated[int, Option(metavar="N", help="The number of attention heads.")] = 8,
    width: Annotated[int, Option(metavar="N", help="The width of each head.")] = 8,
    node_attention: Annotated[str, Option(metavar="learned|uniform", help="How neighbours are weighed.")] = "learned",
    semantic_attention: Annotated[str, Option(metavar="mean|node|uniform", help="How paths are weighed.")] = "mean",
    self_loops: Annotated[bool, Option(help="Make each node its own neighbour.")] = True,
    instances: Annotated[bool, Option("--instances", help="Count every instance of a path as an edge.")] = False,
    fanout: Annotated[list[int] | None, Option(metavar="N", help=_FANOUT)] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Nodes in a sampled batch. [default: 4096]")] = None,
    inference: Annotated[
        str, Option(metavar="exact|sampled", help="The neighbours that a sampled run's final embeddings see.")
    ] = "exact",
    backend: Annotated[
        str | None, Option(metavar="NAME", help="triton, cuda, cpu or torch. [default: fastest]")
    ] = None,
    device: options.Device = None,
    cuda_graphs: options.CudaGraphs = True,
    mmap: options.Mmap = False,
    out: options.Out = None,
    pictures: options.Pictures = True,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    checkpoint_seconds: options.CheckpointSeconds = 30.0,
) -> None:
    """Train HAN to classify the nodes of one type. The defaults are the paper's settings."""
    from hetkern.cli.training import run_training
    from hetkern.training.han import Plan, han_task
    from hetkern.training.task import Settings

    model = {
        "layers": layers,
        "heads": heads,
        "width": width,
        "dropout": dropout,
        "dropout_by": dropout_by,
        "node_attention": node_attention,
        "semantic_attention": semantic_attention,
        "self_loops": self_loops,
    }
    plan = Plan(metapath or (), target, split, model, instances, fanout or (), batch_size, inference, backend)
    settings = Settings(epochs, lr, weight_decay, patience, seed, cuda_graphs, checkpoint_seconds)
    if fanout:
        advice = "Try a smaller --batch-size or --fanout, fewer --layers or --heads, --mmap, or ranks with torchrun."
    else:
        advice = "Try --fanout 20 to train on sampled batches, fewer --metapath or --heads, or ranks with torchrun."
    make_task = partial(han_task, plan=plan)
    run_training(
        "han",
        make_task,
        data,
        out,
        settings,
        device=device,
        overwrite=overwrite,
        resume=resume,
        advice=advice,
        mmap=mmap,
        pictures=pictures,
    )
