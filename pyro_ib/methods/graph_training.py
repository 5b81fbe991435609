"""What ``fit`` asks of every form of GIB: its graphs, their splits and samples, and its scores."""

import warnings
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from pyro_ib.core.pair import Pair
from pyro_ib.core.sites import base, known, traced
from pyro_ib.distributions.neighbors import Neighbors
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.sampling import CandidateSampler
from pyro_ib.models.likelihoods import GaussianLikelihood
from pyro_ib.utils.inputs import Inputs
from pyro_ib.utils.screening import tamed_graph

FANOUT = (5,)


class AtMeans(Messenger):
    """Replaces each draw by its centre: a code by its mean, and neighbours by their probabilities."""

    def _pyro_sample(self, msg: Any) -> None:
        if "rate" in msg["infer"] and msg["value"] is None:
            law = msg["fn"]
            msg["value"] = law.probs if isinstance(law, Neighbors) else law.mean


class GraphTraining(Pair):
    """Its model holds a ``plan``, and observes the nodes' targets at the site ``y``."""

    item = "node"

    def prepare(self, data: Any) -> Inputs:
        """Return a graph's candidates, with its training labels."""
        return (self.model.plan.prepare(data[0] if isinstance(data, tuple) else data, self.like),)

    def screened(self, data: Any, training: bool) -> Any:
        data = data[0] if isinstance(data, tuple) else data
        if isinstance(data, Graph):
            return data
        nodes, likelihood = reading.node_count(data), getattr(self.model, "likelihood", None)
        y = reading.masked_targets(data, mask := reading.training_mask(data, nodes))
        if training and y is not None and likelihood is not None:
            with pyro.validation_enabled(True):
                y = likelihood.targets(y, nodes)
            likelihood.screen(y if isinstance(likelihood, GaussianLikelihood) else y[mask.to(y.device)])
        return tamed_graph(data, self.dtype)

    def labelled(self, *inputs: Any) -> Tensor | int:
        return 0 if inputs[0].y is None else reading.has_target(inputs[0].y).sum()

    def held_out(self, data: Any, nodes: Any = None) -> Inputs | None:
        graph = self._validation_graph(data, nodes, self.like)
        return None if graph is None else (graph,)

    def _validation_graph(self, data: Any, nodes: Any, like: Tensor) -> Graph | None:
        name, nodes = ("val_mask", getattr(data, "val_mask", None)) if nodes is None else ("nodes", nodes)
        if nodes is None:
            return None
        mask = reading.node_mask(name, nodes, reading.node_count(data))
        with pyro.validation_enabled(True):
            return self.model.plan.prepare.labelled(data, mask, like)

    def sampler(self, data: Any, fanout: Any, held_out: bool = False) -> Any:
        like = torch.empty(0, dtype=self.dtype, device="cpu")
        with pyro.validation_enabled(True):
            graph = (
                self._validation_graph(data, None, like) if held_out else self.model.plan.prepare(data, like)
            )
        if graph is None or (held_out and not self.labelled(graph)):
            return None
        return CandidateSampler(graph, FANOUT if fanout is None else fanout)

    def scores(self, graph: Any) -> dict[str, Tensor]:
        site = self._labelled_site(graph)
        log_loss = -site["fn"].log_prob(site["value"]).sum() / self.labelled(graph).clamp(min=1)  # type: ignore[union-attr]
        return {"error": _errors(site)[0], "log_loss": log_loss}

    def review(self, row: Mapping[str, float], graph: Any) -> None:
        site = self._labelled_site(graph)
        ours, constant = _errors(site)
        if 0 < constant <= ours:
            real = isinstance(base(site["fn"]), Normal)
            warnings.warn(
                f"the fit is no better than always giving the {'mean' if real else 'majority class'}: "
                f"its error is {ours:.3g} against {constant:.3g}; check the features and labels"
                + ", lower beta" * any(beta > 0.1 for beta in self.beta.values())
                + ("" if real else ", or give class_weight='balanced' if a rare class matters"),
                stacklevel=4,
            )

    def _labelled_site(self, graph: Graph) -> Any:
        with AtMeans():
            return traced(self.model, self.guide, graph)[0]["y"]


def _errors(site: Any) -> tuple[Tensor, Tensor]:
    """Return the share of wrong labels or the mean squared error, and that of the best constant guess."""
    law, y, present = base(site["fn"]), site["value"], known(site)
    if isinstance(law, Categorical):
        counts = law.probs.new_zeros(law.probs.shape[-1]).index_add(0, y, present.to(law.probs))
        losses = [guess != y for guess in (law.probs.argmax(-1), counts.argmax())]
    else:
        guesses = law.mean, (y * present).sum(0) / present.sum(0).clamp(min=1)
        losses = [
            (guess > 0.5) != y if isinstance(law, Bernoulli) else (guess - y).square() for guess in guesses
        ]
    ours, constant = ((loss * present).sum() / present.sum().clamp(min=1) for loss in losses)
    return ours, constant
