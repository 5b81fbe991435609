"""DGI with Gaussian patches at the default β, beside plain DGI, under the paper's linear probe."""

from argparse import Namespace

import torch

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.dgi_probe import probe, report


def measure(arguments: Namespace, graph: str, mask: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, graph)
    scores = {}
    for name, gaussian in (("DGI", False), ("DGI, gaussian=True", True)):
        torch.manual_seed(seed)
        pair = ib.DGI(data.num_features, gaussian=gaussian)
        ib.fit(pair, data, seed=seed, device=arguments.device, progress=False)
        scores[name] = probe(pair.encode(data).cpu(), data, data[mask])
    return scores


if __name__ == "__main__":
    report(__doc__, "dgi_gaussian", measure)
