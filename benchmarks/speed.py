"""A step of ``fit`` beside its peer's. Their epochs take turns in one process, and medians are compared."""

import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import pyro
import torch
from pyro import distributions as dist

import pyro_ib as ib
from benchmarks import graph_sets, graphs, peers
from benchmarks.common import options, print_table

BATCH = 128
BARE = {"particles": 1, "average": 0.0, "batch_size": BATCH}
"""The hand-written steps draw once for each row, and keep no average of the weights."""


class OwnProgram(ib.Program):
    """A user's own guide, or its model."""

    def __init__(self, observes: bool) -> None:
        super().__init__()
        self.observes, self.net = observes, peers.network([32, 10] if observes else [64, 128, 128, 64])

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        with pyro.plate("rows", len(x)):
            if self.observes:
                z = pyro.sample("z", dist.Normal(x.new_zeros(32), x.new_ones(32)).to_event(1))
                pyro.sample("y", dist.Categorical(logits=self.net(z)), obs=y)
            else:
                mean, raw = self.net(x).chunk(2, -1)
                pyro.sample("z", dist.Normal(mean, torch.nn.functional.softplus(raw) + 1e-5).to_event(1))


def raced(
    pair: Any, data: Any, peer: peers.Epoch, steps: int, device: str, epochs: int = 12, **settings: Any
) -> dict[str, float]:
    def now() -> float:
        if device.startswith("cuda"):
            torch.cuda.synchronize()
        return time.perf_counter()

    ours, theirs, started = [], [], [now()]

    def turn(_: Any) -> None:
        ours.append((middle := now()) - started[-1])
        peer()
        started.append(now())
        theirs.append(started[-1] - middle)

    with warnings.catch_warnings(action="ignore"):
        ib.fit(pair, data, epochs=epochs, seed=0, device=device, progress=False, callback=turn, **settings)
    own, other = (statistics.median(times[2:]) for times in (ours, theirs))
    ratios = sorted(b / a for a, b in zip(ours[2:], theirs[2:], strict=True))
    return {
        "ms": 1000 * own / steps,
        "the peer's ms": 1000 * other / steps,
        "times as fast": other / own,
        "least": ratios[0],
        "most": ratios[-1],
        "start-up (s)": ours[0] - own,
    }


def row_cases(device: str) -> dict[str, Callable[[], dict[str, float]]]:
    x, wide = torch.randn(50 * BATCH, 64, device=device), torch.rand(40 * BATCH, 784, device=device)
    y = torch.randint(10, (len(x),), device=device)
    views, sources, images = (x, x + torch.randn_like(x)), (x, (y < 5).float()), (wide, y[: len(wide)])

    def small() -> ib.VIB:
        return ib.VIB(64, 10, hidden=(128, 128)).to(device)

    def vib(**settings: Any) -> dict[str, float]:
        return raced(
            small(), (x, y), peers.vib([64, 128, 128], 32, (x, y), BATCH), 50, device, **BARE, **settings
        )

    def mnist(**settings: Any) -> dict[str, float]:
        pair, peer = (
            ib.VIB(784, 10, hidden=(1024, 1024), latent=256),
            peers.vib([784, 1024, 1024], 256, images, BATCH),
        )
        return raced(pair, images, peer, 40, device, **BARE, **settings)

    def mib(**settings: Any) -> dict[str, float]:
        pair = ib.MIB(64, 64, hidden=(128, 128), latent=32, dropout=0.0)
        return raced(pair, views, peers.mib(views, BATCH), 50, device, **BARE, **settings)

    def vdb(**settings: Any) -> dict[str, float]:
        return raced(ib.VDB(64), sources, peers.vdb(sources, BATCH), 50, device, **BARE, **settings)

    def against_svi(**settings: Any) -> dict[str, float]:
        return raced(small(), (x, y), peers.stock_svi(small(), x, y, BATCH, 4), 50, device, **settings)

    def own(**settings: Any) -> dict[str, float]:
        pair, twin = (ib.Pair(OwnProgram(True), OwnProgram(False)).to(device) for _ in range(2))
        return raced(pair, (x, y), peers.stock_svi(twin, x, y, BATCH, 1), 50, device, beta=0.01, **settings)

    cases = {
        "VIB, default fit / stock SVI": against_svi,
        "own Pair / stock SVI": own,
        "own Pair, replay=True / stock SVI": partial(own, replay=True),
    }
    for name, case in {"VIB": vib, "MNIST network": mnist, "MIB": mib, "VDB": vdb}.items():
        cases[f"{name} / by hand"] = case
        cases[f"{name}, compiled / by hand"] = partial(case, compile=True)
    cases["MNIST network, compiled in bfloat16 / by hand"] = partial(mnist, compile=True, bfloat16=True)
    return cases


def graph_cases(data: Any, device: str) -> dict[str, Callable[[], dict[str, float]]]:
    data = graphs.changed(data, val_mask=None).to(device)
    both = {"aib": 0.01, "xib": 0.001}
    return {
        "GIB.paper Cat / PyG's GAT": lambda: raced(
            ib.GIB.paper(data.num_features, 7), data, peers.gat(data), 1, device, 40, beta=both
        ),
        "GIB / PyG's GAT": lambda: raced(ib.GIB(data.num_features, 7), data, peers.gat(data), 1, device, 40),
        "DGI / PyG's": lambda: raced(ib.DGI(data.num_features), data, peers.dgi(data), 1, device, 40),
    }


def subgraph_cases(molecules: list[Any], device: str) -> dict[str, Callable[[], dict[str, float]]]:
    some = molecules[: 10 * 64]

    def case(shuffled: bool) -> dict[str, float]:
        pair = ib.SubgraphIB(some[0].num_features, 2, some[0].num_edge_features)
        peer = peers.subgraph(some, 64, pair.arguments["width"], pair.arguments["depth"], device, shuffled)
        return raced(pair, some, peer, 10, device, 20)

    return {
        "SubgraphIB / two passes in PyG": partial(case, True),
        "SubgraphIB / the same on fixed batches": partial(case, False),
    }


def report(cases: dict[str, Callable[[], dict[str, float]]], title: str) -> None:
    """Compile from an empty cache, so that the start-up is that of a first run."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        table = pd.DataFrame({name: case() for name, case in cases.items()}).T
    for name, row in table.iterrows():
        if (plain := name.replace(", compiled /", " /")) != name and plain in table.index:
            saved = (
                table.loc[plain, "ms"] / table.loc[plain, "the peer's ms"] * row["the peer's ms"] - row["ms"]
            )
            table.loc[name, "pays after (steps)"] = (
                round(1000 * row["start-up (s)"] / saved) if saved > 0 else math.inf
            )
    print_table(title, table.round(2))


def main() -> None:
    parser = options(__doc__, seeds=1)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names hold one of these")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cases = row_cases(arguments.device) | graph_cases(graphs.load(arguments.data, "Cora"), arguments.device)
    cases |= subgraph_cases(graph_sets.load(arguments.data, "Benzene")[0], arguments.device)
    chosen = {name: case for name, case in cases.items() if any(part in name for part in arguments.only)}
    report(chosen, f"One step, {arguments.threads} threads")


if __name__ == "__main__":
    main()
