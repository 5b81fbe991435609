"""How well a fit predicts targets: the log predictive density, and the tail of importance weights."""

import math
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.graphs.reading import node_mask
from pyro_ib.inference.batches import gathered
from pyro_ib.information.bounds import Figure
from pyro_ib.information.fitted_rows import LEAST_SHARE
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs


def scored_inputs(pair: Pair, data: object, nodes: ArrayLike | None = None) -> Inputs:
    """Return the inputs to score: the items that the data itself holds out, as a graph does, or else all."""
    require_pair(pair)
    if (own := pair.held_out(data, nodes)) is not None:
        return own
    checks.unused("on this pair's data", nodes=nodes is not None)
    return gathered(pair, data)


def left_out(pair: Pair, inputs: Inputs) -> Inputs:
    """Return the specifications of the arguments that the pair is judged on, and the inputs lack."""
    return pair.at_prediction(tuple(pair.input_spec or ()))[len(inputs) :]


def in_train_mask(pair: Pair, data: object, nodes: Tensor) -> bool:
    """Whether the pair is trained, and many of the flagged ``nodes`` lie in the graph's ``train_mask``."""
    mask = getattr(data, "train_mask", None)
    if mask is None or not pair.trained:
        return False
    return bool(node_mask("train_mask", mask, len(nodes)).cpu()[nodes].float().mean() > LEAST_SHARE)


def measured(
    pair: Pair,
    inputs: Inputs,
    draws: int,
    seed: int = 0,
    *,
    groups: object = None,
    ordered: bool | None = None,
) -> Measured | None:
    """Return the items' log-likelihoods, if the pair has a target and the inputs give some of its values."""
    if not inputs or not pair.predicts or left_out(pair, inputs):
        return None
    found = Measured(pair, pair.at_prediction(inputs), draws, seed, groups=groups, ordered=ordered)
    return found if found.distribution is not None and found.labelled.any() else None


def log_predictive_density(
    pair: Pair,
    data: Any,
    nodes: ArrayLike | None = None,
    draws: int = 200,
    *,
    seed: int = 0,
    groups: ArrayLike | None = None,
    ordered: bool | None = None,
) -> Figure:
    """Score a fit by the probability that it gives to the true targets, to compare it with other fits.

    For each item, p(y | z) is averaged over draws of the code before its log is taken. Higher is better. On
    data that was not trained on, it stands in for ``az.loo``. Where the target is the input, as in a VAE, the
    draws are weighted by r(z) / q(z | x), which gives the importance-weighted estimate of log p(x).

    Args:
        pair: The fitted pair.
        data: Held-out ``(x, y)``, or graphs with their targets. Unlabelled items are left out.
        nodes: For a ``GIB``, the nodes to score, as a mask or a list; by default the graph's ``val_mask``.
        draws: How many draws of each item's code to average over.
        seed: Decides the random draws. The global random stream is left alone.
        groups: A label for each row, such as its patient. The standard error then counts groups.
        ordered: Whether the rows are in time order, so that the standard error counts blocks of them. By
            default it is whether they depend on their neighbours.

    Returns:
        A ``Figure`` whose ``value`` is the mean of log p(y | x) in nats per item, with its
        ``standard_error``. On rows that the pair was fitted to, its ``kind`` is ``"in-sample"``.

    Example:
        Guessing between two classes would score −log 2, or −0.69.

        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, latent=2, hidden=(16,))
        >>> history = ib.fit(pair, (x[:100], y[:100]), epochs=18, learning_rate=0.05, progress=False)
        >>> ib.log_predictive_density(pair, (x[100:], y[100:])).value > -0.5
        True
    """
    inputs = scored_inputs(pair, data, nodes)
    found = measured(pair, inputs, checks.count("draws", draws), seed, groups=groups, ordered=ordered)
    if found is None:
        raise ValueError("a predictive density needs targets: (x, y), or a graph's labelled nodes")
    figure = found.figure("log predictive density", found.log_densities, "estimate")
    if pair.item == "node" and in_train_mask(pair, data, found.labelled):
        figure = replace(figure, kind="in-sample")
    return replace(figure, unit="nats per item")


def pareto_k(log_weights: ArrayLike) -> Tensor:
    """Check whether importance weights can be trusted, by estimating how heavy their tail is.

    This is the k-hat of Pareto-smoothed importance sampling. Above 0.7, a few draws dominate and an average
    under the weights is unreliable.

    Args:
        log_weights: The logs of the weights, [draws] or [draws, rows], with at least 25 draws. They need not
            be normalised.

    Returns:
        The tail index, as a scalar tensor or one of shape [rows], on the CPU. Constant weights give −inf.

    Example:
        The quantiles of a Pareto distribution whose index is 0.9 fail the check.

        >>> import torch
        >>> import pyro_ib as ib
        >>> log_weights = -0.9 * torch.linspace(0.0001, 1, 5000).log()
        >>> round(ib.pareto_k(log_weights).item(), 1)
        0.9
    """
    logs = checks.tensor("log_weights", log_weights).detach().to("cpu", torch.float64)
    if logs.ndim not in (1, 2) or len(logs) < 25:
        raise ValueError(
            f"log_weights must be [draws] or [draws, rows] with 25 draws or more, not {list(logs.shape)}"
        )
    checks.refuse(logs.isnan() | logs.isposinf(), logs, "log_weights", "they cannot be NaN or +inf")
    tail_size = math.ceil(min(len(logs) / 5, 3 * math.sqrt(len(logs))))
    largest = logs.reshape(len(logs), -1).topk(tail_size + 1, dim=0).values
    with logs.device:  # Pyro makes its grid on the default device.
        indices = torch.tensor([_tail_index(column) for column in largest.T])
    return indices.nan_to_num(math.inf, math.inf, -math.inf).reshape(logs.shape[1:])


def _tail_index(largest: Tensor) -> float:
    """Fit a generalised Pareto distribution to the excess of the largest weights over the last of them."""
    weights = (largest - largest[0]).clamp(min=-700).exp()
    excess = weights[:-1] - weights[-1]
    if (excess > 0).sum() > 4:
        return fit_generalized_pareto(excess[excess > 0])[0]
    # Too few weights stand out to fit. Either those few dominate, or all are nearly equal.
    return math.inf if largest[0] - largest[-1] > 1 else -math.inf
