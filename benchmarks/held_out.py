"""Whether the relevance on held-out rows is a lower bound, on generated problems with known answers.

Each trial makes new data, holds out test rows with the splitter, fits a small pair, and measures it.
"""

import math
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.signal import lfilter
from torch import Tensor, nn

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered
from pyro_ib.inference.splits import split_rows

ROWS, FEATURES, TESTED = 2400, 8, 0.4
LABEL_WEIGHTS = torch.linspace(-2, 2, 40)
FIT = {"epochs": 10, "batch_size": 256, "learning_rate": 0.03, "particles": 1, "progress": False}


@dataclass(frozen=True)
class Problem:
    """Data, a pair to fit to it, and I(X;Y), which no code can pass. A VAE's truth depends on its fit."""

    data: tuple[Tensor, ...]
    pair: ib.Pair
    truth: float | Callable[[], float]
    groups: Tensor | None = None
    beta: float = 0.003


def vib(classes: int | None = None, **target: object) -> ib.VIB:
    return ib.VIB(FEATURES, classes, latent=4, hidden=(32,), **target)


def series(columns: int, memory: float) -> Tensor:
    """Return autoregressive series of variance 1."""
    shocks = torch.randn(ROWS + 500, columns).numpy()
    return torch.tensor(lfilter([math.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)[500:]).float()


@cache
def information(likelihood: Callable[[Tensor], dist.Distribution], missing: float = 0.0) -> float:
    """Return I(S;Y) for a standard Normal S, with p(y) by quadrature. Its error is about 0.003 nats."""
    grid = torch.linspace(-5, 5, 201)[:, None]
    log_weights = (-(grid[:, 0] ** 2) / 2).log_softmax(0)
    terms = []
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for _ in range(100):
            given = likelihood(torch.randn(500, 1))
            y = given.sample()
            known = torch.rand(y.shape) >= missing
            on_grid = (likelihood(grid).log_prob(y[:, None]) * known[:, None]).sum(-1)
            terms.append((given.log_prob(y) * known).sum(-1) - (on_grid + log_weights).logsumexp(1))
    return torch.cat(terms).mean().item()


def one_class(signal: Tensor) -> dist.Distribution:
    return dist.Bernoulli(logits=4 * signal)


def many_labels(signal: Tensor) -> dist.Distribution:
    return dist.Bernoulli(logits=signal * LABEL_WEIGHTS)


def counts(signal: Tensor) -> dist.Distribution:
    return dist.Poisson((1 + 0.8 * signal).exp())


def copies(informative: bool) -> Problem:
    x = torch.randn(ROWS // (2 if informative else 24), FEATURES)
    y = one_class(x[:, :1] * informative).sample()[:, 0].long()
    source = torch.randperm(ROWS) % len(x)
    return Problem((x[source], y[source]), vib(2), information(one_class) if informative else 0.0)


def grouped() -> Problem:
    groups = torch.randperm(ROWS) % (ROWS // 4)
    x = 0.96 * torch.randn(ROWS, FEATURES)[groups] + 0.28 * torch.randn(ROWS, FEATURES)
    return Problem((x, x[:, 0] + 0.5 * torch.randn(ROWS)[groups]), vib(), math.log(5) / 2, groups)


def independent_series() -> Problem:
    return Problem((series(FEATURES, 0.98), (series(1, 0.98)[:, 0] > 0).long()), vib(2), 0.0)


def related_series() -> Problem:
    x = series(FEATURES, 0.8)
    return Problem((x, x[:, 0] + 0.5 * series(1, 0.8)[:, 0]), vib(), math.log(5) / 2)


def labels(missing: float) -> Problem:
    x = torch.randn(ROWS, FEATURES)
    y = many_labels(x[:, :1]).sample()
    y = y.where(torch.rand(y.shape) >= missing, torch.nan)
    return Problem((x, y), vib(y.shape[1], multilabel=True), information(many_labels, missing))


def correlated_outputs() -> Problem:
    x = torch.randn(ROWS, FEATURES)
    y = x[:, :1] + torch.randn(ROWS, 1) + 0.1 * torch.randn(ROWS, 5)
    return Problem((x, y), vib(outputs=5), math.log(1 + 1 / 1.002) / 2)


def skewed() -> Problem:
    x = torch.randn(ROWS, FEATURES)
    return Problem((x, ((x[:, 0] + 0.5 * torch.randn(ROWS)) / 2).exp()), vib(), math.log(5) / 2)


class PoissonDecoder(nn.Linear):
    def forward(self, z: Tensor) -> dist.Distribution:
        return dist.Poisson(super().forward(z)[..., 0].exp())


def counted() -> Problem:
    x = torch.randn(ROWS, FEATURES)
    y = counts(x[:, :1]).sample()[:, 0]
    return Problem((x, y), vib(likelihood=PoissonDecoder(4, 1)), information(counts))


class LinearVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(FEATURES, 2), nn.Linear(2, FEATURES)
        self.log_code_scale, self.log_scale = nn.Parameter(-torch.ones(2)), nn.Parameter(torch.zeros(()))

    def model(self, x: Tensor) -> None:
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), self.log_scale.exp()).to_event(1), obs=x)

    def guide(self, x: Tensor) -> None:
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(self.encoder(x), self.log_code_scale.exp()).to_event(1))

    def information(self, covariance: Tensor) -> float:
        """Return I(Z;X) for Gaussian data."""
        whitened = self.encoder.weight / self.log_code_scale.exp()[:, None]
        return torch.logdet(torch.eye(2) + whitened @ covariance @ whitened.T).item() / 2


