"""How well a fit predicts targets: log density, calibration, and importance weights."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.draws import Draws
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.core.passes import NoSiteError, Pass, Variable
from pyro_ib.core.sites import base
from pyro_ib.inference.batches import gathered
from pyro_ib.information.bounds import Figure, mean_and_error
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

LEVELS = np.arange(1, 10) / 10


def held_out(pair: Pair, data: Any, nodes: Any = None) -> Inputs:
    """Return the inputs to score. Of a graph's labels, those of ``nodes`` or of its ``val_mask``."""
    require_pair(pair)
    if pair.item == "node" and pair.predicts:
        return pair.held_out(data, nodes) or ()
    checks.unused("on this pair's data", nodes=nodes is not None)
    return gathered(pair, data)


def measured(pair: Pair, inputs: Inputs, draws: int, seed: int = 0) -> Measured | None:
    """Return the items' log-likelihoods, if the pair has a target and the inputs give some of its values."""
    if not inputs or not pair.predicts or len(inputs) < len(pair.input_spec or ()):
        return None
    found = Measured(pair, pair.at_prediction(inputs), draws, seed)
    return found if found.law is not None and found.labelled.any() else None


def log_predictive_density(
    pair: Pair, data: Any, nodes: Any = None, draws: int = 200, *, seed: int = 0
) -> Figure:
    """Score a fit by the probability that it gives to the true targets, to compare it with other fits.

    For each item, p(y | z) is averaged over draws of the code before its log is taken. Higher is better. On
    data that was not trained on, it stands in for ``az.loo``.

    Args:
        pair: The fitted pair.
        data: Held-out ``(x, y)``, or graphs with their targets. Unlabelled items are left out.
        nodes: For a ``GIB``, the nodes to score, as a mask or a list; by default the graph's ``val_mask``.
        draws: How many draws of each item's code to average over.
        seed: Decides the random draws. The global random stream is left alone.

    Returns:
        A ``Figure`` whose ``value`` is the mean of log p(y | x) in nats per item, with its
        ``standard_error``.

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
    found = measured(pair, held_out(pair, data, nodes), checks.count("draws", draws), seed)
    if found is None:
        raise ValueError("a predictive density needs targets: (x, y), or a graph's labelled nodes")
    value, error = mean_and_error(found.log_densities())
    return Figure("log predictive density", value, "estimate", error, unit="nats per item")


def ranks_well(found: Measured) -> bool:
    """Whether classes are predicted clearly more often than guessing would, whatever the stated chances."""
    if not isinstance(found.law, Categorical) or found.y.ndim > 1:
        return False
    try:
        guesses = found.pair.predict(found.inputs).cpu().argmax(-1)[found.known]
    except NoSiteError:
        return False
    y = found.y[found.known]
    luck = y.bincount(minlength=int(guesses.max()) + 1)[guesses].double().mean().item() / len(y)
    return (guesses == y).double().mean().item() > luck + 3 * math.sqrt(luck * (1 - luck) / len(y))


def plainly_predictable(found: Measured) -> bool:
    """Whether trees find the target in the rows, by cross-validation. Other inputs are taken to hold it."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.model_selection import KFold, cross_val_predict

    x, rows = found.inputs[0], found.complete.nonzero()[:1000, 0]
    if not isinstance(x, Tensor) or len(rows) < 8:
        return True
    y = found.y[rows]
    y = torch.nn.functional.one_hot(y) if isinstance(found.law, Categorical) else y
    inputs, targets = (each.reshape(len(rows), -1).double().numpy() for each in (x.cpu()[rows], y))
    trees = ExtraTreesRegressor(20, min_samples_leaf=3, max_features="sqrt", random_state=0)
    centred = targets - targets.mean(0)
    guesses = cross_val_predict(trees, inputs, centred.squeeze(), cv=KFold(4, shuffle=True, random_state=0))
    agreement, error = mean_and_error(
        torch.tensor(guesses.reshape(targets.shape) * centred, device="cpu").sum(1)
    )
    return agreement > 3 * error


