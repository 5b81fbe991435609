"""MIB on MNIST without labels, then linear probes with few, beside MV-InfoMax and InfoMax."""

import time
from argparse import Namespace
from functools import partial

import pandas as pd
import torch
from torch import nn

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.vib_mnist import read_mnist

METHODS = ("MIB", "MV-InfoMax", "InfoMax")
LABELS = {1: 100, 10: 20, 100: 5}
"""Labels for each class, and how many random choices of them are averaged."""


def measure(arguments: Namespace, method: str, seed: int) -> dict[str, float]:
    (x, y), (x_test, y_test) = (read_mnist(arguments.data, part) for part in ("train", "t10k"))
    if arguments.validate:
        x, y, x_test, y_test = x[:50_000], y[:50_000], x[50_000:], y[50_000:]
    x, x_test = x.view(-1, 1, 28, 28), x_test.view(-1, 1, 28, 28)
    pair = ib.MIB((1, 28, 28), augment=nn.Identity() if method == "InfoMax" else None)
    start = time.perf_counter()
    ib.fit(pair, x, None if method == "MIB" else 0.0, arguments.epochs, seed=seed, device=arguments.device)
    print(f"{method}, seed {seed}: {time.perf_counter() - start:.0f} s on {arguments.threads} threads")
    probe = partial(ib.linear_probe, pair.encode(x), y, pair.encode(x_test), y_test, seed=seed)
    return {
        f"{count} a class": 100 * probe(count, repeats=repeats).mean() for count, repeats in LABELS.items()
    }


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--validate", action="store_true", help="score on the last 10,000 training images")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    fixed = {"split": "validation" if arguments.validate else "test", "epochs": arguments.epochs}
    runs = [
        remembered(
            arguments.results / "mib_mnist",
            {**fixed, "method": method, "seed": seed},
            partial(measure, arguments, method, seed),
        )
        for seed in arguments.seeds
        for method in arguments.methods
    ]
    table = pd.DataFrame(runs).drop(columns=[*fixed, "seed"]).groupby("method", sort=False).agg(summary)
    print_table(f"Accuracy (%) on {fixed['split']} images by labels a class, seeds {arguments.seeds}", table)


if __name__ == "__main__":
    main()
