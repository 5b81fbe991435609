"""How well ``novelty`` finds rows that are unlike the training rows, beside other scores."""

from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.vib_mnist import read_mnist


def fashion(arguments: Namespace, seed: int) -> tuple:
    x, y = read_mnist(arguments.data, "train")
    rows = np.random.default_rng(seed).permutation(len(x))[:20_000]
    new = [read_mnist(arguments.data, "t10k", name)[0][:2000] for name in ("mnist", "fashion_mnist")]
    return x[rows].flatten(1).numpy(), y[rows].numpy(), *(each.flatten(1).numpy() for each in new)


def unseen_digits(arguments: Namespace, seed: int) -> tuple:
    """Each seed holds out another pair of classes."""
    x, y = load_digits(return_X_y=True)
    unseen = np.isin(y, np.random.default_rng(seed).choice(10, 2, replace=False))
    y = np.unique(y[~unseen], return_inverse=True)[1]
    train, test, y, _ = train_test_split(x[~unseen], y, stratify=y, random_state=seed)
    return train, y, test, x[unseen]


def moved(load, arguments: Namespace, seed: int) -> tuple:
    """A third of each test row's columns move by five standard deviations, up or down."""
    x, y = load(return_X_y=True)
    train, test, y, _ = train_test_split(x, y, stratify=y, random_state=seed)
    rng = np.random.default_rng(seed)
    chosen = rng.random(test.shape).argsort(1) < test.shape[1] // 3
    return train, y, test, test + 5 * train.std(0) * rng.choice([-1, 1], test.shape) * chosen


CASES = {
    "MNIST against Fashion-MNIST": fashion,
    "two held-out digit classes": unseen_digits,
    "breast cancer rows moved": partial(moved, load_breast_cancer),
    "wine rows moved": partial(moved, load_wine),
}


def measure(arguments: Namespace, case: str, seed: int) -> dict[str, float]:
    x, y, usual, novel = CASES[case](arguments, seed)
    pair, control = (ib.VIB(x.shape[1], int(y.max()) + 1) for _ in range(2))
    for each, beta in ((pair, None), (control, 0.0)):
        ib.fit(each, (x, y), beta, validation=0.2, seed=seed, progress=False)
    unvalidated = ib.VIB(x.shape[1], int(y.max()) + 1)
    unvalidated.remember((x, y))  # Without validation rows the score does not use the network.
    rows, truth = np.r_[usual, novel], np.arange(len(usual) + len(novel)) >= len(usual)
    scores = {
        "novelty": pair.novelty(rows),
        "novelty, β = 0": control.novelty(rows),
        "no validation": unvalidated.novelty(rows),
        "top probability": -pair.predict(rows).amax(1),
        "rate": pair.rates(rows),
        "isolation forest": -IsolationForest(random_state=seed).fit(x).score_samples(rows),
    }
    found = {name: roc_auc_score(truth, score) for name, score in scores.items()}
    for name in ("novelty", "no validation"):
        flagged = (scores[name] > pair.novelty_threshold).numpy()
        found[f"{name}: usual rows flagged"] = flagged[~truth].mean()
        found[f"{name}: others flagged"] = flagged[truth].mean()
    return found


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = [
        remembered(
            arguments.results / "novelty",
            {"case": case, "seed": seed},
            partial(measure, arguments, case, seed),
        )
        for case in arguments.cases
        for seed in arguments.seeds
    ]
    table = pd.DataFrame(runs).drop(columns="seed").groupby("case", sort=False)
    print_table(f"AUROC, seeds {arguments.seeds}", table.agg(partial(summary, digits=3)))


if __name__ == "__main__":
    main()
