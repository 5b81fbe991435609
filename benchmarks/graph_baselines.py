"""The usual node classifiers, from PyG's layers, with the settings of their papers."""

import copy
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, elu
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv

EPOCHS = 200


class Baseline(nn.Module):
    """Two layers with dropout on the input of each."""

    share, learning_rate = 0.5, 0.01
    activation = staticmethod(torch.relu)

    def forward(self, x: Tensor, edge_index: Tensor, *weights: Tensor) -> Tensor:
        if x.is_sparse:  # Dropping only the stored entries is the same, and far quicker.
            values = dropout(x.values(), self.share, self.training)
            x = torch.sparse_coo_tensor(
                x.indices(), values, x.shape, is_coalesced=True, check_invariants=False
            )
        else:
            x = dropout(x, self.share, self.training)
        hidden = self.activation(self.first(x, edge_index, *weights))
        return self.second(dropout(hidden, self.share, self.training), edge_index, *weights)

    def edges(self, data: Data) -> Tensor:
        return data.edge_index

    @torch.no_grad()
    def predict(self, data: Data) -> Tensor:
        return self.eval()(sparse_if_it_pays(data.x), self.edges(data)).softmax(-1)

    def fit(self, data: Data) -> "Baseline":
        """Train with Adam, and keep the epoch with the best validation accuracy."""
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, weight_decay=5e-4, fused=True)
        x, edges, best, kept = sparse_if_it_pays(data.x), self.edges(data), -1.0, self.state_dict()
        for epoch in range(1, EPOCHS + 1):
            optimizer.zero_grad()
            cross_entropy(self.train()(x, edges)[data.train_mask], data.y[data.train_mask]).backward()
            optimizer.step()
            if epoch % 5 == 0:
                with torch.no_grad():
                    score = (self.eval()(x, edges).argmax(-1) == data.y)[data.val_mask].float().mean()
                if score > best:
                    best, kept = score, copy.deepcopy(self.state_dict())
        self.load_state_dict(kept)
        return self.eval()


class GCN(Baseline):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)


class GAT(Baseline):
    share, learning_rate = 0.6, 0.005
    activation = staticmethod(elu)

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GATConv(features, 8, 8, dropout=0.6), GATConv(64, classes, dropout=0.6)


class JaccardGCN(GCN):
    """A GCN without the edges whose ends share less than 1% of their non-zero features."""

    def edges(self, data: Data) -> Tensor:
        present = data.x != 0
        parts = [(present[u], present[v]) for u, v in data.edge_index.split(4096, 1)]
        shares = torch.cat([(a & b).sum(1) / (a | b).sum(1).clamp(min=1) for a, b in parts])
        return data.edge_index[:, shares >= 0.01]


class MLP(Baseline):
    """Features alone."""

    class Layer(nn.Linear):
        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return x @ self.weight.T + self.bias

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = self.Layer(features, 64), self.Layer(64, classes)


@lru_cache(maxsize=1)
def sparse_if_it_pays(x: Tensor) -> Tensor:
    return x.to_sparse() if x.count_nonzero() < 0.25 * x.numel() else x


BASELINES = {"MLP": MLP, "GCN": GCN, "GAT": GAT, "Jaccard GCN": JaccardGCN}
