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
from torch.distributions import Categorical, Distribution, Normal

from pyro_ib.core.pair import Pair, require_pair
from pyro_ib.diagnostics.export import Group, Groups, assembled
from pyro_ib.diagnostics.predictive import in_train_mask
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
        data: ``(x, y)`` with one target for each item. ``x`` may be a graph. Items whose class is -1, or
            whose target is NaN, are left out. Those that a pair with a target was trained on are refused.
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
    draws = checks.count("draws", draws)
    chains = checks.count("chains", chains)
    warmup = checks.count("warmup", warmup)
    codes = pair.encode(data[0]).to("cpu", torch.float64)
    y, classes = _targets(pair, data[1], len(codes), regression)
    labelled = ~y.isnan() if classes is None else y >= 0
    rows = labelled.nonzero()[:, 0]
    if len(y[rows].unique()) < 2:
        raise ValueError("the Bayesian head needs at least two different targets")
    _require_held_out(pair, data[0], labelled)

    features = _principal(codes[rows], checks.count("components", components))
    head = Head(features, y[rows], classes, prior_scale)
    if head.size > MOST_WEIGHTS or draws * chains * len(rows) > MOST_ENTRIES:
        raise ValueError(
            f"the head is limited to {MOST_WEIGHTS:,} weights and {MOST_ENTRIES:,} log-likelihoods; "
            "lower components or draws, or give fewer rows"
        )
    with seeded(torch.device("cpu"), checks.count("seed", seed, least=0)), torch.enable_grad():
        weights, diverging = _sampled(head, draws, chains, warmup)
        return assembled(head.groups(weights, diverging, rows), pair, coords or {})


def _targets(pair: Pair, given: object, rows: int, regression: bool | None) -> tuple[Tensor, int | None]:
    """Return the checked targets, and the number of classes, which is ``None`` for a regression."""
    y = checks.one_per_row(checks.tensor("y", given), rows).to("cpu", torch.float64)
    checks.refuse(y.isinf(), y, "y", "targets must be finite")
    declared = pair.arguments.get("num_classes")
    if regression is None:
        regression = declared is None if "num_classes" in pair.arguments else bool((y % 1 > 0).any())
    if regression:
        return y, None
    y = checks.labels(y, rows, declared or MOST_WEIGHTS)
    return y, declared or int(y.max()) + 1


def _require_held_out(pair: Pair, x: object, labelled: Tensor) -> None:
    """An encoder that was trained on a row's target has it in its code, which no head can leave out."""
    if pair.predicts and (pair.fitted_rows.holds(pair.inputs_for(x)) or in_train_mask(pair, x, labelled)):
        raise ValueError(
            "the pair was trained on these items, so az.loo on their codes would not hold for new data; "
            "give held-out ones"
        )


class Head:
    """A softmax regression, or a Gaussian one on standardised targets. All parameters have one Normal prior.

    They lie in one flat vector: the bias, the weights and, for a Gaussian, the log of its scale.
    """

    def __init__(self, features: Tensor, y: Tensor, classes: int | None, prior_scale: float | None) -> None:
        self.design = torch.nn.functional.pad(features, (1, 0), value=1)
        self.y = y
        self.classes = classes
        columns = self.design.shape[1]
        self.size = columns * classes if classes else columns + 1
        if prior_scale is not None:
            self.scale = checks.number("prior_scale", prior_scale, positive=True)
        elif classes:
            # Few rows are often separable. Under a wide prior single rows then decide, and PSIS fails.
            rows_per_weight = len(y) / self.size
            self.scale = PRIOR_SCALE * min(1.0, max(0.2, (rows_per_weight / 10) ** (2 / 3)))
        else:
            self.scale = PRIOR_SCALE

    def likelihood(self, parameters: Tensor) -> Distribution:
        if self.classes:
            return Categorical(logits=self.design @ parameters.view(-1, self.classes), validate_args=False)
        weights, log_scale = parameters[:-1], parameters[-1]
        centre, unit = self.y.mean(), self.y.std()
        return Normal(centre + unit * self.design @ weights, unit * log_scale.exp(), validate_args=False)

    def energy(self, parameters: Tensor) -> Tensor:
        """Return the negative log-posterior, but for a constant."""
        log_prior = -parameters.square().sum() / (2 * self.scale**2)
        return -log_prior - self.likelihood(parameters).log_prob(self.y).sum()

    def groups(self, draws: Tensor, diverging: np.ndarray, rows: Tensor) -> Groups:
        """Return ArviZ's groups for parameters of shape [chains, draws, size]."""
        fits, predictions = [], []
        for likelihood in map(self.likelihood, draws.flatten(0, 1)):
            fits.append(likelihood.log_prob(self.y))
            predictions.append(likelihood.sample())

        by_draw = ("chain", "draw")
        by_class = ("class",) if self.classes else ()
        linear = draws.unflatten(-1, (-1, self.classes)) if self.classes else draws[..., :-1]
        posterior = {
            "bias": ((*by_draw, *by_class), linear[:, :, 0].numpy()),
            "weight": ((*by_draw, "component", *by_class), linear[:, :, 1:].numpy()),
        }
        if not self.classes:
            posterior["sigma"] = by_draw, (self.y.std() * draws[..., -1].exp()).numpy()

        def of_rows(name: str, dims: tuple[str, ...], values: Tensor) -> Group:
            return {name: (dims, values.numpy()), "row": (("row",), rows.numpy())}

        shape = (*draws.shape[:2], len(rows))
        return {
            "posterior": posterior,
            "sample_stats": {"diverging": (by_draw, diverging)},
            "log_likelihood": of_rows("y", (*by_draw, "row"), torch.stack(fits).view(shape)),
            "posterior_predictive": of_rows("y", (*by_draw, "row"), torch.stack(predictions).view(shape)),
            "observed_data": of_rows("y", ("row",), self.y),
            "constant_data": of_rows("features", ("row", "component"), self.design[:, 1:]),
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
