"""How well a fit predicts targets: log density, calibration, and importance weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_ib import checks
from pyro_ib.distributions.codes import code_law, shared_draws
from pyro_ib.graphs import reading
from pyro_ib.inference.export import gathered
from pyro_ib.information.bounds import Figure, mean_and_error
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.methods.vib import VIB
from pyro_ib.models.likelihoods import CategoricalLikelihood, GaussianLikelihood
from pyro_ib.pair import Inputs, Pair, require_pair

LEVELS = np.arange(1, 10) / 10


def labelled(pair: Pair, data: Any, training: bool = False) -> Inputs | None:
    """Return the inputs if they have targets. Of a graph's labels, those of ``val_mask`` or of training."""
    require_pair(pair)
    inputs = gathered(pair, data)
    if isinstance(pair, GraphPair):
        found = inputs if training else pair._held_out(data)
        return found if found and pair._labelled(*found) else None
    if isinstance(pair, VIB) and pair._labelled(*inputs):
        known = pair.model.likelihood.labelled(inputs[1])
        return inputs[0][known], inputs[1][known]
    return inputs if isinstance(pair, Discriminator) and inputs[1] is not None else None


def log_densities(pair: Pair, inputs: Inputs, draws: int, seed: int = 0) -> Tensor:
    """Return log E p(y | z) for each labelled item."""
    with pair._evaluating(seed):
        pieces = [
            p for p in pair._variables(inputs, draws, 256) if (p.group, p.name) == ("log_likelihood", "y")
        ]
    fits = torch.cat([piece.values.cpu() for piece in pieces], pieces[0].dims.index(pieces[0].along))
    return fits.logsumexp(0) - math.log(draws)


def log_predictive_density(
    pair: Pair, data: Any, nodes: Any = None, draws: int = 200, *, seed: int = 0
) -> Figure:
    """Return the mean of log p(y | x), averaged over draws of the code, with its standard error.

    On data that was not trained on, it stands in for ``az.loo``.

    Args:
        nodes: For a graph, the nodes to score; by default its ``val_mask``.
    """
    if nodes is not None and isinstance(pair, GraphPair):
        mask = reading.node_mask("nodes", nodes, reading.node_count(data))
        inputs: Inputs | None = (replace(pair._graph(data), y=pair._labels(data, mask)),)
    else:
        inputs = labelled(pair, data)
    if inputs is None:
        raise ValueError(
            "a predictive density needs targets: (x, y) for VIB or VDB, or a GIB's labelled nodes"
        )
    value, error = mean_and_error(log_densities(pair, inputs, checks.count("draws", draws), seed))
    return Figure("log predictive density", value, "estimate", error, unit="nats per item")


def claims(pair: Pair, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return chances that a fit stated, and whether each came true.

    For classes they are those of the likeliest. For numbers, those of central intervals, [entries, levels].
    """
    if isinstance(pair, GraphPair):
        y = inputs[0].y.cpu()
        chance, guess = pair.predict(inputs[0]).cpu()[y >= 0].max(-1)
        return chance, guess == y[y >= 0]
    method: Any = pair
    x, y = inputs[0], inputs[1].cpu()
    likelihood = getattr(pair.model, "likelihood", None)
    if isinstance(likelihood, GaussianLikelihood):
        with pair._evaluating():
            laws = (likelihood.entries(shared_draws(method.posterior(rows), 64, 0)) for rows in x.split(512))
            ranks = torch.cat(
                [
                    law.cdf(part.to(law.loc)).mean(0).cpu()
                    for law, part in zip(laws, y.split(512), strict=True)
                ]
            )
        inside = 2 * (ranks[~y.isnan()][:, None] - 0.5).abs() < torch.tensor(LEVELS)
        return torch.tensor(LEVELS).expand(inside.shape), inside
    chances = method.predict(x).cpu()
    if likelihood is None or isinstance(likelihood, CategoricalLikelihood):
        return chances.amax(-1), chances.argmax(-1) == y
    return torch.maximum(chances, 1 - chances)[~y.isnan()], ((chances > 0.5) == y)[~y.isnan()]


def reliability(chance: Tensor, came_true: Tensor) -> pd.DataFrame:
    """Return ``stated`` against ``observed`` in bins of a tenth, with each bin's ``count``."""
    table = pd.DataFrame(
        {"stated": chance.flatten().numpy(), "observed": came_true.flatten().double().numpy()}
    )
    bins = table.groupby((10 * table["stated"] + 1e-6).astype(int).clip(upper=9).to_numpy())
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def pareto_k(log_weights: Any) -> Tensor:
    """Return the tail index k-hat of log importance weights, [draws] or [draws, rows].

    Above 0.7, an average under those weights cannot be trusted. Constant weights give −inf.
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
    found = [
        fit_generalized_pareto(tail)[0] if len(tail) > 4 else math.inf if steep else -math.inf
        for tail, steep in zip(tails, short, strict=True)
    ]
    return torch.tensor(found).nan_to_num(math.inf, math.inf, -math.inf).reshape(logs.shape[1:])


def posterior_weights(pair: VIB, x: Tensor, y: Tensor, draws: int) -> Tensor:
    """Return log r(z) p(y | z) − log q(z | x), [draws, rows]. β plays no part."""
    posterior, prior = pair.posterior(x), code_law(pair.model.prior(), "prior")
    with pair._evaluating():
        z = posterior.sample((draws,))
        return pair._log_likelihood(z, y.to(z.device)) + prior.log_prob(z) - posterior.log_prob(z)
