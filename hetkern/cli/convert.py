"""`hetkern convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hetkern.cli.output import say


def convert(
    data: Annotated[Path, Argument(help="A graph: .toml, .npz, an HGB folder or archive, or an OGB folder.")],
    out: Annotated[Path, Argument(help="The .npz file to write.")],
    like: Annotated[
        Path | None,
        Option(metavar="RUN", help="Use the vocabularies, scaling and classes of this run or .npz file."),
    ] = None,
    compress: Annotated[bool, Option(help="Without compression, features can be mapped from disk.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Save a graph as one .npz file, which loads quickly."""
    from hetkern.data import load
    from hetkern.training.run import load_run

    if out.suffix.lower() != ".npz":
        raise ValueError(f"OUT must end in .npz, got {out}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; give --overwrite to replace it")
    encoders = None
    if like is not None:
        encoders = (load_run(like).nodes if like.is_dir() else load(like)).encoders
        if not encoders:
            raise ValueError(f"{like} was not read from tables, so nothing was fitted that --like could use")
    graph = load(data, encoders)
    graph.save(out, compress)
    for line in [f"Wrote {out}", *repr(graph).splitlines()[1:]]:
        say(line)
