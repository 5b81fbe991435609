"""One graph or molecule, with the probability that each part is kept, or with each node's contribution."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap, Normalize
from matplotlib.image import imread
from numpy.typing import ArrayLike
from scipy import optimize, sparse

from pyro_ib.methods.subgraph import SubgraphIB
from pyro_ib.plots.style import axes, plain
from pyro_ib.utils import checks

MOST_NODES = 1000
KEPT_COLOURS = LinearSegmentedColormap.from_list("kept", ["#d9dde2", "#f3c98b", "#c2410c"])
SIGNED_COLOURS = LinearSegmentedColormap.from_list("signed", ["#4f93d8", "#ffffff", "#f08a3c"])


def plot_subgraph(
    pair: SubgraphIB,
    graph: Any,
    ax: Axes | None = None,
    *,
    positions: ArrayLike | None = None,
    labels: Sequence[str] | None = None,
    contributions_to: int | None = None,
) -> Axes:
    """Draw one graph, with the part that a ``SubgraphIB`` needs for its prediction in colour.

    Nodes and edges are shaded by their probability of being kept, from grey at the prior's, or less, to dark
    orange at certainty.

    Args:
        pair: A fitted ``SubgraphIB``.
        graph: One ``torch_geometric`` ``Data``, of at most 1,000 nodes.
        ax: The matplotlib axes to draw on; by default those of a new figure.
        positions: Where to put the nodes, [nodes, 2]. By default that is the graph's ``pos`` if it has that
            shape, or else a layout in which distances follow those along the graph.
        labels: A text for each node, such as its element.
        contributions_to: The number of a class or target, which is 0 if there is only one. The nodes then
            show their ``contributions`` to it: orange raises the prediction, and blue lowers it.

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
    count, edge_index = len(graphs.x), graphs.edge_index.numpy()
    if len(graphs) != 1 or count > MOST_NODES:
        raise ValueError(f"give one graph of at most {MOST_NODES:,} nodes, not {len(graphs)} with {count:,}")
    if positions is None and getattr(getattr(graph, "pos", None), "shape", None) == (count, 2):
        positions = graph.pos
    if positions is None:
        positions = _layout(edge_index, count)
    places = checks.tensor("positions", positions).cpu().numpy()
    if places.shape != (count, 2) or (labels is not None and len(labels) != count):
        raise ValueError(f"positions must have shape [{count}, 2], and labels {count} entries")

    kept_scale = Normalize(pair.model.alpha, 1, clip=True)
    scale: Normalize
    if contributions_to is None:
        values = pair.node_probabilities(graphs)
        colours, scale, title = KEPT_COLOURS, kept_scale, "probability of being kept"
    else:
        shares = pair.contributions(graphs).reshape(count, -1)
        if contributions_to not in range(shares.shape[1]):
            raise ValueError(
                f"contributions_to must be from 0 to {shares.shape[1] - 1}, not {contributions_to}"
            )
        values = shares[:, contributions_to]
        colours, scale, title = SIGNED_COLOURS, CenteredNorm(), "contribution to the prediction"

    ax = axes(ax)
    segments = list(places[edge_index.T])
    if contributions_to is None and segments:
        kept = pair.edge_probabilities(graphs).cpu().numpy()
        widths = 1.5 + 3 * kept_scale(kept).data
        ax.add_collection(LineCollection(segments, array=kept, cmap=colours, norm=scale, linewidths=widths))
    else:
        ax.add_collection(LineCollection(segments, colors="0.7"))
    x, y = places.T
    size = min(220, 5000 / count)
    dots = ax.scatter(
        x, y, size, values.cpu().numpy(), cmap=colours, norm=scale, zorder=3, edgecolors="0.5", linewidths=0.5
    )
    for place, label in zip(places, () if labels is None else labels, strict=False):
        ax.text(place[0], place[1], plain(label), ha="center", va="center", fontsize=7, zorder=4)

    extend = "min" if contributions_to is None else "neither"
    ax.figure.colorbar(dots, ax=ax, shrink=0.6, extend=extend, label=title)
    ax.set_aspect(1, adjustable="datalim")
    ax.margins(0.08)
    ax.set_axis_off()
    return ax


def plot_molecule(graph: Any, values: Any, ax: Axes | None = None, *, limit: float | None = None) -> Axes:
    """Draw a molecule with each atom orange where its value is positive, and blue where it is negative.

    Args:
        graph: One of the graphs that ``molecules.from_smiles`` returned.
        values: A number for each of its nodes, such as its ``contributions``.
        ax: The matplotlib axes to draw on; by default those of a new figure, which also gets a colour bar.
        limit: The size that gets the full colour; by default the largest. Give one to compare drawings.

    Returns:
        The axes that were drawn on. Their ``images[0]`` can be given to ``Figure.colorbar``.

    Example:
        >>> import pyro_ib as ib
        >>> (graph,) = ib.molecules.from_smiles(["CCO"])
        >>> ib.plots.plot_molecule(graph, [0.5, 0.1, -1.0]).images[0].get_clim()
        (-1.0, 1.0)
    """
    from pyro_ib.molecules.drawing import bitmap, shaded  # RDKit is optional.

    structure, shades, limit = shaded(graph, values, limit)
    is_alone = ax is None
    ax = axes(ax)
    image = ax.imshow(imread(io.BytesIO(bitmap(structure, shades))), SIGNED_COLOURS, Normalize(-limit, limit))
    ax.set_axis_off()
    if is_alone:
        ax.figure.colorbar(image, ax=ax, shrink=0.6)
    return ax


def _layout(edge_index: np.ndarray, count: int) -> np.ndarray:
    """Place nodes so that their distances match those along the graph (Kamada and Kawai)."""
    adjacency = sparse.coo_array((np.ones(edge_index.shape[1]), edge_index), (count, count))
    wanted = sparse.csgraph.shortest_path(adjacency.toarray(), directed=False, unweighted=True)
    wanted[np.isinf(wanted)] = wanted[np.isfinite(wanted)].max() + 1
    weights = np.maximum(wanted, 1) ** -2 * (wanted > 0)

    # Classical scaling gives the start, and a little noise parts the nodes that it puts in one place.
    squares = wanted**2 - (wanted**2).mean(0)
    variances, directions = np.linalg.eigh((squares.mean(1, keepdims=True) - squares) / 2)
    start = (directions * variances.clip(0) ** 0.5)[:, -2:]
    start = start + 0.1 * np.random.default_rng(0).random((count, 2))

    def stress(flat: np.ndarray) -> tuple[float, np.ndarray]:
        steps = flat.reshape(-1, 1, 2) - flat.reshape(-1, 2)
        lengths = np.sqrt((steps**2).sum(-1) + 1e-9)
        pull = weights * (lengths - wanted)
        gradient = ((pull / lengths)[..., None] * steps).sum(1)
        return (pull * (lengths - wanted)).sum() / 4, gradient.ravel()

    found = optimize.minimize(stress, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 200})
    return found.x.reshape(-1, 2)
