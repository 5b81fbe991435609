"""Processor time and peak memory on long, wide and sparse tables. Each run is a new process."""

import multiprocessing
import resource
import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from typer.testing import CliRunner

from benchmarks.common import options, print_table
from pyro_ib.cli.main import app
from pyro_ib.cli.tasks import job_class
from pyro_ib.tables.estimators import VIBClassifier

GROWTH = 10
ALLOWED = 12
SHAPES = {
    "rows": [(10_000, 10), (100_000, 10)],
    "columns": [(500, 300), (500, 3000)],
    "wide": [(250, 20_000)],
}
"""The rows and columns of each part's tables. The last is at the limit on columns."""
SPARSE_SHAPE = 50_000, 20_000
WORDS_IN_A_ROW = 40
GRAPH = "--nodes table.csv --edges edges.csv"
COMMANDS = {
    "vib": ("table.csv --target y --id name", "predict run table.csv"),
    "ceb": ("table.csv --target y --id name", "predict run table.csv"),
    "dib": ("table.csv --target y --id name", "predict run table.csv"),
    "mib": ("table.csv other.csv --target y --id name", "embed run table.csv"),
    "gib-bern": (f"{GRAPH} --target y", f"predict run {GRAPH}"),
    "dgi": (f"{GRAPH} --target y", f"embed run {GRAPH}"),
}
"""Each method's arguments for ``fit``, and a command that uses the run."""


def write(folder: Path, rows: int, columns: int, seed: int) -> None:
    """Write numbers and categories, 7 to 3, with a narrow second view and four edges for each row."""
    stream = np.random.default_rng(seed)
    numbers = stream.normal(5, 1, (rows, columns)).round(2)
    words = np.array(["good", "fair", "poor", "new"])
    names = np.array([f"n{row}" for row in range(rows)])
    y = np.where(numbers[:, 2] + numbers[:, 3] > 10, "high", "low")
    cells = {f"x{i}": numbers[:, i] if i % 10 < 7 else stream.choice(words, rows) for i in range(2, columns)}
    pd.DataFrame({"name": names, "y": y, **cells}).to_csv(folder / "table.csv", index=False)
    other = pd.DataFrame({"name": names, "a": numbers[:, 0], "b": numbers[:, 2]})
    other.to_csv(folder / "other.csv", index=False)
    edges = pd.DataFrame(stream.choice(names, (4 * rows, 2)), columns=["source", "target"])
    edges.to_csv(folder / "edges.csv", index=False)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measured(work: Callable[[], dict[str, float]], threads: int) -> dict[str, float]:
    """Return what ``work`` costs, and the figures that it returns."""
    torch.set_num_threads(threads)
    before, start = peak_gigabytes(), time.process_time()
    figures = work()
    return {
        "processor time (s)": time.process_time() - start,
        "peak (GB)": peak_gigabytes(),
        "above the imports (GB)": peak_gigabytes() - before,
        **figures,
    }


def run_command(command: str, folder: Path) -> dict[str, float]:
    with chdir(folder):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return {}


def fit_sparse(seed: int, device: str) -> dict[str, float]:
    """Fit counts of words. The class says whether a row's first few come from the even or the odd columns."""
    stream = np.random.default_rng(seed)
    (rows, columns), tested, telling = SPARSE_SHAPE, 2000, 4
    odd = stream.integers(2, size=rows + tested)
    words = stream.integers(columns, size=(rows + tested, WORDS_IN_A_ROW))
    words[:, :telling] = 2 * stream.integers(500, size=(rows + tested, telling)) + odd[:, None]
    places = np.arange(rows + tested).repeat(WORDS_IN_A_ROW), words.ravel()
    x = sparse.csr_array((np.ones(words.size, np.float32), places), (rows + tested, columns))
    y = np.where(odd, "odd", "even")
    model = VIBClassifier(epochs=1, random_state=seed, device=device).fit(x[:rows], y[:rows])
    return {"accuracy": model.score(x[rows:], y[rows:])}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A fork has the imports already, so they are not timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def costs(rows: int, columns: int, method: str, arguments: Namespace) -> pd.DataFrame:
    """Return the costs of fitting a table, and of using the run on it."""
    found = {}
    fitting, using = COMMANDS[method]
    with tempfile.TemporaryDirectory() as name:
        in_new_process(write, Path(name), rows, columns, arguments.seeds[0])
        for command in (f"fit {method} {fitting} --epochs 1 --out run", f"{using} --out answers.csv"):
            work = partial(run_command, f"{command} --device {arguments.device}", Path(name))
            label = f"{command.split()[0]} {method}"
            found[label] = in_new_process(measured, work, arguments.threads)
            print(f"{label}, {rows:,} × {columns:,}: {found[label]}", file=sys.stderr, flush=True)
    return pd.DataFrame(found).T


def main() -> None:
    parser = options(__doc__, seeds=1, data=False)
    parser.add_argument("--parts", nargs="+", default=["rows", "columns"], choices=[*SHAPES, "sparse"])
    parser.add_argument("--methods", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    arguments = parser.parse_args()
    for module in ("pyro_ib.cli.fitting", "pyro_ib.cli.applying", "arviz"):
        resolve_name(module)
    for method in arguments.methods:
        resolve_name(job_class(method).task_class)

    if "sparse" in arguments.parts:
        work = partial(fit_sparse, arguments.seeds[0], arguments.device)
        found = in_new_process(measured, work, arguments.threads)
        print_table("sparse, one epoch", pd.DataFrame({"VIBClassifier": found}).T.round(2))
    worst = 0.0
    for part, method in product([part for part in arguments.parts if part in SHAPES], arguments.methods):
        tables = {
            f"{rows:,} × {columns:,}": costs(rows, columns, method, arguments)
            for rows, columns in SHAPES[part]
        }
        if len(tables) == 2:
            small, large = tables.values()
            tables["ratio"] = large / small
            worst = max(worst, tables["ratio"].max(axis=None))
        table = pd.concat([each.add_suffix(f", {title}", axis=0) for title, each in tables.items()])
        print_table(f"{part}: {method}, one epoch, {arguments.threads} threads", table.round(2))
    if worst > ALLOWED:
        raise SystemExit(
            f"{GROWTH} times the table cost {worst:.1f} times as much, over the {ALLOWED} allowed"
        )


if __name__ == "__main__":
    main()
