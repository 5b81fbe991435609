"""One graph, with the chance that each part of it is kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from scipy import optimize, sparse

from pyro_ib.plots.style import axes, plain
from pyro_ib.utils import checks

MOST_NODES = 1000
SHADES = LinearSegmentedColormap.from_list("kept", ["#d9dde2", "#f3c98b", "#c2410c"])


def plot_subgraph(
    pair: Any,
    graph: Any,
    ax: Axes | None = None,
    *,
    positions: Any = None,
    labels: Sequence[str] | None = None,
) -> Axes:
    """Draw one graph, with the part that a ``SubgraphIB`` needs for its prediction in colour.

    Nodes and edges are shaded by their chance of being kept, from grey at the prior's chance, or less, to
    dark orange at certainty.

    Args:
        pair: A fitted ``SubgraphIB``.
        graph: One ``torch_geometric`` ``Data``, of at most 1,000 nodes.
        ax: The matplotlib axes to draw on; by default those of a new figure.
        positions: Where to put the nodes, [nodes, 2]. By default that is the graph's ``pos`` if it has that
            shape, or else a layout in which distances follow those along the graph.
        labels: A text for each node, such as its element.

    Returns:
        The axes that were drawn on.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> import pyro_ib as ib
        >>> path = torch.tensor([[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]])
        >>> graphs = [Data(torch.tensor([[0.0], [0.0], [0.0], [y]]), path, y=y) for y in [0, 1] * 10]
        >>> pair = ib.SubgraphIB(in_features=1, num_classes=2)
        >>> history = ib.fit(pair, graphs, epochs=15, progress=False)
        >>> ax = ib.plots.plot_subgraph(pair, graphs[1], labels=["C", "C", "C", "N"])
        >>> [text.get_text() for text in ax.texts]
        ['C', 'C', 'C', 'N']
    """
    (graphs,) = pair.inputs_for(graph)
    count, edges = len(graphs.x), graphs.edge_index.numpy()
    if len(graphs) != 1 or count > MOST_NODES:
        raise ValueError(f"give one graph of at most {MOST_NODES:,} nodes, not {len(graphs)} with {count:,}")
    if positions is None and getattr(getattr(graph, "pos", None), "shape", None) == (count, 2):
        positions = graph.pos
    places = (
        _layout(edges, count) if positions is None else checks.tensor("positions", positions).cpu().numpy()
    )
    if places.shape != (count, 2) or (labels is not None and len(labels) != count):
        raise ValueError(f"positions must have shape [{count}, 2], and labels {count} entries")
    nodes, chances = (each.cpu().numpy() for each in pair._chances(graphs))
    ax, scale = axes(ax), Normalize(pair.model.alpha, 1, clip=True)
    widths = 1.5 + 3 * scale(chances).data if len(chances) else 1
    ax.add_collection(
        LineCollection(list(places[edges.T]), array=chances, cmap=SHADES, norm=scale, linewidths=widths)
    )
    dots = ax.scatter(
        places[:, 0],
        places[:, 1],
        s=min(220, 5000 / count),
        c=nodes,
        cmap=SHADES,
        norm=scale,
        zorder=3,
        edgecolors="0.5",
        linewidths=0.5,
    )
    for place, label in zip(places, () if labels is None else labels, strict=False):
        ax.text(place[0], place[1], plain(label), ha="center", va="center", fontsize=7, zorder=4)
    ax.get_figure().colorbar(dots, ax=ax, shrink=0.6, extend="min", label="chance of being kept")  # type: ignore[union-attr]
    ax.set_aspect(1, adjustable="datalim")
    ax.margins(0.08)
    ax.set_axis_off()
    return ax


def _layout(edges: np.ndarray, count: int) -> np.ndarray:
    """Place nodes so that their distances match those along the graph (Kamada and Kawai)."""
    links = sparse.coo_array((np.ones(edges.shape[1]), edges), (count, count))
    wanted = sparse.csgraph.shortest_path(links.toarray(), directed=False, unweighted=True)
    wanted[np.isinf(wanted)] = wanted[np.isfinite(wanted)].max() + 1
    weights = np.maximum(wanted, 1) ** -2 * (wanted > 0)
    squares = wanted**2 - (wanted**2).mean(0)
    sizes, directions = np.linalg.eigh((squares.mean(1, keepdims=True) - squares) / 2)
    start = (directions * sizes.clip(0) ** 0.5)[:, -2:] + 0.1 * np.random.default_rng(0).random((count, 2))

    def stress(flat: np.ndarray) -> tuple[float, np.ndarray]:
        steps = flat.reshape(-1, 1, 2) - flat.reshape(-1, 2)
        lengths = np.sqrt((steps**2).sum(-1) + 1e-9)
        pull = weights * (lengths - wanted)
        return (pull * (lengths - wanted)).sum() / 4, ((pull / lengths)[..., None] * steps).sum(1).ravel()

    return optimize.minimize(
        stress, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 200}
    ).x.reshape(-1, 2)
