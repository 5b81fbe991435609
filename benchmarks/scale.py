"""Time and peak memory as graphs and tables grow. Each case runs in a new process."""

import multiprocessing
import resource
import tempfile
import time
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table
from benchmarks.vib_mnist import read_mnist


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def timed(pair: Any, data: Any, epochs: int | None, **settings: Any) -> dict[str, float]:
    times = [time.perf_counter()]
    ib.fit(
        pair,
        data,
        epochs=epochs,
        seed=0,
        progress=False,
        callback=lambda _: times.append(time.perf_counter()),
        **settings,
    )
    return {
        "whole fit (s)": times[-1] - times[0],
        "an epoch (s)": np.median(np.diff(times)[1:]) if len(times) > 2 else np.nan,
    }


def graph(arguments: Namespace, method: str, edges: int | None) -> dict[str, float]:
    """Full batch up to 10⁶ edges, and one epoch of minibatches beyond. No number means Facebook's pages."""
    data = graphs.load(arguments.data, "Facebook") if edges is None else graphs.generated(edges // 10, edges)
    pair = ib.DGI(data.num_features) if method == "DGI" else ib.GIB(data.num_features, int(data.y.max()) + 1)
    large = edges is not None and edges > 10**6
    settings = {"batch_size": 1024} if large else {}
    row = timed(pair, data, 1 if large else None if edges is None and method == "GIB" else 6, **settings)
    if method == "GIB" and (large or edges is None):
        right = pair.predict(data, **({"batch_size": 20_000} if large else {})).argmax(-1) == data.y
        row["accuracy"] = right[~data.train_mask if large else data.test_mask].float().mean().item()
    return row


def table(arguments: Namespace, copies: int) -> dict[str, float]:
    """The command's reading and fitting, on copies of the diamonds table."""
    from pyro_ib.cli.tasks.vib import VIBTask
    from pyro_ib.cli.tasks.vib_options import VIBJob

    header, *rows = (arguments.data / "tables" / "diamonds.csv").read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_text(header + "".join(rows) * copies)
        start = time.perf_counter()
        task = VIBTask(VIBJob(command="fit", method="vib", table=path, target="price", out=Path(folder)))
    reading = time.perf_counter() - start
    return {
        "reading (s)": reading,
        **timed(task.build(), task.data, 3, batch_size=task.settings["batch_size"]),
    }


def export(arguments: Namespace, latent: int) -> dict[str, float]:
    found = ib.to_arviz(ib.VIB(784, 10, latent=latent), read_mnist(arguments.data, "t10k"))
    return {"draws": found["posterior"].sizes["draw"]}


def measure(arguments: Namespace, function: Any, *case: Any) -> dict[str, float]:
    torch.set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")
    before = peak()
    return {**function(arguments, *case), "peak (GB)": peak(), "above the imports (GB)": peak() - before}


PARTS: dict[str, dict[str, tuple]] = {
    "graphs": {f"{m}, {e:,} edges": (graph, m, e) for m in ("GIB", "DGI") for e in (10**4, 10**5, 10**6)},
    "facebook": {f"{m}, Facebook pages": (graph, m, None) for m in ("GIB", "DGI")},
    "minibatches": {f"{m}, 10,000,000 edges": (graph, m, 10**7) for m in ("GIB", "DGI")},
    "tables": {f"diamonds, {copies} times": (table, copies) for copies in (1, 10)},
    "export": {f"to_arviz on MNIST's test set, a code of {width}": (export, width) for width in (32, 256)},
}


def main() -> None:
    parser = options(__doc__, seeds=1)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for part in arguments.parts:
            cases = {name: case for name, case in PARTS[part].items() if arguments.only in name}
            rows = {name: pool.apply(measure, (arguments, *case)) for name, case in cases.items()}
            print_table(f"{part}, {arguments.threads} threads", pd.DataFrame(rows).T.round(3))


if __name__ == "__main__":
    main()
