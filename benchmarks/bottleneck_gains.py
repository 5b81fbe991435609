"""Where a bottleneck gains over β = 0, brackets on known rates, the head's tails, and views with gaps."""

import math
from argparse import Namespace

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import pyro_ib as ib
from benchmarks.common import by_case, options
from benchmarks.vib_mnist import read_mnist

MODELS = {
    "VIB": (ib.VIB, None),
    "VIB, swept": (ib.VIB, "swept"),
    "CEB": (ib.CEB, None),
    "β = 0": (ib.VIB, 0.0),
}
VIEWS = ("fou", "fac", "kar", "pix", "zer", "mor")


def fitted(model: tuple, x: np.ndarray, y: np.ndarray, seed: int) -> ib.VIB:
    """Every fit keeps its best epoch on the same validation rows, whose labels are as wrong as the others."""
    x, held, y, held_y = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
    pair, beta = model[0](x.shape[1], y.max() + 1), model[1]
    if beta == "swept":
        return ib.sweep(
            pair, (x, y), [0.01, 0.03, 0.1], seeds=[seed], validation=(held, held_y), progress=False
        ).best
    ib.fit(pair, (x, y), beta, validation=(held, held_y), seed=seed, progress=False)
    return pair


def wrong_labels(arguments: Namespace, model: tuple, seed: int) -> dict[str, float]:
    x, test, y, truth = train_test_split(*load_digits(return_X_y=True), random_state=seed)
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(len(y)) < 0.3, (y + rng.integers(1, 10, len(y))) % 10, y)
    return {"accuracy": (fitted(model, x, y, seed).predict(test).argmax(1).numpy() == truth).mean()}


def rare_positives(arguments: Namespace, model: tuple, seed: int) -> dict[str, float]:
    """One digit, another for each seed, is 2% of 4,000 MNIST images."""
    (x, y), (test, truth) = (
        (images.view(-1, 14, 2, 14, 2).mean((2, 4)).flatten(1).numpy(), (labels == seed % 10).long().numpy())
        for images, labels in (read_mnist(arguments.data, part) for part in ("train", "t10k"))
    )
    rows = np.r_[np.flatnonzero(y)[:80], np.flatnonzero(1 - y)[:3920]]
    scored = np.r_[np.flatnonzero(truth)[:180], np.flatnonzero(1 - truth)]
    probabilities = fitted(model, x[rows], y[rows], seed).predict(test[scored])[:, 1]
    return {"average precision": average_precision_score(truth[scored], probabilities)}


def rare_digits(arguments: Namespace, model: tuple, seed: int) -> dict[str, float]:
    """The same on scikit-learn's digits, where 25 of about 1,000 rows are positive."""
    x, test, y, truth = train_test_split(*load_digits(return_X_y=True), test_size=0.4, random_state=seed)
    positive = y == 9 - seed % 10
    rows = np.r_[np.flatnonzero(positive)[:25], np.flatnonzero(~positive)]
    probabilities = fitted(model, x[rows], positive[rows].astype(int), seed).predict(test)[:, 1]
    return {"average precision": average_precision_score(truth == 9 - seed % 10, probabilities)}


def channel(noise: float) -> ib.Pair:
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(torch.zeros_like(x), 3.0).to_event(1))

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(x, noise).to_event(1))

    return ib.Pair(model, guide)


def coverage(arguments: Namespace, case: tuple, seed: int) -> dict[str, float]:
    """Each seed makes 20 trials of Z = X + noise, under a prior that is too wide."""
    kind, width, noise, rows = case
    torch.manual_seed(seed)
    pair, found = channel(noise), []
    truth = width * math.log(1 + noise**-2) / 2 if kind == "Gaussian" else math.log(width)
    for trial in range(20):
        x = torch.randn(rows, width) if kind == "Gaussian" else torch.randint(width, (rows, 1)).float()
        bounds = pair.bounds(x, draws=1, seed=20 * seed + trial)
        low, high = bounds.bracket
        found.append((low <= truth <= high, truth, low, high, bounds.rate.value))
    return dict(zip(("held", "truth", "lower end", "upper end", "KL"), np.mean(found, 0), strict=True))


CHANNELS = {
    "1 Gaussian, 200 rows": ("Gaussian", 1, 1.0, 200),
    "4 Gaussians, 1,000 rows": ("Gaussian", 4, 0.5, 1000),
    "8 Gaussians, 1,000 rows": ("Gaussian", 8, 0.3, 1000),
    "8 classes, 500 rows": ("classes", 8, 0.05, 500),
}


def many_views(arguments: Namespace, labels: int | None, seed: int) -> dict[str, float]:
    """Each row lacks three of its six views, in training and in the test."""
    files = [
        np.loadtxt(arguments.data / f"multiview/mfeat/mfeat-{v}.csv", delimiter=",", skiprows=1)
        for v in VIEWS
    ]
    y, rng = files[0][:, -1].astype(int), np.random.default_rng(seed)
    present = rng.random((len(y), 6)).argsort(1) < 3
    views = [np.where(present[:, [n]], file[:, :-1], np.nan) for n, file in enumerate(files)]
    train, test = train_test_split(np.arange(len(y)), stratify=y, random_state=seed)

    def probed(codes: np.ndarray, rows: np.ndarray = train, scored: np.ndarray = test) -> float:
        few = {} if labels is None else {"labels_per_class": labels}
        return ib.linear_probe(codes[rows], y[rows], codes[scored], y[scored], **few).mean()

    found = {}
    for name, beta in (("MIB", None), ("β = 0", 0.0)):
        pair = ib.MIB(*(view.shape[1] for view in views))
        ib.fit(pair, tuple(view[train] for view in views), beta, seed=seed, progress=False)
        found[name] = probed(pair.encode(tuple(views), view=None).numpy())
    filled = [np.nan_to_num(StandardScaler().fit(view[train]).transform(view)) for view in views]
    having = (
        probed(view, train[has[train]], test[has[test]]) for view, has in zip(filled, present.T, strict=True)
    )
    return found | {
        "joined, means filled in": probed(np.hstack(filled)),
        "best single view": max(map(probed, filled)),
        "the same, on rows that have it": max(having),
    }


def head_tails(arguments: Namespace, scale: float | None, seed: int) -> dict[str, float]:
    x, new, y, truth = train_test_split(*load_digits(return_X_y=True), test_size=400, random_state=seed)
    ib.fit(pair := ib.VIB(64, 10), (x, y), epochs=30, seed=seed, progress=False)
    head = ib.bayesian_head(pair, (new, truth), seed=seed, prior_scale=scale)
    fits = torch.tensor(head["log_likelihood"]["y"].values).flatten(0, 1)
    left_out = math.log(len(fits)) - (-fits).logsumexp(0)
    return {
        "share with k over 0.7": (ib.pareto_k(-fits) > 0.7).double().mean().item(),
        "leave-one-out density": left_out.mean().item(),
    }


PARTS = {
    "head": (
        "The Bayesian head on 400 digits",
        head_tails,
        {"default prior": None, "a standard deviation of 2.5": 2.5},
    ),
    "wrong": ("Digits with 30% wrong labels", wrong_labels, MODELS),
    "rare": ("Rare positives", rare_positives, MODELS),
    "few": ("Rare positives among few rows", rare_digits, MODELS),
    "brackets": ("Brackets on known rates", coverage, CHANNELS),
    "views": ("Six views, half missing", many_views, {"5 labels a class": 5, "all labels": None}),
}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for part in arguments.parts:
        by_case(arguments, "bottleneck_gains", *PARTS[part])


if __name__ == "__main__":
    main()
