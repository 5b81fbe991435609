"""Options, stored results and tables, shared by the benchmarks."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

ROOT = Path(__file__).parents[1]


def options(description: str | None, seeds: int, data: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=data, help="the folder of data sets")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(seeds)))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("benchmarks/results"),
        help="where finished runs are kept and reused; empty it after changing the code",
    )
    return parser


@contextmanager
def released(commit: str) -> Iterator[Path]:
    """Yield a folder with the code of an earlier commit."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


def remembered(folder: Path, key: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return ``key`` and what ``measure`` gives, from ``folder`` if that run has finished before."""
    path = folder / ("_".join(str(part).replace(" ", "-") for part in key.values()) + ".json")
    if not path.exists():
        row = {**key, **measure()}
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(row))
    return json.loads(path.read_text())


def summary(values: pd.Series, digits: int = 1) -> str:
    """Return the mean and the standard deviation over seeds."""
    values = values.dropna()
    if len(values) < 2:
        return "".join(f"{value:.{digits}f}" for value in values)
    return f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"


def print_table(title: str, table: pd.DataFrame) -> None:
    """Print a table as Markdown."""
    rows = [["", *table.columns], ["---"] * (len(table.columns) + 1)]
    rows += [[name, *row] for name, row in table.fillna("").iterrows()]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, row)) + " |" for row in rows), sep="\n")


def variants(name: str, plain: str, penalty: float) -> dict[str, dict[str, float | None]]:
    """Return the arguments of a method and of its controls."""
    return {
        plain: {"max_rate": None, "gradient_penalty": 0.0},
        f"{plain}-GP": {"max_rate": None, "gradient_penalty": penalty},
        name: {"gradient_penalty": 0.0},
        f"{name}-GP": {"gradient_penalty": penalty},
    }


def by_case(
    arguments: argparse.Namespace, folder: str, title: str, measure: Callable, cases: dict[Any, Any]
) -> None:
    """Print a row for each case, from ``measure(arguments, case, seed)``."""
    runs = [
        remembered(
            arguments.results / folder,
            {"title": title, "case": name, "seed": seed},
            partial(measure, arguments, case, seed),
        )
        for seed in arguments.seeds
        for name, case in cases.items()
    ]
    table = pd.DataFrame(runs).drop(columns=["title", "seed"]).groupby("case", sort=False)
    print_table(f"{title}, seeds {arguments.seeds}", table.agg(partial(summary, digits=3)))
