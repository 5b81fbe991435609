"""A Graph IB's rates, layer by layer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from pyro_ib.core.sites import Site, Sites
from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.plan import Plan
from pyro_ib.information.bounds import (
    Bounds,
    Figure,
    divergence,
    mean_and_error,
)
from pyro_ib.information.brackets import bracketed

UNIT = "nats per node"
Term = tuple[str, int]
"""A rate's name and a layer's number."""


@dataclass(frozen=True, repr=False)
class GraphBounds(Bounds):
    """The ``Bounds`` of a Graph IB, with each layer's part of the rate.

    ``rate`` sums ``aib_layers`` and ``xib_layers``. ``layers`` has every layer's AIB and XIB, counted or not.
    """

    layers: pd.DataFrame

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.layers.round(3)}"


def graph_bounds(
    plan: Plan, graph: Graph, runs: Iterable[tuple[Sites, Sites]], relevance: Figure | None, seed: int
) -> GraphBounds:
    """Average over ``runs``, each of which holds the sites of the model and of the guide for one draw."""
    sums: dict[Term, Tensor] = defaultdict(lambda: torch.zeros(graph.nodes, device="cpu"))
    draws = 0
    for model, guide in runs:
        draws += 1
        for name, site in guide.items():
            rate, layer = name.split("_")[:2]
            sums[rate, int(layer)] = sums[rate, int(layer)] + _node_rates(site, model[name]).cpu()
    rates = {term: total / draws for term, total in sums.items()}

    counted = [(rate, layer) for rate, layer in rates if layer in plan.layers_of(rate)]
    rows = [(*term, *mean_and_error(values), term in counted) for term, values in rates.items()]
    layers = pd.DataFrame(rows, columns=["term", "layer", "rate", "standard_error", "counted"])
    total = sum((rates[term] for term in counted), torch.zeros(graph.nodes, device="cpu"))
    value, error = mean_and_error(total)
    if plan.bounds_information:
        figure = Figure("I(D;Z) given the candidates", value, "upper bound", error, unit=UNIT)
    else:
        figure = Figure("AIB + XIB", value, "penalty", error, unit=UNIT)

    found = GraphBounds(figure, relevance, layers.set_index(["term", "layer"]))
    if not plan.xib_layers or graph.nodes < 2:
        return found
    code = guide[plan.code_sites(plan.last_code_layer)[0]]["fn"]
    return bracketed(found, code.mean, code.stddev, seed, "I(what enters a node's last code; Z_X)")


def _node_rates(site: Site, prior: Site) -> Tensor:
    if isinstance(site["fn"], Neighbors):
        return site["fn"].divergence_by_item(prior["fn"])
    return divergence(site["fn"], prior["fn"], site["value"])
