"""`hetkern explain`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hetkern.cli import options
from hetkern.cli.output import print_table, say

if TYPE_CHECKING:
    from hetkern.prediction import Explanation


def explain(
    run: options.RunFolder,
    node: Annotated[str, Argument(metavar="NODE", help="Its id, or its number where its type has no ids.")],
    data: Annotated[
        Path | None,
        Argument(metavar="DATA", help="The graph that it is in. [default: the training data]", show_default=False),
    ] = None,
    kind: Annotated[str | None, Option("--type", metavar="TYPE", help="Its type. [default: the labelled one]")] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many classes and neighbours of each kind to show.")] = 5,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also write all neighbours to a .csv, .tsv or .parquet file.")
    ] = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = None,
    mmap: options.Mmap = False,
) -> None:
    """Show the meta-paths or types, and the neighbours, that carried the weight for one node."""
    from hetkern import prediction
    from hetkern.reports.tables import check_table_path, write_table

    if out:
        check_table_path(out, overwrite)
    found = prediction.explain(run, node, data, kind=kind, device=device, mmap=mmap)
    if out:
        write_table(found.neighbours, out, overwrite)
    _print_prediction(found, top)
    say("")
    print_table(["drew on", "weight", "neighbours"], found.parts.itertuples(index=False))
    for part, rows in found.neighbours.groupby("part", sort=False):
        shown = rows.head(top).dropna(axis="columns").drop(columns=["part", "type"])
        shown = shown.loc[:, (shown != "").any()]
        say("")
        say(f"{part}: the {len(shown)} {'heaviest' if 'weight' in shown else 'most visited'} of {len(rows):,}")
        print_table([rows["type"].iloc[0], *shown.columns[1:]], shown.itertuples(index=False))


def _print_prediction(found: "Explanation", top: int) -> None:
    say(f"{found.kind} {found.id}" + (f" ({found.split})" if found.split else ""))
    if found.probabilities:
        say(f"predicted: {found.predicted or 'no class'}" + (f"; label: {found.label}" if found.label else ""))
        say("")
        print_table(["class", "probability"], itertools.islice(found.probabilities.items(), top))
