"""`hetkern bench`: the kernels' speed on a user's own graph and device."""

import importlib
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from hetkern.cli import options
from hetkern.cli.output import print_table, say

if TYPE_CHECKING:
    from hetkern.benchmark.own_graph import Result

COLUMNS = ["workload", "edges", "contender", "ms", "peak MiB", "time over hetkern's"]


def bench(
    data: options.Data = None,
    metapath: Annotated[
        list[str] | None, Option(metavar="PATH", help="May be repeated. [default: those that training would take]")
    ] = None,
    heads: Annotated[int, Option(metavar="N", min=1, help="Attention heads.")] = 8,
    width: Annotated[int, Option(metavar="N", min=1, help="The width of each head.")] = 8,
    dtype: Annotated[Literal["float32", "float16", "bfloat16"], Option(help="Of the features.")] = "float32",
    dropout: options.Dropout = 0.0,
    compile_pyg: Annotated[bool, Option("--compile", help="Also time PyG under torch.compile.")] = False,
    seconds: Annotated[float, Option(metavar="S", min=0.001, max=600, help="The time spent on each contender.")] = 0.3,
    device: options.Device = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where bench.csv and bench.png go.")] = Path("."),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those two files.")] = False,
) -> None:
    """Time both kernels, forward plus backward, beside PyG where it is installed."""
    # The profiler that measures memory would log each start and stop, and a missing GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    import pandas as pd
    import torch

    from hetkern.benchmark.own_graph import Settings, time_kernels
    from hetkern.graph.path import default_metapaths, path_name
    from hetkern.ops.checks import check_probability
    from hetkern.reports.tables import write_table
    from hetkern.reports.timings import draw_timings
    from hetkern.training.job import load_data
    from hetkern.training.world import choose_device, describe_device

    table, chart = out / "bench.csv", out / "bench.png"
    if out.is_file():
        raise NotADirectoryError(f"{out} is a file, and --out must be a folder")
    for file in table, chart:
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists; choose another --out, or --overwrite")
    check_probability("--dropout", dropout)
    graph = load_data(data).to(choose_device(device))
    if not any(edges.shape[1] for edges in graph.edges.values()):
        raise ValueError("the graph has no edges to time the kernels on")
    target = graph.labelled_type or next(iter(graph.edges))[0]
    paths = [path_name(graph, path) for path in metapath or default_metapaths(graph, target)]

    title = f"Forward plus backward on {describe_device(graph.device)}, {heads} heads of {width}, {dtype}"
    say(title)
    results = []
    settings = Settings(heads, width, getattr(torch, dtype), dropout, _pyg_loads(), compile_pyg, seconds)
    for result in time_kernels(graph, paths, settings):
        if result.timings["hetkern"] is None:
            raise MemoryError(f"out of memory on {result.workload}; try fewer --heads or a smaller --width")
        results.append(result)
        say("")
        say(f"{result.workload}: {result.edges:,} edges")
        print_table(
            COLUMNS[2:], [[row[2], "too large" if row[3] is None else row[3], *row[4:]] for row in _rows(result)]
        )

    write_table(pd.DataFrame([row for result in results for row in _rows(result)], columns=COLUMNS), table)
    times = {r.workload: {name: t.wall_ms for name, t in r.timings.items() if t is not None} for r in results}
    draw_timings(times, title, chart)
    say("")
    say(f"Wrote {table} and {chart}")


def _pyg_loads() -> bool:
    warnings.filterwarnings("ignore", "`torch.jit.script` is")  # PyG calls it as it is imported
    try:
        importlib.import_module("hetkern.pyg")
    except ImportError as error:
        if error.name != "torch_geometric":
            say(f"PyG is left out. {error}")
        return False
    return True


def _rows(result: "Result") -> list[list[Any]]:
    ours, rows = result.timings["hetkern"], []
    for name, timing in result.timings.items():
        figures: list[Any] = [None] * 3
        if timing is not None and ours is not None:
            figures = [timing.wall_ms, timing.peak_mib, timing.wall_ms / ours.wall_ms]
        rows.append([result.workload, result.edges, name, *figures])
    return rows
