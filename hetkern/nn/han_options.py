"""The settings of HAN."""

from dataclasses import dataclass
from typing import Any, Literal

from hetkern.ops.attention import DropoutBy
from hetkern.ops.checks import check_probability
from hetkern.ops.plain.semantic_attention import ACTIVATIONS

MAX_LAYERS, MAX_EMBEDDING_WIDTH = 1000, 2**16
_CHOICES = {
    "activation": tuple(ACTIVATIONS),
    "dropout_by": ("edge", "source"),
    "node_attention": ("learned", "uniform"),
    "semantic_attention": ("mean", "node", "uniform"),
}


@dataclass(frozen=True)
class HANOptions:
    """The defaults are the paper's settings.

    Attributes:
        layers: the number of layers.
        heads, width: the attention heads, and the width of each. Embeddings are heads * width wide.
        semantic_width: the hidden width of semantic attention.
        dropout: on each layer's input, with a mask for each meta-path, and on the attention weights.
        input_dropout: replaces `dropout` on the inputs.
        dropout_by: attention weights are dropped by "edge", or by "source", which is faster on dense meta-paths.
        negative_slope: of the LeakyReLU in the attention scores.
        activation: "elu", "relu" or "none".
        shared_projection: one projection for each node type, in place of one for each type and meta-path.
        projection_bias: a bias in the projection.
        bias: a bias for each meta-path, before the activation.
        node_attention: "learned", or "uniform" to weigh all neighbours alike.
        semantic_attention: weights from the "mean" score of all nodes, from each "node"'s own, or "uniform".
        self_loops: whether `HAN.prepare` makes each node its own neighbour, exactly once.
    """

    layers: int = 1
    heads: int = 8
    width: int = 8
    semantic_width: int = 128
    dropout: float = 0.6
    input_dropout: float | None = None
    dropout_by: DropoutBy = "edge"
    negative_slope: float = 0.2
    activation: Literal["elu", "relu", "none"] = "elu"
    shared_projection: bool = False
    projection_bias: bool = False
    bias: bool = True
    node_attention: Literal["learned", "uniform"] = "learned"
    semantic_attention: Literal["mean", "node", "uniform"] = "mean"
    self_loops: bool = True

    def __post_init__(self) -> None:
        for name in "layers", "heads", "width", "semantic_width":
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if self.layers > MAX_LAYERS:
            raise ValueError(f"layers must be at most {MAX_LAYERS:,}, got {self.layers:,}")
        if (hidden := self.heads * self.width) > MAX_EMBEDDING_WIDTH:
            raise ValueError(f"heads * width must be at most {MAX_EMBEDDING_WIDTH:,}, got {hidden:,}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
        check_probability("dropout", self.dropout)
        check_probability("input_dropout", self.input_dropout or 0.0)


def pyg_form(heads: int = 8, width: int = 8) -> dict[str, Any]:
    """The options with which a layer computes what PyG's `HANConv` does."""
    return {
        "heads": heads,
        "width": width,
        "semantic_width": heads * width,
        "input_dropout": 0.0,
        "activation": "relu",
        "shared_projection": True,
        "projection_bias": True,
        "bias": False,
    }
