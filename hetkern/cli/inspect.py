"""`hetkern inspect`: what a graph holds, and how large its meta-paths are."""

import itertools
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hetkern.cli import options
from hetkern.cli.output import say

if TYPE_CHECKING:
    from hetkern.graph.hetero import HeteroGraph

MOST_CANDIDATES = 40
_ROW = "{:>17}  {:>12}  {:>11}  {}"


def inspect(
    data: options.Data = None,
    target: Annotated[
        str | None, Option(metavar="TYPE", help="List this type's meta-paths. [default: the labelled one, or all]")
    ] = None,
    metapath: Annotated[list[str] | None, Option(metavar="PATH", help="List this meta-path. May be repeated.")] = None,
    instances: Annotated[bool, Option("--instances", help="Count path instances, not distinct pairs.")] = False,
) -> None:
    """List a graph's types and relations, and its meta-paths with their sizes."""
    from hetkern.data import load, synthetic
    from hetkern.graph.path import candidate_metapaths, default_metapaths, path_name

    graph = synthetic.academic() if data is None else load(data)
    target = target or graph.labelled_type
    defaults = [] if target is None else default_metapaths(graph, target)
    if metapath:
        names, more = [path_name(graph, path) for path in metapath], False
    else:
        kinds = graph.num_nodes if target is None else [target]
        candidates = itertools.chain.from_iterable(candidate_metapaths(graph, kind) for kind in kinds)
        names, more = list(itertools.islice(candidates, MOST_CANDIDATES)), any(candidates)

    for line in repr(graph).splitlines()[1:]:
        say(line.strip())
    say("")
    say(_ROW.format("edges", "in bicliques", "memory", "meta-path") if names else "There are no meta-paths to list.")
    for name in names:
        say(_row(graph, name, instances, is_default=name in defaults))
    if more:
        say(f"These are the first {MOST_CANDIDATES}; choose others with --target or --metapath.")


def _row(graph: "HeteroGraph", name: str, instances: bool, is_default: bool) -> str:
    from hetkern.graph.memory import MetapathTooLargeError, available_bytes, in_bytes, roughly
    from hetkern.graph.metapath import Metapath

    try:
        edges, in_bicliques, nbytes, exact = Metapath(graph, name, instances=instances).footprint()
    except MetapathTooLargeError:
        return _ROW.format("?", "?", "?", f"{name} (too large to measure)")
    notes = {"default": is_default, "estimated": not exact, "too large here": nbytes > available_bytes(graph.device)}
    noted = ", ".join(note for note, holds in notes.items() if holds)
    count = f"{edges:,}" if exact else f"~{roughly(edges)}"
    share = f"{1000 * in_bicliques // max(edges, 1) / 10:.1f}%"
    return _ROW.format(count, share, "~" * (not exact) + in_bytes(nbytes), f"{name} ({noted})" if noted else name)
