"""HAN from the paper's formulas, with dense masks and one meta-path at a time."""

import torch
from torch.nn import functional

ACTIVATIONS = {"elu": functional.elu, "relu": functional.relu, "none": lambda x: x}


def reference_layer(layer, x, adjacencies):
    """Each type's embeddings, and each path's semantic weight and attention matrix [destinations, sources, heads]."""
    options, semantic = layer.options, layer.semantic

    def projected(kind, name):
        own = layer.projections[list(layer.touching).index(kind)]
        nth = 0 if options.shared_projection else layer.touching[kind].index(name)
        h = x[kind] @ own.weight[nth] + (own.bias[nth] if options.projection_bias else 0)
        return h.view(len(h), options.heads, options.width)

    z, alphas = {}, {}
    for nth, (name, (source, destination)) in enumerate(layer.paths.items()):
        adjacency = adjacencies[name]
        joined = torch.zeros(adjacency.num_dst, adjacency.num_src, 1, dtype=torch.float64)
        joined[tuple(adjacency.edge_index().flip(0).cpu())] = 1
        h, h_dst = projected(source, name), projected(destination, name)[: adjacency.num_dst]
        e = (h_dst * layer.att_dst[nth]).sum(2)[:, None] + (h * layer.att_src[nth]).sum(2)
        weight = joined * functional.leaky_relu(e, options.negative_slope).exp()
        if options.node_attention == "uniform":
            weight = joined.expand_as(e)
        alphas[name] = weight / weight.sum(1, keepdim=True).where(joined.any(1, keepdim=True), 1.0)
        message = torch.einsum("ijk,jkf->ikf", alphas[name], h).flatten(1)
        z[name] = ACTIVATIONS[options.activation](message + (semantic.bias[nth] if options.bias else 0))

    out, betas = {}, {}
    for kind, names in layer.into.items():
        own = torch.stack([z[name] for name in names])
        scores = own.new_zeros(own.shape[:2])
        if options.semantic_attention != "uniform":
            scores = semantic.hidden(own).tanh() @ semantic.query
        beta = (scores.mean(1, keepdim=True) if options.semantic_attention == "mean" else scores).softmax(0)
        out[kind] = (beta[..., None] * own).sum(0)
        betas |= dict(zip(names, beta.mean(1), strict=True))
    return out, betas, alphas


def reference_han(model, x, adjacencies):
    """The last layer's results. The model and the features are float64, on the CPU."""
    x = x | {kind: vectors.weight for kind, vectors in zip(model.featureless, model.vectors, strict=True)}
    for layer in model.layers:
        out, betas, alphas = reference_layer(layer, x, adjacencies)
        x = x | out
    return out, betas, alphas
