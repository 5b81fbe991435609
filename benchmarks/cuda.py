"""Every method on a GPU: does it agree with the CPU, does it train, and how fast is it?

It makes its own data, and needs only torch, Pyro, PyG, pandas and scikit-learn.
"""

import copy
import warnings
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


def cases() -> dict[str, tuple[Any, Any]]:
    data = graphs.generated(300, 1500, 8)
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
        "VDB": (ib.VDB(8, gradient_penalty=0.1), (x, y < 3)),
        "VGAN": (ib.VGAN(8, hidden=(16,)), x),
        "DiscreteIB": (ib.DiscreteIB([[9, 1], [1, 9], [5, 5]]), None),
    }


def agreement(device: str) -> pd.DataFrame:
    """Fit each method on both devices in float64 with one noise, and raise unless the weights end alike."""
    rows = {}
    for name, (pair, data) in cases().items():
        pair.double()._mark(True)  # Its first weights would be drawn on each device, and differ.
        weights = []
        for where in ("cpu", device):
            twin = copy.deepcopy(pair)
            with CPUNoise(), mock.patch("pyro_ib.distributions.kernels.LEAST", 10**12):
                ib.fit(twin, data, epochs=2, seed=0, device=where, progress=False)
            weights.append(torch.nn.utils.parameters_to_vector(twin.parameters()).detach().cpu())
        torch.testing.assert_close(
            weights[0], weights[1], rtol=1e-5, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}"
        )
        rows[name] = {"largest difference from the CPU": (weights[0] - weights[1]).abs().max().item()}
    return pd.DataFrame(rows).T


def fast_paths(device: str) -> pd.DataFrame:
    """Train in each way that a method can, and raise unless the final losses are finite and alike."""
    rows: dict[str, dict[str, float]] = {}
    for name, (pair, data) in cases().items():
        graph = hasattr(data, "edge_index")
        ways = {"plain": {}, "compiled": {"compile": True}}
        ways |= (
            {"minibatches": {"batch_size": 300}}
            if graph
            else {}
            if data is None or name == "DistributedIB"
            else {"bfloat16": {"bfloat16": True}}
        )
        with warnings.catch_warnings(action="ignore"):
            histories = {
                k: ib.fit(copy.deepcopy(pair), data, epochs=20, seed=0, device=device, progress=False, **v)
                for k, v in ways.items()
            }
        rows[name] = {way: history["distortion"].tail(5).mean() for way, history in histories.items()}
        if not all(abs(value / rows[name]["plain"] - 1) < 0.35 for value in rows[name].values()):
            raise AssertionError(f"{name} ends at different distortions: {rows[name]}")
    return pd.DataFrame(rows).T.round(3)


def main() -> None:
    parser = options(__doc__, seeds=1, data=False)
    parser.set_defaults(device="cuda")
    device = parser.parse_args().device
    if device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print_table(f"Agreement, {card}", agreement(device))
    print_table("Final distortion", fast_paths(device))
    like_cora = graphs.generated(2708, 10_556, 1433)
    like_cora.x = (like_cora.x > 2.3).float()
    speed.report(speed.row_cases(device) | speed.graph_cases(like_cora, device), f"One step, {card}")


if __name__ == "__main__":
    main()
