"""Graphs as plain values, so that a test can compare them with `==`."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def plain(graph):
    return {
        "num_nodes": list(graph.num_nodes.items()),
        "edges": [(relation, edges.tolist()) for relation, edges in graph.edges.items()],
        "x": {kind: (x.layout, x.dtype, x.to_dense().tolist()) for kind, x in graph.x.items()},
        "y": {kind: y.tolist() for kind, y in graph.y.items()},
        "splits": [(name, [part.tolist() for part in split]) for name, split in graph.splits.items()],
        "ids": {kind: ids.tolist() for kind, ids in graph.ids.items()},
        "classes": graph.classes,
        "encoders": graph.encoders,
    }


def named_edges(graph, relation):
    src, name, dst = relation.split("/")
    sources, destinations = graph.node_names(src), graph.node_names(dst)
    return {(sources[i], destinations[j]) for i, j in graph.edges[src, name, dst].T.tolist()}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
