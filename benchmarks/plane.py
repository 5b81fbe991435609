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


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--epochs", type=int, default=3000)
    parser.add_argument("--picture", type=Path, default=Path("docs/plane.png"))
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
    figure, panels = plt.subplots(2, 2, figsize=(9, 6.4), sharex=True, sharey=True, layout="constrained")
    rows = {}
    for ax, ((unit, width), case) in zip(
        panels.flat, runs.groupby(["unit_kind", "width"], sort=False), strict=True
    ):
        title, last = f"{unit}, bins of {width}", case[case["layer"] == "9"].groupby("seed")
        ib.plots.plot_plane(case[case["seed"] == arguments.seeds[0]], ax=ax).set_title(title)
        figures = {
            "highest I(X;T)": last["rate"].max(),
            "final I(X;T)": last["rate"].last(),
            "final I(T;Y)": last["relevance"].last(),
        }
        rows[title] = {name: summary(values, 2) for name, values in figures.items()}
    print_table(f"The last hidden layer, in bits, seeds {arguments.seeds}", pd.DataFrame(rows).T)
    figure.savefig(arguments.picture, dpi=80)


if __name__ == "__main__":
    main()
