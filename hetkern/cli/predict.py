"""`hetkern predict` and `hetkern embed`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hetkern.cli import options
from hetkern.cli.errors import memory_advice
from hetkern.cli.output import print_table, say

_Data = Annotated[
    Path | None,
    Argument(metavar="DATA", help="A graph, perhaps with new nodes. [default: the run's nodes]", show_default=False),
]
_Out = Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv or .parquet file.")]
_ADVICE = "Try --device cpu or --mmap."
_report = partial(say, stderr=True)


def predict(
    run: options.RunFolder,
    data: _Data = None,
    out: _Out = Path("predictions.csv"),
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    overwrite: options.OverwriteFile = False,
    device: options.Device = None,
    mmap: options.Mmap = False,
) -> None:
    """Write each node's predicted class to a table."""
    from hetkern import prediction
    from hetkern.reports.tables import check_table_path, write_table

    check_table_path(out, overwrite)
    with memory_advice(_ADVICE):
        table, scores = prediction.predict(
            run, data, probabilities=probabilities, device=device, mmap=mmap, report=_report
        )
    write_table(table, out, overwrite)
    if scores:
        rows = [(name, *own.values()) for name, own in scores.items()]
        print_table(["split", "labelled nodes", "macro F1", "micro F1"], rows)
    if data is None:
        say("these are the nodes as they were in training; give DATA for new rows")
    new = (table["split"] == "new").sum()
    say(f"wrote {len(table):,} predictions to {out}" + (f", {new:,} of them for new nodes" if new else ""))


def embed(
    run: options.RunFolder,
    data: _Data = None,
    out: _Out = Path("embeddings.csv"),
    types: Annotated[
        list[str] | None, Option("--type", metavar="TYPE", help="May be repeated. [default: all that the run embeds]")
    ] = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = None,
    mmap: options.Mmap = False,
) -> None:
    """Write each node's embedding to a table."""
    from hetkern import prediction
    from hetkern.reports.tables import check_table_path, write_table

    check_table_path(out, overwrite)
    with memory_advice(_ADVICE):
        table = prediction.embed(run, data, types=types or (), device=device, mmap=mmap, report=_report)
    write_table(table, out, overwrite)
    say(f"wrote {len(table):,} embeddings of width {table.shape[1] - 2} to {out}")
