"""Whole runs by the clock: the command on a real table, a sweep on several cores, and the end of a fit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import pandas as pd
import torch
from sklearn.datasets import load_digits

import pyro_ib as ib
from benchmarks.common import ROOT, options, print_table, summary

COMMAND = "from pyro_ib.cli import main; main.main()"


def fitted(arguments: Namespace, seed: int) -> tuple[float, float]:
    """Return the seconds of ``pyro-ib fit vib``, and its R² on the test rows."""
    table, threads = arguments.data.absolute() / "tables" / "diamonds.csv", str(arguments.threads)
    with tempfile.TemporaryDirectory() as out:
        call = [sys.executable, "-c", COMMAND, "fit", "vib", table, "--target", "price", "--out", out]
        start, env = time.perf_counter(), {**os.environ, "OMP_NUM_THREADS": threads}
        subprocess.run([*call, "--seed", str(seed)], cwd=ROOT, env=env, check=True, capture_output=True)
        return time.perf_counter() - start, json.loads(Path(out, "metrics.json").read_text())["r2"]


def command(arguments: Namespace) -> None:
    table = pd.DataFrame([fitted(arguments, seed) for seed in arguments.seeds], columns=["seconds", "R²"])
    table = table.agg(lambda column: summary(column, 4)).to_frame("diamonds").T
    print_table(f"pyro-ib fit vib, {arguments.threads} threads, seeds {arguments.seeds}", table)


def sweep(arguments: Namespace) -> None:
    data, rows, runs = load_digits(return_X_y=True), {}, []
    for jobs in (1, arguments.jobs):
        start = time.perf_counter()
        runs.append(ib.sweep(ib.VIB(64, 10), data, seeds=arguments.seeds, n_jobs=jobs, progress=False).runs)
        rows[f"n_jobs={jobs}"] = {"seconds": time.perf_counter() - start}
    table = pd.DataFrame(rows).T
    table["times as fast"] = table["seconds"].iloc[0] / table["seconds"]
    table["largest difference (nats)"] = [(each - runs[0]).abs().max().max() for each in runs]
    print_table(f"A sweep of {len(runs[0])} fits on digits", table.round(6))


def after_last_epoch(pair: ib.Pair, data: object, **settings: float) -> dict[str, float]:
    ends: list[float] = []
    start = time.perf_counter()
    ib.fit(
        pair, data, seed=0, progress=False, callback=lambda _: ends.append(time.perf_counter()), **settings
    )
    end = time.perf_counter()
    return {"seconds": end - start, "share after the last epoch": (end - ends[-1]) / (end - start)}


def ending(arguments: Namespace) -> None:
    x, y = load_digits(return_X_y=True)
    ib.fit(ib.VIB(64, 10), (x, y), epochs=1, progress=False)  # Late imports are paid once in a process.
    rows = {
        "VIB": after_last_epoch(ib.VIB(64, 10), (x, y)),
        "VIB, validation=0.2": after_last_epoch(ib.VIB(64, 10), (x, y), validation=0.2),
        "MIB": after_last_epoch(ib.MIB(32, 32), (x[:, :32], x[:, 32:])),
    }
    print_table("Default fits on digits", pd.DataFrame(rows).T.round(3))


PARTS = {"command": command, "sweep": sweep, "ending": ending}


def main() -> None:
    parser = options(__doc__, seeds=2)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
