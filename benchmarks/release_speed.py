"""Each method's step beside that of an earlier release. Two processes take turns, an epoch at a time."""

import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import torch

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import ROOT, options, print_table, released

TURNS = 40
CASES = (
    "VIB",
    "VIB, own encoder",
    "VIB, stock SVI",
    "MIB",
    "VDB",
    "VGAN",
    "DiscreteIB",
    "GIB",
    "GIB.paper",
    "DGI",
)


def work(case: str, folder: Path) -> None:
    """Train, and after each epoch print its time and wait for the next turn."""
    x, y, started = torch.randn(2560, 64), torch.arange(2560) % 10, [0.0]

    def turn(_: Any = None) -> None:
        print(time.perf_counter() - started[0], flush=True)
        input()
        started[0] = time.perf_counter()

    if case == "VIB, stock SVI":
        pair = ib.VIB(64, 10)
        svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({}), ib.BetaELBO(0.01))
        for _ in range(TURNS):
            turn([svi.step(*batch) for batch in zip(x.split(128), y.split(128), strict=True)])
        return
    on_graph = case.startswith(("GIB", "DGI"))
    cora = graphs.changed(graphs.load(folder, "Cora"), val_mask=None) if on_graph else None
    pair, data = {
        "VIB": lambda: (ib.VIB(64, 10), (x, y)),
        "VIB, own encoder": lambda: (
            ib.VIB(64, 10, encoder=type("Own", (torch.nn.Linear,), {})(64, 64)),
            (x, y),
        ),
        "MIB": lambda: (ib.MIB(64, 64), (x, x + torch.randn_like(x))),
        "VDB": lambda: (ib.VDB(64), (x.repeat(2, 1), y.repeat(2) < 5)),
        "VGAN": lambda: (ib.VGAN(64), x),
        "DiscreteIB": lambda: (ib.DiscreteIB(torch.rand(32, 8).numpy(), 4), None),
        "GIB": lambda: (ib.GIB(1433, 7), cora),
        "GIB.paper": lambda: (ib.GIB.paper(1433, 7), cora),
        "DGI": lambda: (ib.DGI(1433), cora),
    }[case]()
    ib.fit(pair, data, epochs=TURNS, seed=0, progress=False, callback=turn)


def race(case: str, trees: list[Path], folder: Path) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "--data", str(folder), "--work", case]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = [
        subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(tree)}, **pipes) for tree in trees
    ]
    times: list[list[float]] = [[], []]
    for number in range(TURNS):
        for side, own in zip(sides, times, strict=True):
            if number:
                side.stdin.write("\n")
            own.append(float(side.stdout.readline()))
    for side in sides:
        side.communicate("\n")
    ratios = pd.Series([before / now for before, now in zip(*times, strict=True)][3:])
    return {
        "ms an epoch": 1000 * statistics.median(times[1][3:]),
        "times as fast": ratios.median(),
        "lower quartile": ratios.quantile(0.25),
        "upper quartile": ratios.quantile(0.75),
    }


def main() -> None:
    parser = options(__doc__, seeds=1)
    parser.add_argument("--release", default="8e050f7", help="the commit to compare with")
    parser.add_argument("--only", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--work", choices=CASES, help="be one side of a race")
    arguments = parser.parse_args()
    if arguments.work:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        return work(arguments.work, arguments.data)
    with released(arguments.release) as old:
        table = pd.DataFrame({case: race(case, [old, ROOT], arguments.data) for case in arguments.only}).T
    print_table(f"Beside {arguments.release}, one thread", table.round(2))


if __name__ == "__main__":
    main()
