"""CCA-SSG (Zhang, Wu, Yan, Wipf and Yu, 2021), written from its description as a peer for DGI.

Two views of a graph each lose some edges and columns. Their standardised embeddings are to agree, and to
have uncorrelated entries.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric.utils import dropout_edge, mask_feature

WIDTH = 512


class Setting(NamedTuple):
    layers: int
    epochs: int
    decorrelation: float
    edges_dropped: float
    columns_dropped: float


SETTINGS = {
    "Cora": Setting(2, 50, 1e-3, 0.4, 0.1),
    "CiteSeer": Setting(1, 20, 5e-4, 0.4, 0.0),
    "PubMed": Setting(2, 100, 1e-3, 0.5, 0.3),
}
"""Its authors tuned it for each graph. These values are recalled, and not checked against their code."""


def embeddings(data: Data, setting: Setting) -> Tensor:
    encoder = GCN(data.num_features, WIDTH, setting.layers)
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-3)

    def view() -> Tensor:
        x = mask_feature(data.x, setting.columns_dropped)[0]
        codes = encoder(x, dropout_edge(data.edge_index, setting.edges_dropped)[0])
        return (codes - codes.mean(0)) / codes.std(0) / len(codes) ** 0.5

    for _ in range(setting.epochs):
        first, second = view(), view()
        excess = sum((each.T @ each - torch.eye(WIDTH)).square().sum() for each in (first, second))
        optimizer.zero_grad()
        (setting.decorrelation * excess - (first * second).sum()).backward()
        optimizer.step()
    return encoder(data.x, data.edge_index).detach()
