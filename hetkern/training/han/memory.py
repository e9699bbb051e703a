"""The memory that training needs."""

from collections.abc import Sequence

from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.memory import available_bytes, in_bytes
from hetkern.graph.path import PathSpec, resolve
from hetkern.nn.han_options import HANOptions
from hetkern.training.world import World


def step_bytes(graph: HeteroGraph, paths: Sequence[PathSpec], options: HANOptions) -> int:
    """About the peak of a step's activations and gradients, beside the features and the meta-paths.

    For each node and path, a layer holds some eight vectors: the projection, the message and its two sums, and the
    gradients. Semantic attention's hidden layer comes on top.
    """
    floats = 8 * options.layers * options.heads * options.width + 3 * options.semantic_width // 2
    ends = ((hops[0].source, hops[-1].destination) for hops in (resolve(graph, path) for path in paths))
    return sum(2 * (graph.num_nodes[source] + graph.num_nodes[end]) * floats for source, end in ends)


def check_step_fits(graph: HeteroGraph, paths: Sequence[PathSpec], options: HANOptions, world: World) -> None:
    """A GPU reports that it is full, but Linux kills the process without a word. So refuse what surely cannot fit."""
    needed = step_bytes(graph, paths, options) // world.size
    if world.device.type == "cpu" and needed // 2 > (free := available_bytes(world.device)):
        raise MemoryError(
            f"a step on the whole graph needs about {in_bytes(needed)}, but {in_bytes(free)} is free; "
            "try --fanout 20 to train on sampled batches, or fewer --metapath, --layers or --heads"
        )


def check_weights_fit(
    graph: HeteroGraph, paths: Sequence[PathSpec], target: str, options: HANOptions, world: World
) -> None:
    """Counts only the target type's projections, so it refuses what surely cannot fit, before any is initialised."""
    hidden = options.heads * options.width
    features = graph.x[target].shape[1] if target in graph.x else hidden
    copies = 1 if options.shared_projection else sum(resolve(graph, path)[-1].destination == target for path in paths)
    # Each float32 weight has a gradient and Adam's two moments.
    needed = 16 * copies * hidden * (features + (options.layers - 1) * hidden)
    if needed > (free := available_bytes(world.device)):
        raise MemoryError(
            f"training the weights needs at least {in_bytes(needed)}, but {in_bytes(free)} is free; "
            "try fewer --layers or --heads, or a smaller --width"
        )
