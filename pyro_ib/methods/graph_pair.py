"""What every Graph IB does once built: predict nodes, weigh edges, measure its rates, and serve ``fit``."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Normal

from pyro_ib.core.findings import NOTHING, Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, NoSiteError, Pass, Variable
from pyro_ib.core.sites import Site, Sites, base, known, traced
from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import KINDS, Graph
from pyro_ib.graphs.hetero import padded
from pyro_ib.graphs.plan import Plan
from pyro_ib.graphs.sampling import CandidateSampler
from pyro_ib.information.bounds import Bounds
from pyro_ib.information.units import unit_labels
from pyro_ib.methods.graph_bounds import GraphBounds, graph_bounds
from pyro_ib.nn.graph_layers import joined_codes
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

FANOUT = (5,)
LARGE_BETA = 0.1
Fanout = Sequence[int | None] | None


class AtMeans(Messenger):
    """Replaces each draw by its centre: a code by its mean, and neighbours by their probabilities."""

    def _pyro_sample(self, msg: Any) -> None:
        if "rate" in msg["infer"] and msg["value"] is None:
            posterior = msg["fn"]
            msg["value"] = posterior.probs if isinstance(posterior, Neighbors) else posterior.mean


class GraphPair(Pair):
    """A pair whose model and guide take one ``torch_geometric`` ``Data``, and whose items are its nodes.

    The model holds the ``Plan`` of the sites, and observes the nodes' targets at the site ``y``.
    """

    item = "node"

    # What it answers.

    def predict(
        self,
        x: Any,
        draws: int | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        fanout: Fanout = None,
    ) -> Tensor:
        """Predict the target of every node.

        Args:
            x: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            draws: How many draws of the neighbours and codes to average over. By default there is one pass
                through their means, which has no noise.
            seed: Decides the draws and the samples.
            batch_size: For a large graph, how many nodes to predict at a time, from a sample of their
                surroundings. By default the whole graph is taken at once.
            fanout: With ``batch_size``, how far the sample reaches. A node of the batch keeps all its
                neighbours, the first number is how many each of those keeps, and so on outwards. By default
                it is ``(5,)``.

        Returns:
            Class probabilities, [nodes, classes], or the predictive means of a regression.
        """

        def predicted(graph: Graph) -> Tensor:
            return torch.stack([_expected(each) for each in self._likelihoods(graph, draws)]).mean(0)

        return self._for_nodes(predicted, x, batch_size, fanout, seed)

    def as_module(self, draws: int | None = None, *, seed: int = 0) -> nn.Module:
        """Wrap the pair as an ordinary PyG model, for PyG's attacks and explainers.

        Args:
            draws: How many draws of the neighbours and codes to average over. By default there is one pass
                through their means.
            seed: Decides the draws, which are the same at every call.

        Returns:
            A module that shares the pair's weights. Its ``forward(x, edge_index, edge_weight=None)`` gives
            the logs of ``predict``'s probabilities, or a regression's means, and takes ``edge_attr`` and
            ``batch`` too. It is differentiable in ``x`` and ``edge_weight``, and a weight of 0 is no edge.
            That of ``GIB.paper`` takes no ``edge_weight``.
            For a ``HeteroData`` each argument is a dict by type.
        """
        from pyro_ib.methods.gib_module import GIBModule, HeteroGIBModule  # PyG is slow to import.

        kind = GIBModule if self._plan.prepare.layout is None else HeteroGIBModule
        return kind(self, partial(self._differentiable_prediction, draws=draws, seed=seed))

    def encode(self, x: Any, *, batch_size: int | None = None, fanout: Fanout = None) -> Tensor:
        """Return each node's code as a point, to plot or to use as features.

        Args:
            x: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            batch_size: For a large graph, how many nodes to encode at a time, from a sample of their
                surroundings. By default the whole graph is taken at once.
            fanout: With ``batch_size``, how far the sample reaches. A node of the batch keeps all its
                neighbours, the first number is how many each of those keeps, and so on outwards. By default
                it is ``(5,)``.

        Returns:
            The means of the last code, with those of a node's neighbours mixed in. There is a row for each
            node, in which the heads lie end to end.
        """
        self._last_code_sites()
        return self._for_nodes(self._embedding, x, batch_size, fanout, 0)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution of each node's last Gaussian code, with all earlier draws at their means.

        Args:
            x: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.

        Returns:
            A Pyro distribution with batch shape [nodes]. For ``GIB.paper`` it is that of the first hop's
            branch.
        """
        name = self._last_code_sites()[0]
        with self.evaluating():
            _, guide = self._at_means(self._graph(x))
        return guide[name]["fn"]

    def edge_probabilities(self, data: Any, layer: int | None = None) -> Tensor:
        """Return how far each edge is trusted, as the probability that its target draws its source.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            layer: One layer, numbered from 1. By default the probabilities are averaged over the layers.

        Returns:
            Probabilities, [edges], in the order of ``data.edge_index`` and averaged over the heads.
        """
        graph = self._graph(data)
        return graph.by_edge(self._inclusion(graph, layer)[0])

    def doubted_edges(self, data: Any, count: int | None = 20) -> pd.DataFrame:
        """List the edges that are trusted least, which are the first to inspect for mistakes.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            count: How many edges to list; ``None`` for all. Self-loops are left out.

        Returns:
            A table of ``source``, ``target`` and ``probability``, least likely first, indexed by each edge's
            place in ``data.edge_index``.
        """
        data = self._data(data)
        source, target = reading.edge_list(data, reading.node_count(data))
        probability = self.edge_probabilities(data).cpu().numpy()
        table = pd.DataFrame({"source": source, "target": target, "probability": probability})
        table = table[source != target].rename_axis("edge").sort_values("probability", kind="stable")
        return table if count is None else table.head(checks.count("count", count))

    def neighborhood(self, data: Any, node: int, layer: int | None = None) -> pd.DataFrame:
        """List the nodes that one node may listen to, with the probability that it draws each.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            node: The node's number.
            layer: One layer, numbered from 1. By default the probabilities are averaged over the layers.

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
        for index, probabilities in enumerate(self._inclusion(graph, layer)):
            hop = graph.hops[index]
            columns = (part[hop.row == node].tolist() for part in (hop.column, hop.kind, probabilities))
            rows += [(source, index + 1, KINDS[kind], p) for source, kind, p in zip(*columns, strict=True)]
        table = pd.DataFrame(rows, columns=["source", "hop", "kind", "probability"])
        return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = 32,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
        nodes: ArrayLike | None = None,
    ) -> GraphBounds:
        """Measure how much the network keeps of the graph, and how much it says about the labels.

        The first is the *rate*, an upper bound on the information kept, given each node's set of candidates.
        It is only a penalty if the draws are soft, or if ``aib_layers`` and ``xib_layers`` leave a path to
        the output unpaid. The second is the *relevance*, a lower bound on I(Z;Y). Standard errors treat the
        nodes as independent.

        Args:
            x: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            y: Which of the graph's labels the relevance is measured on, as a mask or a list of nodes. On
                nodes of its ``train_mask`` the result is marked as in-sample. Without them only the rate is
                measured, which is always over all nodes.
            draws: How many draws of the neighbours and codes to average over.
            entropy: The entropy H(Y) of a node's target in nats, if you know it.
            seed: Decides the random draws. The global random stream is left alone.
            groups: Refused, since a graph has no rows to group.
            ordered: The same.
            nodes: Another name for ``y``.

        Returns:
            A ``Bounds`` in nats per node, with a table ``layers`` of each layer's part of the rate.
        """
        if nodes is not None and y is not None:
            raise ValueError("nodes is another name for y; give one of them")
        nodes = y if nodes is None else nodes
        graph = replace(self._graph(x), y=None) if nodes is None else self._labelled(x, nodes, self.like)
        if nodes is not None and not self.labelled(graph):
            raise ValueError("none of those nodes has a label; leave nodes out to get the rate alone")
        unit_labels((graph,), groups, ordered)
        draws = checks.count("draws", draws)
        checks.unused("without a target", entropy=nodes is None and entropy is not None)
        relevance = None if nodes is None else Measured(self, (graph,), draws, seed).relevance(entropy)
        with self.evaluating(seed):
            runs = (traced(self.model, self.guide, graph) for _ in range(draws))
            found = graph_bounds(self._plan, graph, runs, relevance, seed)
        return found.as_in_sample() if self._trained_on(x, graph) else found

    def _trained_on(self, data: Any, graph: Graph) -> bool:
        """Whether over a quarter of the graph's labels are those of the user's ``train_mask``."""
        mask = getattr(self._data(data), "train_mask", None)
        if mask is None or graph.y is None or not self.trained:
            return False
        measured = reading.has_target(graph.y).cpu()
        return bool(reading.node_mask("train_mask", mask, graph.nodes).cpu()[measured].float().mean() > 0.25)

    # From a user's data to a prepared graph.

    @property
    def _plan(self) -> Plan:
        return self.model.plan

    def _data(self, data: Any) -> Any:
        """Return the ``Data``, or the prepared graph, that a call was given."""
        return self._plan.prepare.homogeneous(data[0] if isinstance(data, tuple) else data)

    def _graph(self, data: Any) -> Graph:
        data = self._data(data)
        return data if isinstance(data, Graph) else self._plan.prepare.unlabelled(data, self.like)

    def _labelled(self, data: Any, nodes: ArrayLike, like: Tensor, name: str = "nodes") -> Graph:
        """Return the graph with the labels of ``nodes`` alone."""
        data = self._data(data)
        count = reading.node_count(data)
        # Of a HeteroData, a user's mask covers the labelled type, whose nodes come first.
        covered = count if np.shape(nodes)[:1] == (count,) else getattr(data, "labelled_nodes", count)
        mask = padded(reading.node_mask(name, nodes, covered), count)
        with pyro.validation_enabled(True):
            return self._plan.prepare.labelled(data, mask, like)

    def _validation_graph(self, data: Any, like: Tensor) -> Graph | None:
        mask = getattr(self._data(data), "val_mask", None)
        return None if mask is None else self._labelled(data, mask, like, "val_mask")

    @property
    def _like_on_cpu(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu")

    # Running the model and the guide.

    def _predictive_guide(self, graph: Graph) -> Callable[[Graph], None]:
        """Return the guide, with any handlers under which it answers for this graph."""
        return self.guide

    def _at_means(self, graph: Graph) -> tuple[Sites, Sites]:
        """Return the sites of the model and of the guide, with every draw replaced by its mean."""
        guide = self._predictive_guide(graph)
        with AtMeans():
            return traced(self.model, guide, graph)

    def _likelihoods(self, graph: Graph, draws: int | None) -> list[TorchDistribution]:
        """Return p(y | z) at the means, or at each of so many draws."""
        graph = replace(graph, y=None)
        if draws is None:
            return [base(self._at_means(graph)[0]["y"]["fn"])]
        guide = self._predictive_guide(graph)
        runs = (traced(self.model, guide, graph) for _ in range(checks.count("draws", draws)))
        return [base(model["y"]["fn"]) for model, _ in runs]

    def _differentiable_prediction(self, data: Any, draws: int | None, seed: int) -> Tensor:
        data = self._data(data)
        with self.evaluating(seed, gradients=torch.is_grad_enabled()):
            likelihoods = self._likelihoods(self._plan.prepare.differentiable(data, self.like), draws)
        return _of_labelled_type(_log_mixture(likelihoods), data)

    def _embedding(self, graph: Graph) -> Tensor:
        _, guide = self._at_means(graph)
        return joined_codes([guide[name]["value"] for name in self._last_code_sites()])

    def _last_code_sites(self) -> list[str]:
        if not self._plan.xib_layers:
            raise NoSiteError("this pair has no code to return, because xib_layers is empty")
        return self._plan.code_sites(self._plan.last_code_layer)

    def _inclusion(self, graph: Graph, layer: int | None) -> list[Tensor]:
        """Return, for each hop, the probability that each candidate is drawn."""
        plan = self._plan
        if layer is not None and layer not in plan.layers:
            raise ValueError(f"layer must be from 1 to {plan.depth}, not {layer!r}")
        with self.evaluating():
            _, guide = self._at_means(graph)
        by_layer = [plan.neighbor_sites(number) for number in ([layer] if layer else plan.layers)]
        return [
            torch.stack([guide[name]["fn"].inclusion.mean(0) for name in of_hop]).mean(0)
            for of_hop in zip(*by_layer, strict=True)
        ]

    def _for_nodes(
        self, compute: Callable[[Graph], Tensor], data: Any, batch_size: int | None, fanout: Fanout, seed: int
    ) -> Tensor:
        """Compute a row for each node, on the whole graph or on a sample around each batch of nodes."""
        data = self._data(data)
        with self.evaluating(seed):
            if batch_size is None:
                checks.unused("without a batch_size", fanout=fanout is not None)
                return _of_labelled_type(compute(self._graph(data)), data)
            whole = self._plan.prepare.unlabelled(data, self._like_on_cpu)
            sampler = CandidateSampler(self._summarised(whole), FANOUT if fanout is None else fanout)
            parts = (sampler.around(nodes, nodes).to(self.device) for nodes in sampler.ranges(batch_size))
            return _of_labelled_type(torch.cat([compute(part)[part.counted] for part in parts]), data)

    def _summarised(self, whole: Graph) -> Graph:
        """Return a graph with what the guide must know of all of it, to predict a part of it."""
        return whole

    # The hooks of ``fit``.

    def prepare(self, data: Any) -> Inputs:
        """Return a graph's candidates, with its training labels."""
        return (self._plan.prepare(self._data(data), self.like),)

    def labelled(self, *inputs: Any) -> Tensor | int:
        graph: Graph = inputs[0]
        return 0 if graph.y is None else reading.has_target(graph.y).sum()

    def held_out(self, data: Any, nodes: ArrayLike | None = None) -> Inputs | None:
        if nodes is not None:
            return (self._labelled(data, nodes, self.like),)
        graph = self._validation_graph(data, self.like)
        return () if graph is None else (graph,)

    def sampler(self, data: Any, fanout: Fanout, held_out: bool = False) -> CandidateSampler | None:
        if held_out:
            graph = self._validation_graph(data, self._like_on_cpu)
            if graph is None or not self.labelled(graph):
                return None
        else:
            with pyro.validation_enabled(True):
                graph = self._plan.prepare(self._data(data), self._like_on_cpu)
        return CandidateSampler(graph, FANOUT if fanout is None else fanout)

    def scores(self, graph: Graph) -> dict[str, Tensor]:
        target = self._at_means(graph)[0]["y"]
        log_loss = -target["fn"].log_prob(target["value"]).sum() / target["infer"]["per"].clamp(min=1)
        error, _ = _errors(target)
        return {"error": error, "log_loss": log_loss}

    def review(self, row: Mapping[str, float], graph: Graph) -> None:
        target = self._at_means(graph)[0]["y"]
        error, constant_error = _errors(target)
        if not 0 < constant_error <= error:
            return
        numeric = isinstance(base(target["fn"]), Normal)
        advice = "check the features and labels"
        if any(beta > LARGE_BETA for beta in self.beta.values()):
            advice += ", lower beta"
        if not numeric:
            advice += ", or give class_weight='balanced' if a rare class matters"
        warnings.warn(
            f"the fit is no better than always giving the {'mean' if numeric else 'majority class'}: "
            f"its error is {error:.3g} against {constant_error:.3g}; {advice}",
            stacklevel=4,
        )

    # The hooks of ``sweep``, ``diagnose`` and ``to_arviz``.

    def measure(self, data: Any, groups: Tensor | None = None) -> Bounds:
        mask = getattr(self._data(data), "val_mask", None)
        if mask is None:
            raise ValueError("the graph needs a val_mask, the labelled nodes on which models are compared")
        return self.bounds(data, mask, groups=groups)

    def findings(self, graph: Graph) -> Iterator[Finding]:
        model, guide = self._at_means(graph)
        per_head = [
            site["fn"].divergence_by_item(model[name]["fn"]).mean() / len(site["fn"].probs)
            for name, site in guide.items()
            if isinstance(site["fn"], Neighbors)
        ]
        nats = torch.stack(per_head).mean().item()
        # On a sound graph there is nothing to doubt, so the prior is a fault only under a large β.
        if nats < NOTHING and self.beta.get("aib", self.beta.get("total", 0)) > LARGE_BETA:
            message = (
                f"The neighbour posterior is stuck at its prior, {nats:.3f} nats a node from it, "
                "so it ranks no edges."
            )
            yield Finding("neighbours", nats, message, "Lower the beta of 'aib'.")
        else:
            message = f"A draw of neighbours is {nats:.2f} nats a node from its prior."
            yield Finding("neighbours", nats, message)

    def variables(self, run: Pass) -> Iterator[Variable]:
        plan = self._plan
        graph: Graph = run.inputs[0]
        for dim, hop in zip(plan.candidate_dims, graph.hops, strict=True):
            for name, values in {"target": hop.row, "source": hop.column, "kind": hop.kind}.items():
                yield Variable("constant_data", dim.replace("candidate", name), (dim,), values)
        first_hops = [run.guide[plan.neighbor_sites(number)[0]]["value"] for number in plan.layers]
        drawn = torch.stack([counts.clamp(max=1).mean(0) for counts in first_hops]).mean(0)
        yield Variable(CHAINS, "edge_drawn", ("draw", "edge"), graph.by_edge(drawn)[None])