def vae() -> Problem:
    loadings, network = torch.randn(2, FEATURES), LinearVAE()
    x = torch.randn(ROWS, 2) @ loadings + torch.randn(ROWS, FEATURES)
    truth = partial(network.information, loadings.T @ loadings + torch.eye(FEATURES))
    return Problem((x,), ib.Pair(network.model, network.guide, vectorize=True), truth, beta=1.0)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "random labels, 24 copies of each row": partial(copies, informative=False),
    "classes, 2 copies of each row": partial(copies, informative=True),
    "groups of 4": grouped,
    "independent series": independent_series,
    "related series": related_series,
    "40 labels": partial(labels, 0.0),
    "40 labels, 30% missing": partial(labels, 0.3),
    "5 outputs with one noise": correlated_outputs,
    "a skewed number": skewed,
    "counts, by a user's likelihood": counted,
    "a VAE": vae,
}
CONTROL_TRIALS = 20
LEAKY = ("random labels, 24 copies of each row", "independent series")


def trial(name: str, seed: int, by_row: bool) -> dict[str, float]:
    """Fit and measure once. ``by_row`` is the control, which splits at random whatever the rows are like."""
    torch.manual_seed(seed)
    problem = PROBLEMS[name]()
    if by_row:
        test, validation, training = torch.randperm(ROWS).tensor_split([int(TESTED * ROWS), ROWS // 2])
    else:
        split = split_rows(problem.data, 0.1, TESTED, groups=problem.groups, seed=seed)
        training, validation, test = split.training, split.validation, split.test

    def rows(chosen: Tensor) -> tuple[Tensor, ...]:
        return tuple(each[chosen] for each in problem.data)

    with warnings.catch_warnings(action="ignore"):  # Where there is nothing to learn, fit says so.
        ib.fit(problem.pair, rows(training), problem.beta, validation=rows(validation), seed=seed, **FIT)
    groups = None if problem.groups is None else problem.groups[test]
    relevance = problem.pair.bounds(*rows(test), draws=1, groups=groups).relevance
    truth = problem.truth() if callable(problem.truth) else problem.truth
    return {
        "truth": truth,
        "value": relevance.value,
        "error": relevance.standard_error,
        "at_least": relevance.at_least,
    }


def summarised(trials: pd.DataFrame) -> dict[str, str]:
    truth = trials["truth"].mean()
    return {
        "truth": f"{truth:.3f}",
        "value": f"{trials['value'].mean():.3f} ± {trials['value'].std():.3f}",
        "standard error": f"{trials['error'].mean():.3f}",
        "value over truth": f"{trials['value'].mean() / truth:.0%}" if truth else "",
        "at_least over truth": f"{trials['at_least'].mean() / truth:.0%}" if truth else "",
        "value under truth": str((trials["value"] <= trials["truth"]).sum()),
        "at_least under truth": str((trials["at_least"] <= trials["truth"]).sum()),
    }


def table(arguments: Namespace, names: tuple[str, ...], seeds: list[int], by_row: bool) -> pd.DataFrame:
    rows = {}
    for name in names:
        keys = [{"problem": name, "by row": by_row, "seed": seed} for seed in seeds]
        folder = arguments.results / "held_out"
        trials = [remembered(folder, key, partial(trial, name, key["seed"], by_row)) for key in keys]
        rows[name] = summarised(pd.DataFrame(trials))
    return pd.DataFrame(rows).T


def main() -> None:
    arguments = options(__doc__, seeds=100, data=False).parse_args()
    torch.set_num_threads(arguments.threads)
    seeds, few = arguments.seeds, arguments.seeds[:CONTROL_TRIALS]
    print_table(f"The library's split, {len(seeds)} trials", table(arguments, tuple(PROBLEMS), seeds, False))
    print_table(f"A random split by row, {len(few)} trials", table(arguments, LEAKY, few, by_row=True))


if __name__ == "__main__":
    main()
