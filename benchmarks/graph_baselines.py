"""The usual node predictors, from PyG's layers, with the settings of their papers."""

import copy
from functools import lru_cache

import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, elu, mse_loss
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, SimpleConv

EPOCHS, HIDDEN = 200, 64
FEW_FEATURES = 32
"""Fewer features than this are standardised and never dropped, or the baselines would be far too weak."""


def score(predicted: Tensor, y: Tensor) -> float:
    """Return, in percent, R² for numbers, the AUC for two classes, and otherwise the accuracy."""
    if y.is_floating_point():
        return 100 * r2_score(y, predicted)
    if predicted.shape[1] == 2:
        return 100 * roc_auc_score(y, predicted[:, 1])
    return 100 * (predicted.argmax(1) == y).float().mean().item()


class Baseline(nn.Module):
    """Two layers with dropout on the input of each. A regression has one output, in standard units."""

    share, learning_rate, unit = 0.5, 0.01, (0.0, 1.0)
    activation = staticmethod(torch.relu)

    def forward(self, x: Tensor, edge_index: Tensor, *weights: Tensor) -> Tensor:
        if x.shape[1] < FEW_FEATURES:
            x = x.to_dense()
            x = (x - x.mean(0)) / x.std(0).clamp(min=1e-9)
        elif x.is_sparse:  # Dropping only the stored entries is the same, and far quicker.
            values = dropout(x.values(), self.share, self.training)
            x = torch.sparse_coo_tensor(
                x.indices(), values, x.shape, is_coalesced=True, check_invariants=False
            )
        else:
            x = dropout(x, self.share, self.training)
        hidden = self.activation(self.first(x, edge_index, *weights))
        return self.second(dropout(hidden, self.share, self.training), edge_index, *weights)

    @torch.no_grad()
    def predict(self, data: Data) -> Tensor:
        out = self.eval()(sparse_if_it_pays(data.x), data.edge_index)
        return out.softmax(-1) if out.shape[1] > 1 else self.unit[0] + self.unit[1] * out[:, 0]

    def fit(self, data: Data) -> "Baseline":
        """Train with Adam, and keep the epoch with the best validation score."""
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, weight_decay=5e-4, fused=True)
        x, y, best, kept = sparse_if_it_pays(data.x), data.y[data.train_mask], -1e9, self.state_dict()
        if real := y.is_floating_point():
            self.unit = y.mean(), y.std()
        for epoch in range(1, EPOCHS + 1):
            optimizer.zero_grad()
            out = self.train()(x, data.edge_index)[data.train_mask]
            (mse_loss(out[:, 0], (y - y.mean()) / y.std()) if real else cross_entropy(out, y)).backward()
            optimizer.step()
            if (
                epoch % 5 == 0
                and (now := score(self.predict(data)[data.val_mask], data.y[data.val_mask])) > best
            ):
                best, kept = now, copy.deepcopy(self.state_dict())
        self.load_state_dict(kept)
        return self.eval()


class GCN(Baseline):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, HIDDEN), GCNConv(HIDDEN, outputs)


class GAT(Baseline):
    share, learning_rate = 0.6, 0.005
    activation = staticmethod(elu)

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = GATConv(features, 8, 8, dropout=0.6), GATConv(64, outputs, dropout=0.6)


class MLP(Baseline):
    """Features alone."""

    class Layer(nn.Linear):
        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return x @ self.weight.T + self.bias

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = self.Layer(features, HIDDEN), self.Layer(HIDDEN, outputs)


class SAGE(MLP):
    """GraphSAGE with a mean. The map comes before the mean, which is the same and takes sparse features."""

    class Layer(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.own, self.others = MLP.Layer(inputs, outputs), MLP.Layer(inputs, outputs)
            self.mean = SimpleConv("mean")

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.own(x, edge_index) + self.mean(self.others(x, edge_index), edge_index)


@lru_cache(maxsize=1)
def sparse_if_it_pays(x: Tensor) -> Tensor:
    return x.to_sparse() if not x.is_sparse and x.count_nonzero() < 0.25 * x.numel() else x


BASELINES = {"MLP": MLP, "GCN": GCN, "GraphSAGE": SAGE, "GAT": GAT}
