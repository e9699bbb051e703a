"""Made-up graphs: a small one to learn on, and a large one to time. A seed gives one graph on every device."""

import numpy as np
import torch

from hetkern.graph.hetero import HeteroGraph

AREAS = ["databases", "language", "systems", "vision"]


def academic(seed: int = 0) -> HeteroGraph:
    """The built-in graph: 2,400 papers in four research areas, their 1,600 authors, and 24 venues.

    Papers and authors have noisy features, and venues none. Most authors and venues keep to one area, so a paper's
    neighbours say more about its area than its own features do.
    """
    rng = np.random.default_rng(seed)
    papers, authors, venues, width = 2400, 1600, 24, 64
    area = rng.permutation(papers) % len(AREAS)

    def partners(paper: np.ndarray, count: int, loyalty: float) -> np.ndarray:
        """For each paper one of `count` nodes, of which node i keeps to area i % 4."""
        chosen = np.where(rng.random(len(paper)) < loyalty, area[paper], rng.integers(len(AREAS), size=len(paper)))
        return _skewed(rng, len(paper), count // len(AREAS), 0.6) * len(AREAS) + chosen

    def features(of: np.ndarray) -> np.ndarray:
        return rng.normal(0, 0.16, (len(AREAS), width))[of] + rng.normal(size=(len(of), width))

    paper = np.arange(papers)
    written = paper.repeat(rng.integers(2, 5, papers))
    return HeteroGraph(
        {"paper": papers, "author": authors, "venue": venues},
        {
            ("author", "writes", "paper"): np.stack([partners(written, authors, 0.8), written]),
            ("paper", "published_in", "venue"): np.stack([paper, partners(paper, venues, 0.7)]),
        },
        x={"paper": features(area), "author": features(np.arange(authors) % len(AREAS))},
        y={"paper": area},
        splits={"random": np.split(rng.permutation(papers), [480, 960])},
        classes={"paper": AREAS},
    )


def mag_like(
    scale: float = 1.0, device: torch.device | str = "cpu", features: bool = True, classes: int = 8, seed: int = 0
) -> HeteroGraph:
    """A random graph with `scale` times the node and edge counts of ogbn-mag, less a few repeated pairs.

    Degrees are log-normal and ids have no locality. The 349 venues are not scaled. A paper's class follows from its
    venue and shows faintly in its 128 features, which `features=False` leaves out.
    """
    if not 0 < scale <= 100:
        raise ValueError(f"scale must be above 0 and at most 100, got {scale}")
    rng = np.random.default_rng(seed)
    full = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
    counts = {kind: max(1, round(count * scale)) for kind, count in full.items()} | {"venue": 349}
    papers = counts["paper"]
    edges = {}
    for (src, name, dst), total, src_sigma, dst_sigma in [
        (("author", "writes", "paper"), 7_145_660, 0.6, 0.5),
        (("paper", "cites", "paper"), 5_416_271, 0.8, 1.2),
        (("paper", "has_topic", "field"), 7_505_078, 0.1, 2.0),
        (("author", "affiliated_with", "institution"), 1_043_998, 0.3, 1.8),
    ]:
        total = round(total * scale)
        sources = _skewed_sorted(rng, total, counts[src], src_sigma)
        edges[src, name, dst] = np.stack([sources, _skewed(rng, total, counts[dst], dst_sigma)])
    venue = _skewed(rng, papers, counts["venue"], 1.2)
    edges["paper", "published_in", "venue"] = np.stack([np.arange(papers), venue])
    y = torch.from_numpy(venue % classes).long()
    split = np.split(rng.permutation(papers), [round(papers * 0.854944), round(papers * 0.943048)])
    x = {}
    if features:
        x["paper"] = torch.randn(papers, 128, generator=torch.Generator().manual_seed(seed))
        x["paper"][torch.arange(papers), y % 128] += 2
    on_device = {relation: torch.from_numpy(pairs).to(device) for relation, pairs in edges.items()}
    return HeteroGraph(counts, on_device, x=x, y={"paper": y}, splits={"random": split})


def _skewed_sorted(rng: np.random.Generator, count: int, nodes: int, sigma: float) -> np.ndarray:
    """`count` node ids whose frequencies are log-normal, in rising order."""
    weight = rng.lognormal(0, sigma, nodes)
    return np.arange(nodes, dtype=np.int32).repeat(rng.multinomial(count, weight / weight.sum()))


def _skewed(rng: np.random.Generator, count: int, nodes: int, sigma: float) -> np.ndarray:
    return rng.permutation(_skewed_sorted(rng, count, nodes, sigma))
