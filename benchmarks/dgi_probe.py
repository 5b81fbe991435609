"""DGI's embeddings under the paper's linear probe, beside raw features and an untrained encoder."""

from argparse import Namespace
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary

PROBES = 10
BEST = {"steps": 3}
MODELS = {
    "raw features": None,
    "untrained": {},
    "DGI": {},
    "our best": BEST,
}


def probe(codes: Tensor, data: Data, mask: Tensor) -> float:
    """Return the mean accuracy of linear layers given 100 steps of Adam at 0.01, trained side by side."""
    weight = torch.stack(
        [nn.init.xavier_uniform_(torch.empty(codes.shape[1], data.y.max() + 1)) for _ in range(PROBES)]
    )
    bias = torch.zeros(PROBES, 1, weight.shape[-1])
    optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], 0.01)
    x, y = codes[data.train_mask], data.y[data.train_mask].expand(PROBES, -1)
    for _ in range(100):
        optimizer.zero_grad()
        (PROBES * nn.functional.cross_entropy((x @ weight + bias).mT, y)).backward()
        optimizer.step()
    return 100 * ((codes[mask] @ weight + bias).argmax(-1) == data.y[mask]).float().mean().item()


def measure(arguments: Namespace, graph: str, model: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, graph)
    torch.manual_seed(seed)
    codes = data.x
    if MODELS[model] is not None:
        settings = {"latent": 256 if graph == "PubMed" else 512, **MODELS[model]}
        training = {name: settings.pop(name, None) for name in ("beta", "epochs", "learning_rate")}
        pair = ib.DGI(data.num_features, **settings)
        if model != "untrained":
            ib.fit(pair, data, **training, seed=seed, device=arguments.device, progress=False)
        codes = pair.encode(data).cpu()
    return {mask: probe(codes, data, data[mask]) for mask in ("val_mask", "test_mask")}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--graphs", nargs="+", default=graphs.PLANETOID)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keys = [
        {"graph": graph, "model": model, "seed": seed}
        for seed in arguments.seeds
        for model in arguments.models
        for graph in arguments.graphs
    ]
    runs = [
        remembered(arguments.results / "dgi_probe", key, partial(measure, arguments, **key)) for key in keys
    ]
    table = (
        pd.DataFrame(runs)
        .groupby(["model", "graph"], sort=False)["test_mask"]
        .agg(summary)
        .unstack(sort=False)
    )
    print_table(f"Test accuracy (%), encoders from seeds {arguments.seeds}", table)


if __name__ == "__main__":
    main()