def claims(found: Measured) -> tuple[Tensor, Tensor] | None:
    """Return chances that a fit stated, and whether each came true, if its likelihood can say.

    For classes they are those of the likeliest. For numbers, those of central intervals, [entries, levels].
    """
    y, known = found.y, found.known
    if isinstance(found.law, Categorical | Bernoulli):
        try:
            chances = found.pair.predict(found.inputs).cpu()
        except NoSiteError:
            return None
        chances = chances if chances.ndim > y.ndim else torch.stack([1 - chances, chances], -1)
        chance, guess = chances[known].max(-1)
        return chance, guess == y[known]
    try:
        ranks = Draws(found.pair, found.inputs, 64, shared=True, blind=True).mean(_rank).cpu()
    except NotImplementedError:
        return None
    inside = 2 * (ranks[known][:, None] - 0.5).abs() < torch.tensor(LEVELS, device="cpu")
    return torch.tensor(LEVELS, device="cpu").expand(inside.shape), inside


def _rank(run: Pass) -> Variable:
    """Return the chance of a target below the observed one. Ties count for a random share."""
    site: Any = run.target
    law, y = base(site["fn"]), site["value"]
    try:
        below = law.cdf(y)
    except NotImplementedError:
        drawn, share = (
            law.sample(),
            torch.rand(y.shape, generator=torch.Generator().manual_seed(run.rows.start or 0), device="cpu"),
        )
        below = (drawn < y) + (drawn == y) * share.to(y.device)
    return run.variable("", site, below)


def reliability(chance: Tensor, came_true: Tensor) -> pd.DataFrame:
    """Return ``stated`` against ``observed`` in bins of a tenth, with each bin's ``count``."""
    table = pd.DataFrame(
        {"stated": chance.flatten().numpy(), "observed": came_true.flatten().double().numpy()}
    )
    bins = table.groupby((10 * table["stated"] + 1e-6).astype(int).clip(upper=9).to_numpy())
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def pareto_k(log_weights: Any) -> Tensor:
    """Check whether importance weights can be trusted, by estimating how heavy their tail is.

    This is the k-hat of Pareto-smoothed importance sampling. Above 0.7, a few draws dominate and an average
    under the weights is unreliable.

    Args:
        log_weights: The logs of the weights, [draws] or [draws, rows], with at least 25 draws. They need not
            be normalised.

    Returns:
        The tail index, as a scalar tensor or one of shape [rows], on the CPU. Constant weights give −inf.

    Example:
        The quantiles of a Pareto law whose index is 0.9 fail the check.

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
    size = math.ceil(min(len(logs) / 5, 3 * math.sqrt(len(logs))))
    top = logs.reshape(len(logs), -1).topk(size + 1, dim=0).values
    weights = (top - top[0]).clamp(min=-700).exp()
    tails = [excess[excess > 0] for excess in (weights[:-1] - weights[-1]).T]
    short = (top[0] - top[-1] > 1).tolist()
    with logs.device:  # Pyro makes its grid on the default device.
        found = [
            fit_generalized_pareto(tail)[0] if len(tail) > 4 else math.inf if steep else -math.inf
            for tail, steep in zip(tails, short, strict=True)
        ]
    return torch.tensor(found, device="cpu").nan_to_num(math.inf, math.inf, -math.inf).reshape(logs.shape[1:])


def posterior_weights(pair: Pair, inputs: Inputs, draws: int) -> Tensor | None:
    """Return log r(z) p(y | z) − log q(z | x), [draws, rows], if the pair has a code."""

    def read(run: Pass) -> Iterator[Variable]:
        site, rate = run.target, run.rate(exact=False)
        if site and rate:
            fits = run.log_likelihood(site).values
            yield rate._replace(values=fits.reshape(*rate.values.shape, -1).sum(-1) - rate.values)

    return next((each.values for each in Draws(pair, inputs, draws).collect(read).values()), None)
