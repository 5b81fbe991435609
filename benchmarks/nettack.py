"""Nettack (Zügner, Akbarnejad and Günnemann, 2018) as in the GIB paper: direct, on edges and features."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch_geometric.data import Data

from benchmarks.graphs import changed


def normalised(links: sparse.csr_array) -> sparse.csr_array:
    looped = links + sparse.eye_array(links.shape[0])
    scaling = sparse.diags_array(looped.sum(1) ** -0.5)
    return sparse.csr_array(scaling @ looped @ scaling)


class Nettack:
    """Attacks a two-layer linear GCN, which it trains itself, on a graph with features of 0 and 1."""

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.x = data, sparse.csr_array(data.x.double().numpy())
        self.links = sparse.csr_array((np.ones(data.num_edges), data.edge_index.numpy()), [len(data.x)] * 2)
        self.together = (self.x.T @ self.x).toarray() > 0
        np.fill_diagonal(self.together, False)
        adjacency, torch_stream = normalised(self.links), torch.Generator().manual_seed(seed)
        rows = torch.tensor((adjacency @ (adjacency @ self.x))[data.train_mask.numpy()].toarray())
        first, second = (
            ((2 * torch.rand(shape, generator=torch_stream) - 1) / shape[1] ** 0.5).double().requires_grad_()
            for shape in ((data.num_features, 16), (16, int(data.y.max()) + 1))
        )
        optimizer = torch.optim.Adam([first, second], 0.01)
        for _ in range(200):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(rows @ first @ second, data.y[data.train_mask]).backward()
            optimizer.step()
        self.weight = (first @ second).detach().numpy()

    def flips(self, target: int, budget: int) -> Iterator[Data]:
        """Yield the graph after each greedy flip."""
        links, x, label = self.links.tolil(), self.data.x.clone(), int(self.data.y[target])
        messages, allowed = self.x @ self.weight, self._addable(target)
        for _ in range(budget):
            now = sparse.csr_array(links)
            edges = _margins(logits_after_flips(now, messages, target), label)
            edges[~self._unnoticeable(now, target)] = math.inf
            adjacency = normalised(now)
            reach = (adjacency[[target]] @ adjacency).toarray()[0]
            logits, own = reach @ messages, x[target].numpy()
            runner_up = np.where(np.arange(len(logits)) == label, -math.inf, logits).argmax()
            moved = logits + reach[target] * (1 - 2 * own)[:, None] * self.weight
            features = np.where(allowed | (own > 0), moved[:, label] - moved[:, runner_up], math.inf)
            if edges.min() < features.min():
                other = edges.argmin()
                links[target, other] = links[other, target] = 1 - links[target, other]
            else:
                x, word = x.clone(), features.argmin()
                x[target, word] = 1 - x[target, word]
                messages[target] = x[target].numpy() @ self.weight
            yield changed(self.data, x=x, edge_index=torch.tensor(np.array(links.nonzero())).long())

    def _addable(self, target: int) -> np.ndarray:
        """A feature may be added if it often occurs beside the node's own."""
        shares = self.data.x[target].numpy() / self.together.sum(1).clip(1)
        return self.together @ shares > shares.sum() / 2

    def _unnoticeable(self, links: sparse.csr_array, target: int) -> np.ndarray:
        """Return the flips that isolate no node and pass the test of the degrees' power law."""
        degree, step = links.sum(1), 1 - 2 * links[[target]].toarray()[0]

        def parts(degrees: np.ndarray) -> np.ndarray:
            return np.stack([degrees >= 2, np.log(degrees.clip(1))])

        def fit(count: np.ndarray, logs: np.ndarray) -> np.ndarray:
            power = 1 + count / (logs - count * math.log(1.5))
            return count * np.log(power) + count * power * math.log(2) + (power + 1) * logs

        original = parts(self.links.sum(1)).sum(1, keepdims=True)
        after = parts(degree).sum(1, keepdims=True) + parts(degree + step) - parts(degree)
        after += parts(degree[target] + step) - parts(degree[[target]])
        alike = 2 * (fit(*original) + fit(*after) - fit(*(original + after))) < 0.004
        return alike & (degree + step > 0) & (degree[target] + step > 0) & (np.arange(len(step)) != target)


def logits_after_flips(links: sparse.csr_array, messages: np.ndarray, target: int) -> np.ndarray:
    """Return the target's row of Â² · messages after flipping its edge to each node, [nodes, classes]."""
    looped = sparse.csr_array(links + sparse.eye_array(links.shape[0]))
    degree, near = looped.sum(1)[:, None], looped[[target]].toarray().T
    step = 1 - 2 * near
    own, other = degree[target] + step, (degree + step).clip(1)
    sent = messages / degree**0.5
    sums = looped @ sent
    from_target, from_other = messages[target] / own.clip(1) ** 0.5, messages / other**0.5
    by_target, by_other = from_target - sent[target], from_other - sent
    # The paths through the target, through the other end, and through the target's remaining neighbours.
    at_target = sums[target] + by_target + near * by_other + step * from_other
    at_other = sums + by_other + near * by_target + step * from_target
    shares = near / degree
    shares[target] = 0
    rest = (shares * sums).sum(0) - shares * sums
    rest += (shares.sum() - shares) * by_target + (looped @ shares - shares) * by_other
    return (at_target / own.clip(1) + (1 - near) * at_other / other + rest) / own.clip(1) ** 0.5


def _margins(logits: np.ndarray, label: int) -> np.ndarray:
    return logits[:, label] - np.delete(logits, label, 1).max(1)
