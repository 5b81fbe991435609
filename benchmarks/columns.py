"""``DistributedIB``: bits per column where the answer is known, and its choice of columns on real tables."""

import math
import time
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import mutual_info_regression
from sklearn.inspection import permutation_importance
from sklearn.model_selection import train_test_split

import pyro_ib as ib
from benchmarks.common import by_case, options

BIT = math.log(2)


def bits(rule, used: int, rng: np.random.Generator, rows: int) -> tuple:
    x = rng.integers(2, size=(rows, 10))
    x[:, used] = x[:, 0]
    return x.astype(np.float32), rule(x.T), 2


def gaussian(rng: np.random.Generator, rows: int) -> tuple:
    x = rng.standard_normal((rows, 10)).astype(np.float32)
    x[:, 3] = x[:, 0]
    return x, x[:, :3] @ [2, 1, 0.5] + 0.5 * rng.standard_normal(rows), None


KNOWN = {
    "XOR": (partial(bits, lambda x: x[0] ^ x[1], 2), 2),
    "majority of 3": (partial(bits, lambda x: (x[:3].sum(0) > 1).astype(int), 3), 3),
    "(a AND b) XOR (c OR d)": (partial(bits, lambda x: (x[0] & x[1]) ^ (x[2] | x[3]), 4), 4),
    "Gaussian, linear": (gaussian, 3),
}
"""Each table's first few columns decide its target. The next copies the first, and the rest are noise."""


def true_information(pair: ib.DistributedIB, x: np.ndarray, column: int) -> float:
    """Return I(X_j;Z_j) of the fitted code by brute force, over 2 values or 400 quantiles of the column."""
    binary = len(np.unique(x[:, column])) == 2
    values = torch.tensor([0.0, 1.0]) if binary else torch.special.ndtri((torch.arange(400) + 0.5) / 400)
    normal = pair.posterior(values[:, None].repeat(1, x.shape[1])).base_dist
    loc, scale = (
        each.view(len(values), x.shape[1], -1)[:, column].double() for each in (normal.loc, normal.scale)
    )
    z = loc + scale * torch.randn(40_000 // len(values), *loc.shape)
    posteriors = torch.distributions.Normal(loc, scale)
    densities = torch.cat([posteriors.log_prob(part[:, :, None]).sum(-1) for part in z.chunk(20)])
    own = densities.diagonal(0, 1, 2).numpy()
    return float(np.mean(own - logsumexp(densities.numpy(), -1)) + math.log(len(values)))


def known(arguments: Namespace, case: tuple, seed: int) -> dict[str, float]:
    (make, used), beta = case
    rng = np.random.default_rng(seed)
    x, y, classes = make(rng, 4000)
    pair, new = ib.DistributedIB(10, classes), make(rng, 4000)[0]
    ib.fit(pair, (x, y), beta, validation=0.2, seed=seed, progress=False)
    found = pair.feature_information(new) / BIT
    truth = np.array([true_information(pair, new, column) for column in range(10)]) / BIT
    return {
        "brackets that hold": np.mean((found["lower"] - 0.005 <= truth) & (truth <= found["upper"] + 0.005)),
        "widest": (found["upper"] - found["lower"]).max(),
        "second column": truth[1],
        "first and its copy": truth[0] + truth[used],
        "the lesser of those": min(truth[0], truth[used]),
        "most for noise": found["upper"].iloc[used + 1 :].max(),
    }


def table(arguments: Namespace, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    frame = pd.read_csv(arguments.data / "tables" / f"{name}.csv")
    if name == "diamonds":
        return frame.drop(columns="price"), frame["price"].to_numpy(float)
    return frame.drop(columns=["cnt", "casual", "registered", "instant", "dteday"]), frame["cnt"].to_numpy(
        float
    )


def chosen(arguments: Namespace, name: str, seed: int) -> dict[str, float]:
    frame, y = table(arguments, name)
    words = [column for column in frame if frame[column].dtype.kind not in "if"]
    coded = frame.assign(**{column: pd.factorize(frame[column])[0] for column in words})
    train, test = train_test_split(np.arange(len(y)), test_size=0.2, random_state=seed)
    fitted, held = train_test_split(train, test_size=0.15, random_state=seed)
    if arguments.validate:
        train, test = fitted, held

    def boosted(columns: list[str], rows: np.ndarray) -> HistGradientBoostingRegressor:
        model = HistGradientBoostingRegressor(
            categorical_features=[c in words for c in columns], random_state=seed
        )
        return model.fit(coded.loc[rows, columns], y[rows])

    wide = pd.get_dummies(frame, prefix_sep="=", dtype=float)
    groups = {c: [k for k, n in enumerate(wide) if n.partition("=")[0] == c] for c in frame}
    start, pair = time.perf_counter(), ib.DistributedIB(wide.shape[1], groups=groups)
    history = ib.fit(
        pair, (wide.iloc[fitted], y[fitted]), validation=(wide.iloc[held], y[held]), seed=seed, progress=False
    )
    found = {"seconds": time.perf_counter() - start}
    shuffled = permutation_importance(
        boosted(list(frame), fitted), coded.iloc[held], y[held], random_state=seed
    )
    discrete = [coded[column].nunique() < 25 for column in frame]
    alone = mutual_info_regression(coded.iloc[held], y[held], discrete_features=discrete, random_state=seed)
    orders = {
        "the path": pair.dropping_order(history).index,
        "the kept point": pair.feature_information(wide.iloc[held])["lower"].sort_values().index[::-1],
        "permutation": frame.columns[np.argsort(-shuffled.importances_mean)],
        "mutual_info": frame.columns[np.argsort(-alone)],
    }
    for top in (3, 5):
        for method, order in orders.items():
            columns = list(order[:top])
            found[f"top {top}, {method}"] = boosted(columns, train).score(coded.loc[test, columns], y[test])
    print(name, seed, {method: list(order[:5]) for method, order in orders.items()}, flush=True)
    return found


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--parts", nargs="+", default=["known", "tables"], choices=["known", "tables"])
    parser.add_argument("--validate", action="store_true", help="score the tables on validation rows")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if "known" in arguments.parts:
        cases = {
            name + note: (KNOWN[name], b) for name in KNOWN for note, b in (("", None), (", β = 0", 0.0))
        }
        by_case(arguments, "columns", "Bits", known, cases)
    if "tables" in arguments.parts:
        title = "R² of boosting on the chosen columns" + ", validation rows" * arguments.validate
        by_case(arguments, "columns", title, chosen, {name: name for name in ("bikeshare", "diamonds")})


if __name__ == "__main__":
    main()
