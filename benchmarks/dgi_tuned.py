"""The preset "tuned" on the citation graphs, beside its controls, under a probe with a chosen weight decay.

The setting was chosen on the labels of nodes outside the test set, with seeds 10 to 12. Embeddings are
diffused and whitened, unless their row says otherwise.
"""

from argparse import Namespace

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import cca_ssg, graphs
from benchmarks.dgi_probe import report
from pyro_ib.graphs.smoothing import directions, smoothed, whitened

BATCH, EPOCHS = 1024, 30
CONTROLLED = 2
"""The seeds below this are also fitted at β = 0, and by CCA-SSG."""
DIFFUSION = {"smooth": 10, "restart": 0.2}
STRENGTHS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
"""scikit-learn's C, the inverse of the weight decay."""


def probe(codes: Tensor, data: Data, mask: Tensor) -> float:
    """Fit logistic regressions to the training nodes, and score the one that is best on validation nodes."""
    x, y = codes.cpu().double().numpy(), data.y.numpy()
    train, validation, scored = ((x[part], y[part]) for part in (data.train_mask, data.val_mask, mask))
    fitted = [LogisticRegression(C=strength, max_iter=1000).fit(*train) for strength in STRENGTHS]
    return 100 * max(fitted, key=lambda each: each.score(*validation)).score(*scored)


def measure(arguments: Namespace, graph: str, mask: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, graph)
    torch.manual_seed(seed)
    untrained = ib.DGI(data.num_features, preset="tuned")
    links = untrained.prepare(data)[0].links

    def finished(rows: Tensor) -> Tensor:
        return whitened(smoothed(rows, links, *DIFFUSION.values()), links)

    codes = {"raw features": finished(data.x), "untrained encoder": finished(untrained.encode(data))}
    rates = {}
    for name, beta in [("tuned", None)] + [("β = 0", 0.0)] * (seed < CONTROLLED):
        pair = ib.DGI(data.num_features, preset="tuned")
        history = ib.fit(
            pair, data, beta, EPOCHS, batch_size=BATCH, seed=seed, device=arguments.device, progress=False
        )
        codes[name] = pair.encode(data, **DIFFUSION, whiten=True)
        rates[f"{name}: rate (nats per node)"] = history["rate"].iloc[-1]
        if beta is None:
            codes[f"{name}, not whitened"] = pair.encode(data, **DIFFUSION)
            codes[f"{name}, the means alone"] = directions(pair.encode(data))
    if seed < CONTROLLED:
        peer = cca_ssg.embeddings(data, cca_ssg.SETTINGS[graph])
        codes["CCA-SSG alone"] = directions(peer)
        codes["CCA-SSG"] = finished(peer)
    return {name: probe(each, data, data[mask]) for name, each in codes.items()} | rates


if __name__ == "__main__":
    report(__doc__, "dgi_tuned", measure)
