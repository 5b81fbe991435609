"""The estimators with their defaults, beside scikit-learn's HistGradientBoosting, by cross-validation."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold

import pyro_ib as ib
from benchmarks.common import by_case, options

BUNDLED = {"digits": load_digits, "breast cancer": load_breast_cancer, "diabetes": load_diabetes}
FILES = ["mpg mpg", "mpg origin", "horse-colic 23", "taxis payment", "diamonds price", "diamonds cut"]
SAMPLES = [
    "diamonds price 2500",
    "diamonds cut 1250",
    "diamonds clarity 1250",
    "winequality-red quality 1250",
]
"""Small tables, drawn from larger ones. The last is passed over unless its file is there."""
REGRESSIONS = ("diabetes", "mpg mpg", "diamonds price")
SMALL = 3000


def load(folder: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    if name in BUNDLED:
        return BUNDLED[name](return_X_y=True, as_frame=True)
    file, target, *rows = name.split()
    table = pd.read_csv(
        folder / "tables" / f"{file}.csv",
        header=None if target.isdigit() else 0,
        na_values="?",
        sep=";" if file.startswith("wine") else ",",
    )
    table = table.rename(columns=str).dropna(subset=target)
    if file.startswith("wine"):  # One row in seven repeats another, and would be in two folds at once.
        table = table.drop_duplicates()
    table = table.sample(int(rows[0]), random_state=0) if rows else table
    return table.drop(columns=target), table[target]


def for_trees(x: pd.DataFrame) -> pd.DataFrame:
    """Timestamps become numbers, and text becomes categories unless it has more than the trees take."""
    columns = {}
    for name, cells in x.items():
        if name in ("pickup", "dropoff"):
            columns[name] = pd.to_datetime(cells).astype("int64")
        elif pd.api.types.is_numeric_dtype(cells):
            columns[name] = cells
        elif cells.nunique() <= 255:
            columns[name] = cells.astype("category")
    return pd.DataFrame(columns)


def measure(arguments: Namespace, name: str, seed: int) -> dict[str, float]:
    """Small tables get ``--folds`` of the five folds of each seed's shuffle, and the others one."""
    (x, y), rows = load(arguments.data, name), []
    regression, plain = name.startswith(REGRESSIONS), for_trees(x)
    ours = ib.VIBRegressor if regression else ib.VIBClassifier
    peer = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
    for train, test in list(KFold(5, shuffle=True, random_state=seed).split(x))[
        : arguments.folds if len(x) < SMALL else 1
    ]:
        models = {"VIB": (ours(random_state=seed), x), "boosting": (peer(random_state=seed), plain)}
        models |= {} if arguments.no_control else {"β = 0": (ours(0.0, random_state=seed), x)}
        row = {
            k: m.fit(d.iloc[train], y.iloc[train]).score(d.iloc[test], y.iloc[test])
            for k, (m, d) in models.items()
        }
        if regression:
            low, high = models["VIB"][0].predict_interval(x.iloc[test]).T
            row["coverage of 90% intervals"] = np.mean((low <= y.iloc[test]) & (y.iloc[test] <= high))
            dear = (y.iloc[test] > y.quantile(0.95)).to_numpy()
            for key in ("VIB", "boosting"):
                model, table = models[key]
                row[f"top 5%, {key}"] = model.predict(table.iloc[test])[dear].sum() / y.iloc[test][dear].sum()
        rows.append(row)
    return pd.DataFrame(rows).mean().to_dict()


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--tables", nargs="+", default=[*BUNDLED, *FILES, *SAMPLES])
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--no-control", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    title = "Accuracy or R²" + " without a control" * arguments.no_control
    wine = (arguments.data / "tables/winequality-red.csv").exists()
    names = [name for name in arguments.tables if wine or not name.startswith("wine")]
    by_case(arguments, "tables", title, measure, {name: name for name in names})


if __name__ == "__main__":
    main()
