"""The memory that a whole-graph training step needs."""

from collections.abc import Mapping

from hetkern.graph.memory import available_bytes, in_bytes
from hetkern.nn.han import HAN
from hetkern.training.world import World


def step_bytes(model: HAN, num_nodes: Mapping[str, int]) -> int:
    """About the peak of a step's activations and gradients, beside the features and the meta-paths.

    For each node and path, a layer holds some eight vectors: the projection, the message and its two sums, and the
    gradients. Semantic attention's hidden layer comes on top.
    """
    options = model.options
    floats = 8 * options.layers * options.heads * options.width + 3 * options.semantic_width // 2
    return sum(2 * (num_nodes[source] + num_nodes[end]) * floats for source, end in model.paths.values())


def check_step_fits(model: HAN, num_nodes: Mapping[str, int], world: World) -> None:
    """A GPU reports that it is full, but Linux kills the process without a word. So refuse what surely cannot fit."""
    needed = step_bytes(model, num_nodes) // world.size
    if world.device.type == "cpu" and needed // 2 > (free := available_bytes(world.device)):
        raise MemoryError(
            f"a step on the whole graph needs about {in_bytes(needed)}, but {in_bytes(free)} is free; "
            "try --fanout 20 to train on sampled batches, or fewer --metapath, --layers or --heads"
        )
