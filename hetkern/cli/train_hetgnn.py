"""`hetkern train hetgnn`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from hetkern.cli import options


class Loss(StrEnum):
    walks = "walks"
    labels = "labels"


DEFAULT_EPOCHS = {Loss.walks: 10, Loss.labels: 200}


def train_hetgnn(
    data: options.Data = None,
    loss: Annotated[Loss, Option(help="Learn from walks, as the paper does, or from the labels.")] = Loss.walks,
    target: options.Target = None,
    split: options.Split = None,
    hold_out: Annotated[
        list[str] | None, Option(metavar="RELATION", help="Keep a tenth of its edges out, and score link prediction.")
    ] = None,
    seed: options.Seed = 0,
    epochs: Annotated[
        int | None, Option(metavar="N", help="The most epochs to train. [default: 10 on walks, 200 on labels]")
    ] = None,
    dropout: options.Dropout = 0.0,
    lr: options.LearningRate = 0.001,
    weight_decay: options.WeightDecay = 0.001,
    patience: options.Patience = 20,
    dim: Annotated[int, Option(metavar="N", help="The width of the embeddings.")] = 128,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", help="[default: up to 200 triples for each pair of types, or 1024 labelled nodes]"),
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="In an epoch on walks. [default: a triple for each node, at least 10]")
    ] = None,
    neighbours: Annotated[
        int | None, Option(metavar="N", help="The most neighbours of each type. [default: 10, or 3 of a rare type]")
    ] = None,
    walks: Annotated[
        int | None, Option(metavar="N", help="DeepWalk's walks from each node. [default: 10, fewer on large graphs]")
    ] = None,
    host_features: Annotated[bool, Option("--host-features", help="Keep the content out of GPU memory.")] = False,
    device: options.Device = None,
    cuda_graphs: options.CudaGraphs = True,
    mmap: options.Mmap = False,
    out: options.Out = None,
    pictures: options.Pictures = True,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    checkpoint_seconds: options.CheckpointSeconds = 30.0,
) -> None:
    """Train HetGNN, and score its embeddings beside the walk vectors that it starts from."""
    from hetkern import HeteroGraph
    from hetkern.cli.output import say
    from hetkern.cli.training import run_training
    from hetkern.data.academic import is_academic, read_tasks
    from hetkern.training.hetgnn import HetGNNOptions, HetGNNTask
    from hetkern.training.task import Settings
    from hetkern.training.world import World

    epochs = DEFAULT_EPOCHS[loss] if epochs is None else epochs
    settings = Settings(epochs, lr, weight_decay, patience, seed, cuda_graphs, checkpoint_seconds)
    chosen = HetGNNOptions(
        loss.value, target, split, dim, dropout, batch_size, steps, neighbours, walks, tuple(hold_out or ())
    )
    academic = read_tasks(data) if data and is_academic(data) else None

    def task(graph: HeteroGraph, world: World) -> HetGNNTask:
        if world.rank == 0:
            say(f"sampling neighbours and training DeepWalk for {sum(graph.num_nodes.values()):,} nodes")
        return HetGNNTask(graph, world, chosen, seed, host_features=host_features, academic=academic)

    advice = "Try --host-features or --mmap, or a smaller --batch-size, --neighbours or --dim."
    flags = {"overwrite": overwrite, "resume": resume, "mmap": mmap, "pictures": pictures}
    run_training("hetgnn", task, data, out, settings, device=device, advice=advice, **flags)
