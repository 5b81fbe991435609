"""DGI's embeddings under the paper's linear probe, beside raw features and an untrained encoder."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary

PROBES = 10
SMOOTH = 5


def probe(codes: Tensor, data: Data, mask: Tensor) -> float:
    """Return the mean accuracy of linear layers given 100 steps of Adam at 0.01, trained side by side."""
    weight = torch.stack(
        [
            nn.init.xavier_uniform_(torch.empty(codes.shape[1], data.y.max() + 1, device="cpu"))
            for _ in range(PROBES)
        ]
    )
    bias = torch.zeros(PROBES, 1, weight.shape[-1], device="cpu")
    optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], 0.01)
    x, y = codes[data.train_mask], data.y[data.train_mask].expand(PROBES, -1)
    for _ in range(100):
        optimizer.zero_grad()
        (PROBES * nn.functional.cross_entropy((x @ weight + bias).mT, y)).backward()
        optimizer.step()
    return 100 * ((codes[mask] @ weight + bias).argmax(-1) == data.y[mask]).float().mean().item()


def measure(arguments: Namespace, graph: str, mask: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, graph)
    torch.manual_seed(seed)
    pair = ib.DGI(data.num_features, 256 if graph == "PubMed" else 512)
    codes = {"raw features": data.x, "untrained encoder": pair.encode(data)}
    ib.fit(pair, data, seed=seed, device=arguments.device, progress=False)
    codes |= {"DGI": pair.encode(data), f"DGI, smooth={SMOOTH}": pair.encode(data, SMOOTH)}
    return {name: probe(each.cpu(), data, data[mask]) for name, each in codes.items()}


def report(description: str | None, folder: str, measure: Callable[..., dict[str, float]]) -> None:
    """Print a column for each citation graph, from ``measure(arguments, graph, mask, seed)``."""
    parser = options(description, seeds=5)
    parser.add_argument("--graphs", nargs="+", default=graphs.PLANETOID)
    parser.add_argument("--mask", default="test_mask", choices=["test_mask", "val_mask"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keys = [
        {"graph": g, "mask": arguments.mask, "seed": seed}
        for g in arguments.graphs
        for seed in arguments.seeds
    ]
    runs = [remembered(arguments.results / folder, key, partial(measure, arguments, **key)) for key in keys]
    table = pd.DataFrame(runs).drop(columns=["mask", "seed"]).groupby("graph", sort=False).agg(summary).T
    print_table(f"Accuracy (%) on the {arguments.mask}, encoders from seeds {arguments.seeds}", table)


if __name__ == "__main__":
    report(__doc__, "dgi_probe", measure)
