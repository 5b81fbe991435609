"""The information plane of the 12-bit task, with tanh and ReLU, at two widths of bin."""

import warnings
from argparse import Namespace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
from matplotlib import pyplot as plt
from scipy.io import loadmat
from torch import nn

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary

WIDTHS, BINS = (12, 10, 7, 5, 4, 3), (0.07, 0.007)
LAST_HIDDEN = "9"
UNITS = {"tanh": nn.Tanh, "ReLU": nn.ReLU}


def record(arguments: Namespace, unit: str, seed: int) -> dict[str, list]:
    torch.manual_seed(seed)
    x, y = ib.twelve_bit_task()
    network = nn.Sequential(
        *(m for ends in pairwise(WIDTHS) for m in (nn.Linear(*ends), UNITS[unit]())), nn.Linear(3, 2)
    )
    for layer in network[::2]:
        nn.init.trunc_normal_(layer.weight, 0, (sd := layer.out_features**-0.5), -2 * sd, 2 * sd)
        nn.init.zeros_(layer.bias)
    planes = {
        width: ib.InformationPlane(
            network,
            network[1::2],
            (x, y),
            epochs=arguments.epochs,
            estimator=partial(ib.binned_information, width=width, unit="bits"),
        )
        for width in BINS
    }
    train, adam = torch.randperm(4096)[:3277], torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for epoch in range(arguments.epochs + 1):
        for plane in planes.values():
            plane.record(epoch)
        for rows in train[torch.randperm(len(train))].split(256):
            adam.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            adam.step()
    return pd.concat([plane.table.assign(width=width) for width, plane in planes.items()]).to_dict("list")


def draw(layer: pd.DataFrame, path: Path) -> None:
    """Plot what one layer keeps of the input and of the label, as training goes on."""
    figure, panels = plt.subplots(2, 2, figsize=(8, 4.6), sharex=True, sharey="row", layout="constrained")
    for (top, bottom), (unit, runs) in zip(panels.T, layer.groupby("unit_kind", sort=False), strict=True):
        for width, run in runs[runs["epoch"] > 0].groupby("width", sort=False):
            top.plot(run["epoch"], run["rate"], label=f"bins of {width}")
            bottom.plot(run["epoch"], run["relevance"])
        top.set(title=unit, ylim=(0, 12.5))
        bottom.set(xlabel="epoch", xscale="log", ylim=(0, 1.05))
    panels[0, 0].set_ylabel("I(X;T) (bits)")
    panels[1, 0].set_ylabel("I(T;Y) (bits)")
    panels[0, 0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--epochs", type=int, default=3000)
    parser.add_argument("--picture", type=Path, default=Path("docs/pictures/plane.png"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", ".*near its ceiling")
    published, (x, y) = loadmat(arguments.data / "tishby12bit" / "var_u.mat"), ib.twelve_bit_task()
    print(
        "Equal to the published task:",
        (published["F"] == x.numpy()).all() and (published["y"] == y.numpy()).all(),
    )
    keys = [{"unit_kind": u, "seed": s, "epochs": arguments.epochs} for u in UNITS for s in arguments.seeds]
    runs = pd.concat(
        pd.DataFrame(
            remembered(arguments.results / "plane", k, partial(record, arguments, k["unit_kind"], k["seed"]))
        )
        for k in keys
    )
    last = runs[runs["layer"] == LAST_HIDDEN]
    rows = {}
    for (unit, width), case in last.groupby(["unit_kind", "width"], sort=False):
        by_seed = case.groupby("seed")
        figures = {
            "highest I(X;T)": by_seed["rate"].max(),
            "final I(X;T)": by_seed["rate"].last(),
            "final I(T;Y)": by_seed["relevance"].last(),
        }
        rows[f"{unit}, bins of {width}"] = {name: summary(values, 2) for name, values in figures.items()}
    print_table(f"The last hidden layer, in bits, seeds {arguments.seeds}", pd.DataFrame(rows).T)
    draw(last[last["seed"] == arguments.seeds[0]], arguments.picture)


if __name__ == "__main__":
    main()
