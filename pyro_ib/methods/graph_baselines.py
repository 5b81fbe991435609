"""Two plain networks that ``diagnose`` trains beside a GIB, so that its user learns when it loses."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from pyro_ib.core.findings import Finding
from pyro_ib.core.sites import base
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import WeightedGraph
from pyro_ib.graphs.node_encoder import CentredLinear, NodeEncoder
from pyro_ib.information.bounds import mean_and_error
from pyro_ib.models.likelihoods import Likelihood

HIDDEN = 64
EPOCHS = 100
SCORE_EVERY = 5
LEAST_SCORED = 8
BASELINES = {
    "features alone": (False, "A network on the features alone"),
    "plain graph network": (True, "A plain graph network (GraphSAGE)"),
}
"""Each check's name, whether its network reads the edges, and its name in a sentence."""


class PlainNetwork(nn.Module):
    """Two layers of GraphSAGE with a mean, or of a perceptron, on a GIB's scaling and kind of likelihood."""

    def __init__(self, encoder: NodeEncoder, likelihood: Likelihood, reads_edges: bool) -> None:
        super().__init__()
        self.encoder = (encoder,)  # Only its scales and its dropout are used, and it is not trained.
        self.reads_edges = reads_edges
        parts = 2 if reads_edges else 1
        self.first = CentredLinear(len(encoder.linear.weight), parts * HIDDEN)
        self.first.load_state_dict(encoder.linear.state_dict() | {"weight": self.first.weight})
        self.bias = nn.Parameter(torch.zeros(HIDDEN))
        self.second = nn.Linear(HIDDEN, parts * len(encoder.bias))
        self.likelihood = copy.deepcopy(likelihood).requires_grad_()
        for layer in self.likelihood.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def forward(self, graph: WeightedGraph) -> Tensor:
        (encoder,) = self.encoder
        hidden = self.first(encoder.scaler.scaled(graph.x), encoder.dropout if self.training else None)
        hidden = (self._pooled(hidden, graph) + self.bias).relu()
        return self._pooled(self.second(nn.functional.dropout(hidden, 0.5, self.training)), graph)

    def _pooled(self, rows: Tensor, graph: WeightedGraph) -> Tensor:
        """Add the mean of the second half of the neighbours' rows to the first half of a node's own."""
        if not self.reads_edges:
            return rows
        own, sent = rows.chunk(2, -1)
        hop = graph.hops[0]
        return own + hop.times(hop.weight, sent) / hop.row_sums(hop.weight).clamp(min=1e-12)[:, None]

    @torch.no_grad()
    def predict(self, graph: WeightedGraph) -> Tensor:
        """Return the probabilities or the means of every node."""
        distribution = base(self.likelihood(self.eval()(graph)))
        return distribution.probs if isinstance(distribution, Categorical) else distribution.mean


def compared_with_plain_networks(
    encoder: NodeEncoder,
    likelihood: Likelihood,
    training: WeightedGraph,
    held_out: WeightedGraph,
    predicted: Tensor,
) -> Iterator[Finding]:
    """Yield a check for each plain network, which warns if it is two standard errors ahead."""
    if training.y is None or held_out.y is None or reading.has_target(held_out.y).sum() < LEAST_SCORED:
        return
    own = _node_errors(predicted, held_out.y)
    measure = "a mean squared error" if held_out.y.is_floating_point() else "an error rate"
    for check, (reads_edges, name) in BASELINES.items():
        network = PlainNetwork(encoder, likelihood, reads_edges).to(encoder.bias)
        errors = _cross_fitted(_errors_by_epoch(network, training, training.y, held_out, held_out.y))
        gap, standard_error = mean_and_error(own - errors)
        message = (
            f"{name} has {measure} of {errors.mean():.3g} on the held-out nodes, "
            f"and this model {own.mean():.3g}."
        )
        advice = "Train for longer, raise latent, or use that network for this graph."
        yield Finding(check, gap, message, advice if gap > 2 * standard_error else None)


def _errors_by_epoch(
    network: PlainNetwork, training: WeightedGraph, y: Tensor, held_out: WeightedGraph, held_out_y: Tensor
) -> Tensor:
    """Train, and return each held-out node's error after every few epochs, [scorings, nodes]."""
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4)
    labelled = reading.has_target(y)
    errors = []
    for epoch in range(1, EPOCHS + 1):
        optimizer.zero_grad()
        with torch.enable_grad():
            states = network.train()(training)[labelled]
            network.likelihood.log_prob(states, y[labelled]).mean().neg().backward()
        optimizer.step()
        if epoch % SCORE_EVERY == 0:
            errors.append(_node_errors(network.predict(held_out), held_out_y))
    return torch.stack(errors)


def _cross_fitted(errors: Tensor) -> Tensor:
    """Score the even nodes at the epoch that is best for the odd ones, and the other way round."""
    chosen = torch.empty_like(errors[0])
    for scored, other in ((0, 1), (1, 0)):
        chosen[scored::2] = errors[errors[:, other::2].mean(1).argmin(), scored::2]
    return chosen


def _node_errors(predicted: Tensor, y: Tensor) -> Tensor:
    """Return, for each labelled node, whether its class is wrong, or else its mean squared error."""
    labelled = reading.has_target(y)
    predicted, y = predicted[labelled], y[labelled]
    if not y.is_floating_point():
        return (predicted.argmax(-1) != y).to(predicted.dtype)
    return (predicted - y).square().reshape(len(y), -1).nanmean(1)
