"""Steps written by hand in eager torch with fused Adam, or taken from PyG. Each function returns an epoch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn import functional as f
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import DeepGraphInfomax, GATConv, GCNConv, MessagePassing, global_max_pool
from torch_geometric.nn.norm import InstanceNorm

import pyro_ib as ib

Epoch = Callable[[], None]


def network(widths: Sequence[int], unit: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(*[m for ends in pairwise(widths) for m in (nn.Linear(*ends), unit())][:-1])


def gaussian(raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a draw, its mean and its deviation."""
    mean, deviation = raw.chunk(2, -1)
    deviation = f.softplus(deviation) + 1e-5
    return mean + deviation * torch.randn_like(mean), mean, deviation


def from_prior(mean: Tensor, deviation: Tensor) -> Tensor:
    return ((mean**2 + deviation**2 - 1) / 2 - deviation.log()).sum(-1)


def looped(
    modules: list[nn.Module], loss: Callable[..., Tensor], batches: Callable[[], Any], device: Any
) -> Epoch:
    adam = torch.optim.Adam(nn.ModuleList(modules).to(device).parameters(), 1e-3, fused=True)

    def epoch() -> None:
        for batch in batches():
            adam.zero_grad()
            loss(*batch).backward()
            adam.step()

    return epoch


def trained(
    modules: list[nn.Module], loss: Callable[..., Tensor], data: Sequence[Tensor], batch: int
) -> Epoch:
    def batches() -> Any:
        for rows in torch.randperm(len(data[0]), device=data[0].device).split(batch):
            yield [part[rows] for part in data]

    return looped(modules, loss, batches, data[0].device)


def stock_svi(pair: ib.Pair, x: Tensor, y: Tensor, batch: int, particles: int) -> Epoch:
    svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 1e-3}), ib.BetaELBO(0.01, particles))

    def epoch() -> None:
        with pyro.validation_enabled(True):
            for rows in torch.randperm(len(x), device=x.device).split(batch):
                svi.step(x[rows], y[rows])

    return epoch


def vib(widths: Sequence[int], latent: int, data: Sequence[Tensor], batch: int) -> Epoch:
    encoder, decoder = network([*widths, 2 * latent]), nn.Linear(latent, 10)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        z, mean, deviation = gaussian(encoder(x))
        return f.cross_entropy(decoder(z), y) + 0.01 * from_prior(mean, deviation).mean()

    return trained([encoder, decoder], loss, data, batch)


def mib(data: Sequence[Tensor], batch: int) -> Epoch:
    encoders = [network([64, 128, 128, 64]) for _ in data]
    apart = 1 - torch.eye(batch, device=data[0].device)

    def loss(*views: Tensor) -> Tensor:
        (z1, m1, s1), (z2, m2, s2) = (
            gaussian(encoder(view)) for encoder, view in zip(encoders, views, strict=True)
        )
        scores = 6 * (f.normalize(z1) @ f.normalize(z2).T - 0.25)
        critic = f.softplus(-scores.diagonal()).mean() + (f.softplus(scores) * apart).sum() / (
            batch * (batch - 1)
        )
        gap = (m1 - m2) ** 2
        return critic + 0.01 * ((s1**2 + gap) / s2**2 + (s2**2 + gap) / s1**2 - 2).sum(-1).mean() / 4

    return trained(encoders, loss, data, batch)


def vdb(data: Sequence[Tensor], batch: int) -> Epoch:
    encoder, head = network([64, 128, 128, 16], lambda: nn.LeakyReLU(0.2)), nn.Linear(8, 1)
    beta = torch.zeros((), device=data[0].device)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        z, mean, deviation = gaussian(encoder(x))
        weights = 0.5 / y.mean().where(y > 0, 1 - y.mean())
        rate = (weights * from_prior(mean, deviation)).mean()
        total = 2 * f.binary_cross_entropy_with_logits(head(z)[:, 0], y, weights) + beta.clone() * rate
        beta.add_(1e-3 * (rate.detach() - 0.5)).clamp_(min=0)
        return total

    return trained([encoder, head], loss, data, batch)


def gat(data: Data) -> Epoch:
    first, second = GATConv(data.num_features, 8, 8, dropout=0.6), GATConv(64, 7, dropout=0.6)

    def loss(_: Tensor) -> Tensor:
        hidden = f.elu(first(f.dropout(data.x, 0.6), data.edge_index))
        return f.cross_entropy(
            second(f.dropout(hidden, 0.6), data.edge_index)[data.train_mask], data.y[data.train_mask]
        )

    return trained([first, second], loss, [data.y[:1]], 1)


class _Encoder(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.convolution, self.unit = GCNConv(features, 512, cached=True), nn.PReLU()

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.unit(self.convolution(x, edge_index))


def dgi(data: Data) -> Epoch:
    model = DeepGraphInfomax(
        512,
        _Encoder(data.num_features),
        lambda z, *_: z.mean(0).sigmoid(),
        lambda x, e: (x[torch.randperm(len(x))], e),
    )
    return trained([model], lambda _: model.loss(*model(data.x, data.edge_index)), [data.y[:1]], 1)


class _Sum(MessagePassing):
    """A GIN layer with edge features and a weight on each message."""

    def __init__(self, width: int, edge_features: int) -> None:
        super().__init__("sum")
        self.edge = nn.Linear(edge_features, width)
        inner = nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()
        self.after = nn.Sequential(*inner, nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor, edge_index: Tensor, attr: Tensor, weight: Tensor | None) -> Tensor:
        return self.after(x + self.propagate(edge_index, x=x, attr=self.edge(attr), weight=weight))

    def message(self, x_j: Tensor, attr: Tensor, weight: Any) -> Tensor:
        return (x_j + attr).relu() if weight is None else (x_j + attr).relu() * weight


def subgraph(graphs: list[Data], batch: int, width: int, depth: int, device: str, shuffled: bool) -> Epoch:
    """One pass for the gate and one over what it keeps. Unless ``shuffled``, batches are collated once."""
    embed, score = nn.Linear(graphs[0].num_features, width), nn.Linear(width, 1)
    layers = nn.ModuleList(_Sum(width, graphs[0].num_edge_features) for _ in range(depth))
    gate, norm, head = nn.Linear(2 * width, width), InstanceNorm(width), network([width, width, 2])
    loader: Any = DataLoader(graphs, batch, shuffle=True)
    loader = loader if shuffled else [each.to(device) for each in loader]

    def states(data: Data, weight: Tensor | None) -> Tensor:
        x = embed(data.x)
        for layer in layers:
            x = layer(x, data.edge_index, data.edge_attr, weight)
        return x

    def loss(data: Data) -> Tensor:
        x, (source, target) = states(data, None), data.edge_index
        logits = score(norm(gate(torch.cat([x[source], x[target]], 1)), data.batch[source], len(data)).relu())
        kept, chance = (logits + torch.rand_like(logits).logit(1e-7)).sigmoid(), logits.sigmoid()
        rate = chance * (f.logsigmoid(logits) + 0.36) + (1 - chance) * (f.logsigmoid(-logits) + 1.2)
        pooled = global_max_pool(states(data, kept), data.batch, len(data))
        return f.cross_entropy(head(pooled), data.y) + 0.005 * rate.sum() / len(data)

    return looped([embed, score, layers, gate, head], loss, lambda: ([b.to(device)] for b in loader), device)
