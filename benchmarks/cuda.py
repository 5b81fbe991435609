"""Every method on a GPU: does it agree with the CPU, does it train, and how fast is it?

It makes its own data, and needs only torch, Pyro, PyG, pandas and scikit-learn.
"""

import copy
import math
import multiprocessing
import os
import time
import warnings
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from torch.overrides import TorchFunctionMode

import pyro_ib as ib
from benchmarks import graph_sets, graphs, speed
from benchmarks.common import options, print_table

DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal_", "uniform_"}


class CPUNoise(TorchFunctionMode):
    """Draws all noise on the CPU, so that two devices get the same."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name not in DRAWS:
            return function(*args, **kwargs)
        if isinstance(args[0], torch.Tensor):
            noise = function(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
            return args[0].copy_(noise) if name.endswith("_") else noise.to(args[0].device)
        return function(*args, **{**kwargs, "device": "cpu"}).to(kwargs.get("device") or "cpu")


@cache
def cases() -> dict[str, tuple[Any, Any]]:
    """Return each method with its data. Copy a pair before changing it."""
    torch.manual_seed(0)
    data = graphs.generated(300, 1500, 8)
    data.x = data.x + 3 * torch.nn.functional.one_hot(data.y, 8)  # So that a short run learns plainly.
    x, y = data.x, data.y
    return {
        "VIB": (ib.VIB(8, 7, hidden=(16,), prior=ib.MixturePrior(4)), (x, y)),
        "VIB with groups": (ib.VIB(8, 7, hidden=(16,), num_groups=2), (x, y, y % 2)),
        "CEB": (ib.CEB(8, 7, hidden=(16,)), (x, y)),
        "DistributedIB": (ib.DistributedIB(8, 7, hidden=(16,)), (x, y)),
        "SubgraphIB": (ib.SubgraphIB(1, 2), graph_sets.ba_2motifs(Path())[1]),
        "GIB-Bern": (ib.GIB(8, 7), data),
        "GIB.paper Cat": (ib.GIB.paper(8, 7, heads=2, components=5), data),
        "MIB": (ib.MIB(4, 4, hidden=(16,), dropout=0.0), (x[:, :4], x[:, 4:])),
        "DGI": (ib.DGI(8, 16, gaussian=True), data),
        "DGI, tuned": (ib.DGI(8, 16, preset="tuned"), data),
        "DGI, large graph": (ib.DGI(8, 16, preset="large_graph"), data),
        "VDB": (ib.VDB(8, gradient_penalty=0.1), (x, y < 3)),
        "VGAN": (ib.VGAN(8, hidden=(16,)), x),
        "own Pair": (ib.Pair(speed.OwnProgram(True), speed.OwnProgram(False)), (x.repeat(1, 8), y)),
        "DiscreteIB": (ib.DiscreteIB([[9, 1], [1, 9], [5, 5]]), None),
    }


def agreement(device: str) -> pd.DataFrame:
    """Fit each method on both devices in float64 with one noise, and raise unless the weights end alike."""
    rows = {}
    for name, (pair, data) in copy.deepcopy(cases()).items():
        pair.double().trained = True  # Its first weights would be drawn on each device, and differ.
        weights = []
        for where in ("cpu", device):
            twin = copy.deepcopy(pair)
            with CPUNoise():
                ib.fit(twin, data, epochs=2, seed=0, device=where, progress=False)
            weights.append(torch.nn.utils.parameters_to_vector(twin.parameters()).detach().cpu())
        torch.testing.assert_close(
            weights[0], weights[1], rtol=1e-5, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}"
        )
        rows[name] = {"largest difference from the CPU": (weights[0] - weights[1]).abs().max().item()}
    return pd.DataFrame(rows).T


def fall(name: str, device: str, **way: Any) -> float:
    """Return how far the distortion falls. Even this short a run is recorded, unless ``way`` says no."""
    pair, data = copy.deepcopy(cases()[name])
    with warnings.catch_warnings(), mock.patch("pyro_ib.inference.replay.WORTH_RECORDING", 0):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "the step is replayed without a CUDA graph")
        history = ib.fit(
            pair, data, epochs=40, learning_rate=0.01, seed=0, device=device, progress=False, **way
        )
    return history["distortion"].iloc[0] - history["distortion"].rolling(5).mean().min()


def modes(device: str) -> pd.DataFrame:
    """Train each method in each way that needs no compiler. A deterministic fit must repeat exactly."""
    rows: dict[str, dict[str, float]] = {}
    for name, (pair, data) in cases().items():
        ways: dict[str, Any] = {
            "plain": {"replay": False},
            "default": {},
            "deterministic": {"deterministic": True},
        }
        if hasattr(data, "edge_index"):
            ways["minibatches"] = {"batch_size": 300}
        if any(isinstance(each, torch.nn.Sequential) for each in pair.guide.modules()):
            ways["bfloat16"] = {"bfloat16": True}
        rows[name] = {way: fall(name, device, **given) for way, given in ways.items()}
        if fall(name, device, deterministic=True) != rows[name]["deterministic"]:
            raise AssertionError(f"a deterministic fit of {name} does not repeat")
    return pd.DataFrame(rows).T


def compiled(device: str, seconds: float) -> pd.Series:
    """Compile the methods side by side. One that is not done in time is left blank."""
    deadline, found = time.monotonic() + seconds, {}
    with multiprocessing.get_context("spawn").Pool(max(1, min(8, (os.cpu_count() or 1) // 2))) as pool:
        names = [name for name in cases() if name != "SubgraphIB"]  # Its batches differ in shape.
        runs = {name: pool.apply_async(fall, (name, device), {"compile": True}) for name in names}
        for name, run in runs.items():
            run.wait(max(0, deadline - time.monotonic()))
            found[name] = run.get() if run.ready() else math.nan
    return pd.Series(found)


def require_training(table: pd.DataFrame) -> None:
    """Raise unless the distortion falls, and in each way at least a third as far as in the plain one."""
    table = table.drop("VGAN")  # Its generator works against the fall.
    short = table.lt(table["plain"] / 3, axis=0).any(axis=1) | (table["plain"] < 0.01)
    if short.any():
        raise AssertionError(f"these do not train in every way:\n{table[short]}")


def waits(device: str) -> pd.DataFrame:
    """Count how often the host waits for the GPU in an epoch. More batches should add none."""

    def counted(name: str, batch_size: int) -> int:
        (pair, data), marks = copy.deepcopy(cases()[name]), []
        with warnings.catch_warnings(record=True, action="always") as said:

            def mark(_: Any) -> None:
                marks.append(sum("synchroniz" in str(each.message) for each in said))
                torch.cuda.set_sync_debug_mode("warn" if len(marks) == 1 else "default")

            ib.fit(pair, data, epochs=2, batch_size=batch_size, device=device, progress=False, callback=mark)
        return marks[1] - marks[0]

    names = [name for name, (_, data) in cases().items() if isinstance(data, tuple | list | torch.Tensor)]
    return pd.DataFrame({name: {f"batches of {n}": counted(name, n) for n in (150, 15)} for name in names}).T


def require_no_waits(table: pd.DataFrame) -> None:
    """Raise if an epoch of many batches waits more often than one of few."""
    if (growing := table.iloc[:, 1] > table.iloc[:, 0]).any():
        raise AssertionError(f"these wait for the GPU within an epoch:\n{table[growing]}")


def main() -> None:
    parser = options(__doc__, seeds=1, data=False)
    parser.add_argument("--minutes", type=float, default=9.5, help="compiling stops when these are over")
    parser.set_defaults(device="cuda")
    arguments, start = parser.parse_args(), time.monotonic()
    device, on_gpu = arguments.device, arguments.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    hardware = torch.cuda.get_device_name(device) if on_gpu else device
    print_table(f"Agreement, {hardware}", agreement(device))
    print_table("Fall in distortion", (falls := modes(device)).round(3))
    require_training(falls)
    if on_gpu:
        print_table("Waits for the GPU in an epoch", waited := waits(device))

    like_cora = graphs.generated(2708, 10_556, 1433)
    like_cora.x = (like_cora.x > 2.3).float()
    small = graph_sets.ba_2motifs(Path())[0]
    small = [graphs.changed(each, edge_attr=torch.ones(each.num_edges, 1)) for each in small]
    timed = (
        speed.row_cases(device) | speed.graph_cases(like_cora, device) | speed.subgraph_cases(small, device)
    )
    kept = {
        name: case
        for name, case in timed.items()
        if "compiled" not in name or name == "VIB, compiled / by hand"
    }
    speed.report(kept, f"One step, {hardware}")

    falls["compiled"] = compiled(device, 60 * arguments.minutes - (time.monotonic() - start))
    print_table("Fall in distortion, compiled; a blank did not run", falls[["plain", "compiled"]].round(3))
    require_training(falls)
    if on_gpu:  # Last, so that a failure does not cost the timings.
        require_no_waits(waited)


if __name__ == "__main__":
    main()
