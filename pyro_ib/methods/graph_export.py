"""A GIB's sites, by node and by the user's edges."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.plan import Plan
from pyro_ib.guides.gib import GIBGuide
from pyro_ib.inference.traces import Site, traced
from pyro_ib.information.bounds import divergence
from pyro_ib.models.gib import GIBModel
from pyro_ib.pair import CHAINS, Variable


def graph_variables(decoder: GIBModel, encoder: GIBGuide, graph: Graph, draws: int) -> Iterator[Variable]:
    """Yield the draws of one pass at a time."""
    lists = (
        ["candidate"] if len(graph.hops) == 1 else [f"candidate_hop{t + 1}" for t in range(len(graph.hops))]
    )
    for dim, hop in zip(lists, graph.hops, strict=True):
        for name, values in {"target": hop.row, "source": hop.column, "kind": hop.kind}.items():
            yield Variable("constant_data", dim.replace("candidate", name), (dim,), values, dim)
    plan = decoder.plan
    dims: dict[str, tuple[str, ...]] = {
        name: ("draw", "node", "code_head", "latent") for n in plan.xib for name in plan.code_sites(n)
    }
    for number in range(1, plan.depth + 1):
        for name, dim in zip(plan.neighbor_sites(number), lists, strict=True):
            dims[name] = ("draw", f"head_{number}", dim)
    y = torch.zeros(0) if graph.y is None else graph.y
    known = (y >= 0).nonzero()[:, 0]
    total = torch.zeros(())
    for _ in range(draws):
        model, guide = traced(decoder, encoder, replace(graph, y=None))
        for name, site in guide.items():
            whole = isinstance(site["fn"], Neighbors) and plan.sampling.temperature is None
            for group, value in (("posterior", site["value"]), ("prior", model[name]["fn"].sample())):
                yield Variable(group, name, dims[name], (value.short() if whole else value)[None], "draw")
        yield Variable("posterior_predictive", "y", ("draw", "node"), model["y"]["value"][None], "draw")
        blind = decoder(replace(graph, y=None))
        yield Variable("prior_predictive", "y", ("draw", "node"), blind[None], "draw")
        yield Variable(CHAINS, "probability", ("draw", "node", "class"), model["y"]["fn"].probs[None], "draw")
        rates = torch.stack([node_rates(site, model[name]) for name, site in guide.items()]).sum(0)
        total = total + rates
        yield Variable(CHAINS, "rate", ("draw", "node"), rates[None], "draw")
        drawn = [
            guide[plan.neighbor_sites(n + 1)[0]]["value"].clamp(max=1).mean(0) for n in range(plan.depth)
        ]
        edges = by_edge(plan, graph, torch.stack(drawn).mean(0))
        yield Variable(CHAINS, "edge_drawn", ("draw", "edge"), edges[None], "draw")
        if len(known):
            fit = model["y"]["fn"].logits[known, y[known]].double()
            yield Variable("log_likelihood", "y", ("draw", "node"), fit[None], "draw")
    yield Variable("constant_data", "rate", ("node",), total / draws, "node")
    if len(known):
        yield Variable("observed_data", "y", ("node",), y[known], "node")
        for group in ("log_likelihood", "observed_data"):
            yield Variable(group, "node", ("node",), known, "node")


def by_edge(plan: Plan, graph: Graph, chances: Tensor) -> Tensor:
    """Return the first hop's values in the order of ``edge_index``."""
    # Only a self-loop can be no candidate; it is then always kept, or never.
    loop = chances.new_full([1], float(plan.prepare.with_evidence))
    return torch.cat([chances, loop])[graph.places]


def node_rates(site: Site, prior: Site) -> Tensor:
    law = site["fn"]
    if isinstance(law, Neighbors):
        return law.sets.row_sums(law.divergences(prior["fn"]).sum(0))
    return divergence(law, prior["fn"], site["value"])