def _of_labelled_type(rows: Tensor, data: Any) -> Tensor:
    """Of a HeteroData's rows keep those of the labelled type, and of any other graph's keep all."""
    return rows[: getattr(data, "labelled_nodes", None)]


def _log_mixture(likelihoods: Sequence[TorchDistribution]) -> Tensor:
    """Return the log of the mean probabilities or, for a numeric target, the mean."""
    if isinstance(likelihoods[0], Normal):
        return torch.stack([each.mean for each in likelihoods]).mean(0)
    logits = torch.stack([each.logits for each in likelihoods])
    log_probs = nn.functional.logsigmoid(logits) if isinstance(likelihoods[0], Bernoulli) else logits
    return log_probs.logsumexp(0) - math.log(len(likelihoods))


def _expected(likelihood: TorchDistribution) -> Tensor:
    return likelihood.probs if isinstance(likelihood, Categorical) else likelihood.mean


def _errors(target: Site) -> tuple[Tensor, Tensor]:
    """Return the share of wrong labels or the mean squared error, and that of the best constant guess."""
    likelihood, y, present = base(target["fn"]), target["value"], known(target)

    def mean_error(guess: Tensor) -> Tensor:
        if isinstance(likelihood, Categorical):
            errors = guess.argmax(-1) != y
        elif isinstance(likelihood, Bernoulli):
            errors = (guess > 0.5) != y
        else:
            errors = (guess - y).square()
        return (errors * present).sum() / present.sum().clamp(min=1)

    guess = _expected(likelihood)
    if isinstance(likelihood, Categorical):
        constant = guess.new_zeros(guess.shape[-1]).index_add(0, y, present.to(guess))
    else:
        constant = (y * present).sum(0) / present.sum(0).clamp(min=1)
    return mean_error(guess), mean_error(constant)
