"""A code that forgets a column: what probes still recover of it, and what that costs in accuracy."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.vib_mnist import read_mnist

WEIGHTS = (1, 10, 100)


def scanners(folder: Path, rng: np.random.Generator) -> tuple:
    """Digits from three made-up scanners: plain, faint on grey, and shifted by two pixels."""
    x, y = (each[:20_000].numpy() for each in read_mnist(folder, "train"))
    x, group = x.reshape(-1, 14, 2, 14, 2).mean((2, 4)), rng.integers(3, size=len(y))
    x[group == 1] = 0.2 + 0.6 * x[group == 1]
    x[group == 2] = np.roll(x[group == 2], 1, 2)
    return x.reshape(len(x), -1), y, group


def bikes(folder: Path, rng: np.random.Generator) -> tuple:
    """Whether an hour is busy, without the season, which the temperature gives away and which helps."""
    table = pd.read_csv(folder / "tables/bikeshare.csv")
    x = table[["yr", "hr", "weekday", "workingday", "weathersit", "temp", "atemp", "hum", "windspeed"]]
    return (
        x.to_numpy(np.float32),
        (table["cnt"] > table["cnt"].median()).to_numpy(int),
        table["season"].to_numpy() - 1,
    )


def diamonds(folder: Path, rng: np.random.Generator) -> tuple:
    """The cut, without whether the stone weighs a carat, which its size gives away."""
    table = (
        pd.read_csv(folder / "tables/diamonds.csv")
        .query("0 < y < 12 and 0 < z < 8")
        .sample(20_000, random_state=0)
    )
    x = table[["depth", "table", "x", "y", "z", "price"]].to_numpy(np.float32)
    return x, pd.factorize(table["cut"])[0], (table["carat"] >= 1).to_numpy(int)


SETS = {"digits, by scanner": scanners, "busy hours, by season": bikes, "diamonds' cut, by size": diamonds}


def measure(arguments: Namespace, name: str, weight: float, seed: int) -> dict[str, float]:
    x, y, group = SETS[name](arguments.data, np.random.default_rng(seed))
    train, test = train_test_split(np.arange(len(y)), test_size=0.25, random_state=seed)
    pair = ib.VIB(x.shape[1], y.max() + 1, num_groups=group.max() + 1, forgetting=weight or 1)
    data = x[train], y[train], group[train]
    ib.fit(pair, data, None if weight else 0.0, validation=0.15, seed=seed, progress=False)
    right = {"accuracy": pair.predict(x[test]), "told the group": pair.predict((x[test], None, group[test]))}
    found = {key: (probabilities.argmax(1).numpy() == y[test]).mean() for key, probabilities in right.items()}
    return {
        key: 100 * value
        for key, value in {**found, **ib.group_probe(pair.encode(x[test]), group[test])}.items()
    }


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=list(SETS))
    parser.add_argument("--weights", type=float, nargs="+", default=[0, *WEIGHTS], help="0 stands for β = 0")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    table = pd.DataFrame(
        remembered(
            arguments.results / "forgetting",
            {"set": name, "forgetting": float(weight), "seed": seed},
            partial(measure, arguments, name, weight, seed),
        )
        for seed in arguments.seeds
        for name in arguments.sets
        for weight in arguments.weights
    )
    groups = table.drop(columns=["seed", "luck"]).groupby(["set", "forgetting"], sort=False)
    cells = groups.agg(summary)
    cells.index = [f"{name}, {f'{weight:g}' if weight else 'β = 0'}" for name, weight in cells.index]
    print_table(f"Accuracy and the probes' balanced accuracy (%), seeds {arguments.seeds}", cells)


if __name__ == "__main__":
    main()
