"""What both forms of GIB do once built: predict, weigh edges, measure their rates, export draws."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Categorical, Normal

from pyro_ib.core.findings import NOTHING, Finding
from pyro_ib.core.passes import CHAINS, NoSiteError, Pass, Variable
from pyro_ib.core.sites import Sites, base, known, traced
from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.evidence import KINDS
from pyro_ib.graphs.sampling import CandidateSampler
from pyro_ib.information.bounds import (
    Bounds,
    Figure,
    Kind,
    divergence,
    frequency_surprise,
    gaussian_surprise,
    mean_and_error,
    relevance,
)
from pyro_ib.information.brackets import bracketed
from pyro_ib.methods.graph_training import FANOUT, AtMeans, GraphTraining
from pyro_ib.utils import checks

UNIT = "nats per node"
Fanout = Sequence[int | None] | None


@dataclass(frozen=True, repr=False)
class GraphBounds(Bounds):
    """``rate`` sums the layers in S_A and S_X. ``layers`` has every layer's AIB and XIB, counted or not."""

    layers: pd.DataFrame

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.layers.round(3)}"


class GraphPair(GraphTraining):
    """``model`` and ``guide`` take one ``torch_geometric`` ``Data``, which need not be the one trained on."""

    def predict(
        self,
        data: Any,
        draws: int | None = None,
        *,
        batch_size: int | None = None,
        fanout: Fanout = None,
        seed: int = 0,
    ) -> Tensor:
        """Predict the target of every node.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            draws: How many draws of the neighbours and codes to average over. By default there is one pass
                through their means, which has no noise.
            batch_size: For a large graph, how many nodes to predict at a time, from a sample of their
                surroundings. By default the whole graph is taken at once.
            fanout: With ``batch_size``, how far the sample reaches. A node of the batch keeps all its
                neighbours, the first number is how many each of those keeps, and so on outwards. By default
                it is ``(5,)``.
            seed: Decides the draws and the samples.

        Returns:
            Class probabilities, [nodes, classes], or the predictive means of a regression.
        """

        def chances(graph: Graph) -> Tensor:
            if draws is None:
                return _expected(self._at_means(graph)[0]["y"])
            runs = (_expected(self._run(graph)[0]["y"]) for _ in range(checks.count("draws", draws)))
            return sum(runs, torch.zeros((), device="cpu")) / draws

        return self._for_nodes(chances, data, batch_size, fanout, seed)

    def encode(self, data: Any, *, batch_size: int | None = None, fanout: Fanout = None) -> Tensor:
        """Return each node's code as a point, to plot or to use as features.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            batch_size: For a large graph, how many nodes to encode at a time, from a sample of their
                surroundings. By default the whole graph is taken at once.
            fanout: With ``batch_size``, how far the sample reaches. A node of the batch keeps all its
                neighbours, the first number is how many each of those keeps, and so on outwards. By default
                it is ``(5,)``.

        Returns:
            The means of the last code, with those of a node's neighbours mixed in. There is a row for each
            node, in which the heads lie end to end.
        """
        self._code_sites()
        return self._for_nodes(self._embedding, data, batch_size, fanout, 0)

    def _embedding(self, graph: Graph) -> Tensor:
        sites = self._at_means(graph)[1]
        return self.model.plan.joined([sites[name]["value"] for name in self._code_sites()])

    def _summary(self, whole: Graph) -> Any:
        """Return what the guide must know of a whole graph to predict a part of it."""

    def posterior(self, data: Any) -> TorchDistribution:
        """Return the distribution of each node's last Gaussian code, with all earlier draws at their means.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.

        Returns:
            A Pyro distribution with batch shape [nodes]. For ``GIB.paper`` it is that of the first hop's
            branch.
        """
        name = self._code_sites()[0]
        with self.evaluating():
            return self._at_means(self._graph(data))[1][name]["fn"]

    def _code_sites(self) -> list[str]:
        if not self.model.plan.xib:
            raise NoSiteError("this pair has no code to return, because xib_layers is empty")
        return self.model.plan.code_sites(self.model.plan.encoded)

    def _for_nodes(
        self, compute: Callable[[Graph], Tensor], data: Any, batch_size: int | None, fanout: Fanout, seed: int
    ) -> Tensor:
        with self.evaluating(seed):
            if batch_size is None:
                checks.unused("without a batch_size", fanout=fanout is not None)
                return compute(self._graph(data))
            whole = self.model.plan.prepare.unlabelled(data, torch.empty(0, dtype=self.dtype, device="cpu"))
            sampler = CandidateSampler(whole, FANOUT if fanout is None else fanout)
            parts = (sampler.around(nodes, nodes).to(self.device) for nodes in sampler.ranges(batch_size))
            summary = self._summary(whole)
            return torch.cat([compute(replace(part, summary=summary))[part.counted] for part in parts])

    def edge_probabilities(self, data: Any, layer: int | None = None) -> Tensor:
        """Return how far each edge is trusted, as the chance that its target draws its source.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            layer: One layer, numbered from 1. By default the chances are averaged over the layers.

        Returns:
            Probabilities, [edges], in the order of ``data.edge_index`` and averaged over the heads.
        """
        graph = self._graph(data)
        return self._by_edge(graph, self._inclusion(graph, layer)[0])

    def doubted_edges(self, data: Any, count: int | None = 20) -> pd.DataFrame:
        """List the edges that are trusted least, which are the first to inspect for mistakes.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            count: How many edges to list; ``None`` for all. Self-loops are left out.

        Returns:
            A table of ``source``, ``target`` and ``probability``, least likely first, indexed by each edge's
            place in ``data.edge_index``.
        """
        source, target = reading.edge_list(data, reading.node_count(data))
        chances = self.edge_probabilities(data).cpu().numpy()
        table = pd.DataFrame({"source": source, "target": target, "probability": chances}).rename_axis("edge")
        table = table[source != target].sort_values("probability", kind="stable")
        return table if count is None else table.head(checks.count("count", count))

    def neighborhood(self, data: Any, node: int, layer: int | None = None) -> pd.DataFrame:
        """List the nodes that one node may listen to, with the chance that it draws each.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            node: The node's number.
            layer: One layer, numbered from 1. By default the chances are averaged over the layers.

        Returns:
            A table of ``source``, ``hop``, ``kind`` and ``probability``, likeliest first. The kind says why
            the source is a candidate, and is ``"self"``, ``"edge"``, ``"similar"`` or ``"far"``.
        """
        graph = self._graph(data)
        node = checks.count("node", node.item() if isinstance(node, Tensor) else node, least=0)
        if node >= graph.nodes:
            raise ValueError(
                f"there is no node {node}: the graph's nodes are numbered 0 to {graph.nodes - 1}"
            )
        rows = []
        for number, (hop, chances) in enumerate(
            zip(graph.hops, self._inclusion(graph, layer), strict=True), 1
        ):
            own = (part[hop.row == node].tolist() for part in (hop.column, hop.kind, chances))
            rows += [(source, number, KINDS[kind], chance) for source, kind, chance in zip(*own, strict=True)]
        table = pd.DataFrame(rows, columns=["source", "hop", "kind", "probability"])
        return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)

    def bounds(  # type: ignore[override]
        self, data: Any, nodes: Any = None, draws: int = 32, *, seed: int = 0
    ) -> GraphBounds:
        """Measure how much the network keeps of the graph, and how much it says about the labels.

        The first is the *rate*, an upper bound on the information kept, given each node's set of candidates.
        It is only a penalty if the draws are soft, or if ``aib_layers`` and ``xib_layers`` leave a path to
        the output unpaid. The second is the *relevance*, a lower bound on I(Z;Y), or for a regression an
        estimate. Standard errors treat the nodes as independent.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            nodes: The labelled nodes on which to measure the relevance, as a mask or a list. It holds for new
                nodes if these were not trained on. Without them only the rate is measured, which is always
                over all nodes.
            draws: How many draws of the neighbours and codes to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A ``Bounds`` in nats per node, with a table ``layers`` of each layer's part of the rate.
        """
        plan, graph, draws = self.model.plan, self._graph(data), checks.count("draws", draws)
        labelled: Any = replace(graph, y=None) if nodes is None else self.held_out(data, nodes)[0]  # type: ignore[index]
        if nodes is not None and not self.labelled(labelled):
            raise ValueError("none of those nodes has a label; leave nodes out to get the rate alone")
        rates: dict[tuple[str, int], Any] = {}
        log_p: Any = 0.0
        with self.evaluating(seed):
            for _ in range(draws):
                model, guide = traced(self.model, self.guide, labelled)
                log_p = log_p + model["y"]["fn"].log_prob(model["y"]["value"]) / draws
                for name, site in guide.items():
                    key = (name[:3], int(name.split("_")[1]))
                    rates[key] = rates.get(key, 0.0) + _node_rates(site, model[name]) / draws
        counted = {(term, layer): layer in getattr(plan, term) for term, layer in rates}
        rows = [(*key, *mean_and_error(rate), counted[key]) for key, rate in rates.items()]
        layers = pd.DataFrame(rows, columns=["term", "layer", "rate", "standard_error", "counted"])
        total = sum(
            (rates[key].cpu() for key in rates if counted[key]), torch.zeros(graph.nodes, device="cpu")
        )
        value, error = mean_and_error(total)
        kind: Kind = "upper bound" if plan.bounds_information else "penalty"
        quantity = "I(D;Z) given the candidates" if plan.bounds_information else "AIB + XIB"
        kept = None
        if nodes is not None and (whole := known(model["y"]).reshape(graph.nodes, -1).all(-1)).any():
            y, real = labelled.y[whole], isinstance(base(model["y"]["fn"]), Normal)
            kept = relevance(
                log_p[whole], (gaussian_surprise if real else frequency_surprise)(y), not real, None, UNIT
            )
        found = GraphBounds(
            Figure(quantity, value, kind, error, unit=UNIT), kept, layers.set_index(["term", "layer"])
        )
        if not plan.xib or graph.nodes < 2:
            return found
        code = guide[self._code_sites()[0]]["fn"]
        return bracketed(found, code.mean, code.stddev, seed, "I(what enters a node's last code; Z_X)")

    def _graph(self, data: Any) -> Graph:
        data = data[0] if isinstance(data, tuple) else data
        if isinstance(data, Graph):
            return data
        return self.model.plan.prepare.unlabelled(data, next(self.parameters()))

    def _run(self, graph: Graph) -> tuple[Sites, Sites]:
        """Return the model's sites and the guide's, with ``y`` left to be drawn."""
        return traced(self.model, self.guide, replace(graph, y=None))

    def _at_means(self, graph: Graph) -> tuple[Sites, Sites]:
        with AtMeans():
            return self._run(graph)

    def _inclusion(self, graph: Graph, layer: int | None) -> list[Tensor]:
        """Return, for each hop, the chance that each candidate is drawn."""
        plan = self.model.plan
        if layer is not None and layer not in range(1, plan.depth + 1):
            raise ValueError(f"layer must be from 1 to {plan.depth}, not {layer!r}")
        with self.evaluating():
            sites = self._at_means(graph)[1]
        names = [plan.neighbor_sites(number) for number in ([layer] if layer else range(1, plan.depth + 1))]
        return [
            torch.stack([sites[name]["fn"].inclusion.mean(0) for name in hop]).mean(0)
            for hop in zip(*names, strict=True)
        ]

    def _by_edge(self, graph: Graph, chances: Tensor) -> Tensor:
        """Return the first hop's values in the order of ``edge_index``."""
        # A self-loop that is no candidate is always kept, or never.
        others = chances.new_tensor([0.0, self.model.plan.prepare.with_evidence])
        return torch.cat([chances, others])[graph.places]

    def measure(self, data: Any) -> Bounds:
        if getattr(data, "val_mask", None) is None:
            raise ValueError("the graph needs a val_mask, the labelled nodes on which models are compared")
        return self.bounds(data, data.val_mask)

    def findings(self, graph: Graph) -> Iterator[Finding]:
        model, guide = self._at_means(graph)
        laws = [(site["fn"], model[name]["fn"]) for name, site in guide.items() if name.startswith("aib")]
        nats = torch.stack([q.divergence_by_item(r).mean() / len(q.probs) for q, r in laws]).mean().item()
        # On a sound graph there is nothing to doubt, so the prior is a fault only under a large β.
        if nats < NOTHING and self.beta.get("aib", self.beta.get("total", 0)) > 0.1:
            message = (
                f"The neighbour posterior is stuck at its prior, {nats:.3f} nats a node from it, "
                "so it ranks no edges."
            )
            yield Finding("neighbours", nats, message, "Lower the beta of 'aib'.")
        else:
            yield Finding(
                "neighbours", nats, f"A draw of neighbours is {nats:.2f} nats a node from its prior."
            )

    def variables(self, run: Pass) -> Iterator[Variable]:
        plan, graph = self.model.plan, run.inputs[0]
        for dim, hop in zip(plan.candidate_dims, graph.hops, strict=True):
            for name, values in {"target": hop.row, "source": hop.column, "kind": hop.kind}.items():
                yield Variable("constant_data", dim.replace("candidate", name), (dim,), values)
        drawn = [
            run.guide[plan.neighbor_sites(n + 1)[0]]["value"].clamp(max=1).mean(0) for n in range(plan.depth)
        ]
        yield Variable(
            CHAINS, "edge_drawn", ("draw", "edge"), self._by_edge(graph, torch.stack(drawn).mean(0))[None]
        )


def _expected(site: Any) -> Tensor:
    law = base(site["fn"])
    return law.probs if isinstance(law, Categorical) else law.mean


def _node_rates(site: Any, prior: Any) -> Tensor:
    law = site["fn"]
    return (
        law.divergence_by_item(prior["fn"])
        if isinstance(law, Neighbors)
        else divergence(law, prior["fn"], site["value"])
    )
