"""Time and peak memory of the command as a table grows tenfold. Each run is a new process."""

import contextlib
import io
import multiprocessing
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.common import options, print_table
from pyro_ib.cli import applying, fitting
from pyro_ib.cli.options import Job

GROWTH, ALLOWED = 10, 12
SHAPES = {"rows": [(20_000, 10), (200_000, 10)], "columns": [(1000, 200), (1000, 2000)]}
LARGE = (1_450_000, 10)
"""A file of about 67 MB."""


def write(path: Path, rows: int, columns: int, seed: int) -> None:
    """Write numbers and categories, 7 to 3, and a copy whose header is in another letter case."""
    rng = np.random.default_rng(seed)
    numbers, words = rng.normal(5, 1, (rows, columns)).round(2), np.array(["good", "fair", "poor", "new"])
    cells = {f"x{i}": numbers[:, i] if i % 10 < 7 else rng.choice(words, rows) for i in range(1, columns)}
    table = pd.DataFrame({"y": (numbers[:, 1] * numbers[:, 2] + numbers[:, 0]).round(1), **cells})
    header, body = table.to_csv(index=False).split("\n", 1)
    path.write_text(f"{header}\n{body}")
    path.with_name("new.csv").write_text(f"{header.upper()}\n{body}")


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure(command: str, folder: Path, threads: int, device: str) -> dict[str, float]:
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    before, start = peak(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if command == "fit":
            job = Job(
                "fit", "vib", folder / "table.csv", out=folder / "run", target="y", epochs=1, device=device
            )
            fitting.run(job)
        else:
            job = Job(command, "", folder / "new.csv", out=folder / f"{command}.csv", device=device)
            applying.run(job, folder / "run", 0)
    return {
        "time (s)": time.perf_counter() - start,
        "peak (GB)": peak(),
        "above the imports (GB)": peak() - before,
    }


def main() -> None:
    parser = options(__doc__, seeds=1, data=False)
    parser.add_argument("--parts", nargs="+", default=list(SHAPES), choices=[*SHAPES, "large"])
    arguments, worst = parser.parse_args(), 0.0
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for part in arguments.parts:
            found: dict[str, dict[str, dict[str, float]]] = {"fit": {}, "predict": {}, "embed": {}}
            for rows, columns in SHAPES.get(part, [LARGE]):
                with tempfile.TemporaryDirectory() as name:
                    pool.apply(write, (path := Path(name, "table.csv"), rows, columns, arguments.seeds[0]))
                    size = f"{rows:,} × {columns:,}, {path.stat().st_size / 1e6:.0f} MB"
                    for command, runs in found.items():
                        runs[size] = pool.apply(
                            measure, (command, path.parent, arguments.threads, arguments.device)
                        )
            tables = {command: pd.DataFrame(runs).T for command, runs in found.items()}
            for table in tables.values() if part in SHAPES else ():
                table.loc["ratio"] = table.iloc[1] / table.iloc[0]
                worst = max(worst, table.loc["ratio"].max())
            joined = pd.concat(table.add_prefix(f"{command}, ", axis=0) for command, table in tables.items())
            print_table(f"{part}, one epoch, {arguments.threads} threads", joined.round(2))
    if worst > ALLOWED:
        raise SystemExit(
            f"{GROWTH} times the table cost {worst:.1f} times as much, over the {ALLOWED} allowed"
        )


if __name__ == "__main__":
    main()
