r"""Splits the prediction of a ``SubgraphIB`` among the nodes of the graph, exactly.

Each stage between the nodes' states and the prediction passes on shares that add up to its output, less its
output for the empty subgraph:

- A sum or a mean is shared as it was made, and a maximum equally among the nodes that reach it.
- A linear map is applied to the shares.
- A ReLU or a sigmoid scales them by its mean slope (DeepLIFT's rescale rule). A softmax does the like.
- The code's noise belongs to no node, and is shared equally among those that were kept.
"""

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn

from pyro_ib.graphs.collection import Graphs, Members
from pyro_ib.guides.subgraph import MEAN_FACTOR, SubgraphGuide
from pyro_ib.models.likelihoods import GaussianLikelihood, Likelihood, MultiLabelLikelihood
from pyro_ib.nn.subgraph import SUM_DIVISOR, LinearTerm, NodeStates

RIDGE_PENALTY = 10.0
FARTHEST_BASELINE = 3.0
"""In standard deviations of the target. Graphs of nearly one size say little about an empty one."""


@torch.no_grad()
def start_from_ridge(term: LinearTerm, likelihood: GaussianLikelihood, graphs: Graphs, y: Tensor) -> None:
    """Start the linear term and the intercept at a ridge regression on the sums of the nodes' features.

    The targets do not settle how neighbours share their credit, so a fit keeps much of what it starts with.
    This start is the same for every seed. From an intercept at the targets' mean, every node would also carry
    a share of that mean's distance from an empty graph.
    """
    weight = likelihood.linear.weight
    graphs = graphs.to(weight.device)
    totals = graphs.nodes.sum(term.features(graphs.x)).cpu().double().numpy()
    targets = likelihood.unit.affine(y.to(weight.device).reshape(len(y), -1)).cpu().numpy()

    intercepts = np.zeros(targets.shape[1])
    slopes = np.zeros((targets.shape[1], totals.shape[1]))
    for column, values in enumerate(targets.T):
        if (known := ~np.isnan(values)).any():
            x, values = totals[known], values[known]
            intercept = Ridge(RIDGE_PENALTY).fit(x, values).intercept_
            intercepts[column] = np.clip(intercept, -FARTHEST_BASELINE, FARTHEST_BASELINE)
            slopes[column] = (
                Ridge(RIDGE_PENALTY, fit_intercept=False).fit(x, values - intercepts[column]).coef_
            )

    in_code = np.linalg.pinv(weight.cpu().double().numpy()) @ slopes
    term.weight.copy_(torch.from_numpy(SUM_DIVISOR * in_code))
    likelihood.linear.bias.copy_(torch.from_numpy(intercepts))


def empty_code(guide: SubgraphGuide) -> Tensor:
    """Return the mean code of a subgraph that has no node, [1, latent]."""
    hidden = _hidden_layer(guide)
    return guide.encoder(hidden.weight.new_zeros(1, hidden.in_features)).mean


def expected_target(likelihood: Likelihood, z: Tensor) -> Tensor:
    """Return the probabilities of the classes or labels, or the mean."""
    distribution = likelihood.entries(z)
    return distribution.probs if likelihood.classes else distribution.mean


def code_shares(guide: SubgraphGuide, graphs: Graphs, states: NodeStates, mask: Tensor, z: Tensor) -> Tensor:
    """Return [nodes, latent] that add up, within each graph, to its drawn ``z`` less ``empty_code``."""
    nodes = graphs.nodes
    subgraph = guide.subgraph(graphs, mask)
    kept = subgraph.nodes[:, None]
    pooled_shares = _pooled_shares(states.masked(*subgraph), kept, nodes, guide.pooling)

    hidden, head = _hidden_layer(guide), guide.encoder.head
    input_shares = pooled_shares @ hidden.weight.T
    hidden_shares = input_shares * nodes.broadcast(_relu_slope(hidden.bias, nodes.sum(input_shares)))
    mean_shares = hidden_shares @ head.weight[: z.shape[-1]].T
    if guide.linear is not None:
        mean_shares = mean_shares + guide.linear(graphs.x, subgraph.nodes)

    noise = z - empty_code(guide) - nodes.sum(mean_shares)
    sharing = kept.where(nodes.broadcast(nodes.sum(kept)) > 0, 1)
    return mean_shares + sharing * nodes.broadcast(noise / nodes.sum(sharing))


def target_shares(likelihood: Likelihood, empty: Tensor, shares: Tensor, nodes: Members) -> Tensor:
    """Return [nodes, targets] that add up to the change in ``expected_target`` that ``shares`` make."""
    linear = likelihood.get_submodule("linear")
    output_shares = nn.functional.linear(shares, linear.get_parameter("weight"))
    if isinstance(likelihood, GaussianLikelihood):
        return output_shares * likelihood.unit.scale

    before = linear(empty)
    after = before + nodes.sum(output_shares)
    if isinstance(likelihood, MultiLabelLikelihood):
        log_p = nn.functional.logsigmoid
        slope = _logarithmic_mean(log_p(after) + log_p(-before), log_p(before) + log_p(-after))
        return output_shares * nodes.broadcast(slope)

    # p_c - q_c = Σ_k (p_c q_k - p_k q_c), and the log ratio of those products is linear in the logits.
    products = after.log_softmax(-1)[:, :, None] + before.log_softmax(-1)[:, None, :]
    weights = _logarithmic_mean(products, products.mT)
    jacobians = torch.diag_embed(weights.sum(-1)) - weights
    by_graph = output_shares.split(nodes.sizes.tolist())
    return torch.cat([each @ jacobian for each, jacobian in zip(by_graph, jacobians, strict=True)])


def _hidden_layer(guide: SubgraphGuide) -> nn.Linear:
    return next(layer for layer in guide.encoder.body.modules() if isinstance(layer, nn.Linear))


def _pooled_shares(h: Tensor, kept: Tensor, nodes: Members, pooling: frozenset[str]) -> Tensor:
    shares = []
    if "max" in pooling:
        greatest = nodes.broadcast(nodes.max(h))
        reaches = h.isclose(greatest).to(h.dtype)  # Symmetric nodes differ by their rounding.
        shares.append(greatest * reaches / nodes.broadcast(nodes.sum(reaches)))
    if "sum" in pooling:
        shares.append(h / SUM_DIVISOR)
    if "mean" in pooling:
        shares.append(MEAN_FACTOR * h / nodes.broadcast(nodes.sum(kept)).clamp(min=1))
    return torch.cat(shares, 1)


def _relu_slope(start: Tensor, change: Tensor) -> Tensor:
    """Return the share of the way from ``start`` to ``start + change`` that lies above 0."""
    slope = ((start + change).relu() - start.relu()) / change
    stays_on_one_side = (start > 0) == (start + change > 0)
    return (start > 0).to(slope.dtype).where(stays_on_one_side, slope)


def _logarithmic_mean(log_a: Tensor, log_b: Tensor) -> Tensor:
    """Return (a - b) / (log a - log b), which is a where they are equal."""
    gap = (log_a - log_b).abs().clamp(min=1e-12)
    return torch.maximum(log_a, log_b).exp() * -torch.expm1(-gap) / gap
