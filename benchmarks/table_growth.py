"""Processor time and peak memory of the command as a table grows tenfold. Each run is a new process."""

import multiprocessing
import resource
import shlex
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd
import torch
from typer.testing import CliRunner

from benchmarks.common import options, print_table
from pyro_ib.cli.main import app
from pyro_ib.cli.tasks import job_class

GROWTH = 10
ALLOWED = 12
SHAPES = {
    "rows": [(20_000, 10), (200_000, 10)],
    "columns": [(1000, 300), (1000, 3000)],
    "long": [(1_450_000, 10)],
    "wide": [(2500, 20_000)],
}
"""The rows and columns of each part's tables. The last is at the limits on columns and cells."""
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


def measure(command: str, folder: Path, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    before, start = peak_gigabytes(), time.process_time()
    with chdir(folder):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return {
        "processor time (s)": time.process_time() - start,
        "peak (GB)": peak_gigabytes(),
        "above the imports (GB)": peak_gigabytes() - before,
    }


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A fork has the imports already, so they are not timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def costs(rows: int, columns: int, arguments: Namespace) -> pd.DataFrame:
    found = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(write, folder, rows, columns, arguments.seeds[0])
        for method in arguments.methods:
            fitting, using = COMMANDS[method]
            fit = f"fit {method} {fitting} --epochs 1 --out {method}"
            use = f"{using.replace(' run ', f' {method} ')} --out {method}.csv"
            for command in (fit, use):
                label = f"{command.split()[0]} {method}"
                command += f" --device {arguments.device}"
                found[label] = in_new_process(measure, command, folder, arguments.threads)
    return pd.DataFrame(found).T


def main() -> None:
    parser = options(__doc__, seeds=1, data=False)
    parser.add_argument("--parts", nargs="+", default=["rows", "columns"], choices=SHAPES)
    parser.add_argument("--methods", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    arguments = parser.parse_args()
    for module in ("pyro_ib.cli.fitting", "pyro_ib.cli.applying", "arviz"):
        resolve_name(module)
    for method in arguments.methods:
        resolve_name(job_class(method).task_class)

    worst = 0.0
    for part in arguments.parts:
        tables = {
            f"{rows:,} × {columns:,}": costs(rows, columns, arguments) for rows, columns in SHAPES[part]
        }
        if len(tables) == 2:
            small, large = tables.values()
            tables["ratio"] = large / small
            worst = max(worst, tables["ratio"].max(axis=None))
        for title, table in tables.items():
            print_table(f"{part}: {title}, one epoch, {arguments.threads} threads", table.round(2))
    if worst > ALLOWED:
        raise SystemExit(
            f"{GROWTH} times the table cost {worst:.1f} times as much, over the {ALLOWED} allowed"
        )


if __name__ == "__main__":
    main()
