"""A posterior over a linear decoder's weights, by NUTS, on the codes of a frozen encoder.

The weights are global and the rows exchangeable, so R-hat, ESS, divergences and ``az.loo`` mean what they
usually do. NUTS runs in coordinates in which the Laplace approximation is a standard Normal.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.diagnostics.export import Groups, assembled
from pyro_ib.utils import checks
from pyro_ib.utils.rng import seeded

PRIOR_SCALE = 2.5
MOST_WEIGHTS, MOST_ENTRIES = 2000, 10**8


def bayesian_head(
    pair: Pair,
    data: tuple[Any, Any],
    draws: int = 500,
    *,
    chains: int = 2,
    warmup: int = 150,
    components: int = 16,
    regression: bool | None = None,
    coords: Mapping[str, Any] | None = None,
    seed: int = 0,
    prior_scale: float | None = None,
) -> Any:
    """Fit a Bayesian regression to a pair's codes, so that ArviZ's ``loo`` and ``compare`` can judge them.

    A pair's weights are point estimates, so leave-one-out does not apply to its own draws. Here the encoder
    is frozen, and NUTS samples the weights of a softmax or Gaussian regression on ``pair.encode(x)``. R-hat,
    ESS, divergences and ``az.loo`` then mean what they usually do.

    Args:
        pair: The fitted pair, which is not changed.
        data: ``(x, y)`` that the encoder was **not trained on**, with one target for each item. ``x`` may be
            a graph. Items whose class is -1, or whose target is NaN, are left out.
        draws: The number of draws that each chain keeps.
        chains: The number of chains, which run one after another on the CPU.
        warmup: The number of steps in which each chain tunes its step size first.
        components: The most principal components of the codes to regress on. They share one scale.
        regression: Whether ``y`` holds numbers and not classes. By default this is as the pair was built, or
            else whether ``y`` has fractions.
        coords: Labels for the result's dimensions, such as ``{"class": names}``.
        seed: Decides the random draws. The global random stream is left alone.
        prior_scale: The standard deviation of every parameter's Normal prior. By default it is 2.5, and less,
            down to 0.5, for classes with under 10 rows a weight.

    Returns:
        An ``InferenceData`` under ArviZ 0.23 and a ``DataTree`` under 1.x. Its posterior holds ``bias``,
        ``weight`` and, for a regression, ``sigma``, and it has each row's ``log_likelihood``.

    Example:
        The chain is far too short for real use.

        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, latent=2)
        >>> history = ib.fit(pair, (x[:150], y[:150]), epochs=3, progress=False)
        >>> head = ib.bayesian_head(pair, (x[150:], y[150:]), draws=10, chains=1, warmup=10)
        >>> dict(head.log_likelihood["y"].sizes)
        {'chain': 1, 'draw': 10, 'row': 50}
    """
    require_pair(pair)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError("the Bayesian head takes its data as (x, y); for a graph, (data, labels)")
    draws, chains, warmup = (
        checks.count("draws", draws),
        checks.count("chains", chains),
        checks.count("warmup", warmup),
    )
    codes = pair.encode(data[0]).to("cpu", torch.float64)
    y = checks.one_per_row(checks.tensor("y", data[1]), len(codes)).to("cpu", torch.float64)
    checks.refuse(y.isinf(), y, "y", "targets must be finite")
    if regression is None:
        regression = (
            pair.arguments["num_classes"] is None
            if "num_classes" in pair.arguments
            else bool((y % 1 > 0).any())
        )
    if not regression:
        y = checks.labels(y, len(y), pair.arguments.get("num_classes") or MOST_WEIGHTS)
    rows = (~y.isnan() if regression else y >= 0).nonzero()[:, 0]
    if len(y[rows].unique()) < 2:
        raise ValueError("the Bayesian head needs at least two different targets")
    classes = None if regression else pair.arguments.get("num_classes") or int(y.max()) + 1
    head = Head(
        _principal(codes[rows], checks.count("components", components)), y[rows], classes, prior_scale
    )
    if head.size > MOST_WEIGHTS or draws * chains * len(rows) > MOST_ENTRIES:
        raise ValueError(
            f"the head is limited to {MOST_WEIGHTS:,} weights and {MOST_ENTRIES:,} log-likelihoods; "
            "lower components or draws, or give fewer rows"
        )
    with seeded(torch.device("cpu"), checks.count("seed", seed, least=0)), torch.enable_grad():
        weights, diverging = _sampled(head, draws, chains, warmup)
        return assembled(head.groups(weights, diverging, rows), pair, coords or {})


class Head:
    """All parameters have one Normal prior. A regression has standardised targets and a log deviation."""

    def __init__(self, features: Tensor, y: Tensor, classes: int | None, scale: float | None) -> None:
        self.design, self.y, self.classes = torch.nn.functional.pad(features, (1, 0), value=1), y, classes
        self.size = self.design.shape[1] * (classes or 1) + (classes is None)
        # Few rows are often separable. Under a wide prior single rows then decide, and PSIS fails.
        narrowing = min(1.0, max(0.2, (len(y) / (10 * self.size)) ** (2 / 3))) if classes else 1.0
        self.scale = (
            PRIOR_SCALE * narrowing if scale is None else checks.number("prior_scale", scale, positive=True)
        )

    def law(self, flat: Tensor) -> Any:
        if self.classes:
            return torch.distributions.Categorical(
                logits=self.design @ flat.view(-1, self.classes), validate_args=False
            )
        unit = self.y.std()
        return torch.distributions.Normal(
            self.y.mean() + unit * self.design @ flat[:-1], unit * flat[-1].exp(), False
        )

    def energy(self, flat: Tensor) -> Tensor:
        return flat.square().sum() / (2 * self.scale**2) - self.law(flat).log_prob(self.y).sum()

    def groups(self, weights: Tensor, diverging: np.ndarray, rows: Tensor) -> Groups:
        lead, shape = ("chain", "draw"), weights.shape[:2]
        per_draw = ((law.log_prob(self.y), law.sample()) for law in map(self.law, weights.flatten(0, 1)))
        fits, guesses = (torch.stack(part).view(*shape, -1).numpy() for part in zip(*per_draw, strict=True))
        own = ("class",) if self.classes else ()
        linear = weights.unflatten(-1, (-1, self.classes)) if self.classes else weights[..., :-1]
        posterior = {
            "bias": ((*lead, *own), linear[:, :, 0].numpy()),
            "weight": ((*lead, "component", *own), linear[:, :, 1:].numpy()),
        }
        if not self.classes:
            posterior["sigma"] = lead, (self.y.std() * weights[..., -1].exp()).numpy()
        index: Any = {"row": (("row",), rows.numpy())}
        return {
            "posterior": posterior,
            "sample_stats": {"diverging": (lead, diverging)},
            "log_likelihood": {"y": ((*lead, "row"), fits), **index},
            "posterior_predictive": {"y": ((*lead, "row"), guesses), **index},
            "observed_data": {"y": (("row",), self.y.numpy()), **index},
            "constant_data": {"features": (("row", "component"), self.design[:, 1:].numpy()), **index},
        }


def _principal(codes: Tensor, most: int) -> Tensor:
    """Return the leading components, scaled so that the first has variance 1. Faint ones are dropped."""
    left, sizes, _ = torch.linalg.svd(codes - codes.mean(0), full_matrices=False)
    count = min(most, max(1, int((sizes > 0.03 * sizes[0]).sum())))
    return left[:, :count] * sizes[:count] / sizes[0].clamp(min=1e-12) * len(codes) ** 0.5


def _sampled(head: Head, draws: int, chains: int, warmup: int) -> tuple[Tensor, np.ndarray]:
    mode = torch.zeros(head.size, dtype=torch.float64, requires_grad=True, device="cpu")
    search = torch.optim.LBFGS([mode], max_iter=300, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        search.zero_grad()
        (energy := head.energy(mode)).backward()
        return energy

    search.step(closure)
    centre = mode.detach()
    curvatures, axes = torch.linalg.eigh(torch.autograd.functional.hessian(head.energy, centre))
    root = axes / curvatures.clamp(min=head.scale**-2).sqrt()
    samples, diverging = [], np.zeros((chains, draws), bool)
    with pyro.validation_enabled(False):
        for chain in range(chains):
            kernel = NUTS(
                potential_fn=lambda state: head.energy(centre + root @ state["u"]), adapt_mass_matrix=False
            )
            run = MCMC(kernel, draws, warmup, {"u": 2 * torch.randn_like(centre)}, disable_progbar=True)
            run.run()
            samples.append(centre + run.get_samples()["u"] @ root.T)
            diverging[chain, run._diagnostics[0]["divergences"]] = True
    return torch.stack(samples), diverging
