"""A subgraph bottleneck on generated molecules, trained by stock Pyro SVI."""

import pyro
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_undirected

import pyro_ib as ib


def molecule():
    """A random tree of three kinds of atom. It is active if an atom of kind 1 is bound to one of kind 2."""
    kinds = torch.multinomial(torch.tensor([0.6, 0.2, 0.2]), 10, replacement=True)
    atoms = torch.arange(1, 10)
    bonds = to_undirected(torch.stack([atoms, (torch.rand(9) * atoms).long()]))
    deciding = kinds[bonds].prod(0) == 2
    return Data(torch.eye(3)[kinds], bonds, y=deciding.any().long(), deciding=deciding)


pyro.set_rng_seed(0)
train, test = [molecule() for _ in range(640)], [molecule() for _ in range(200)]

pair = ib.SubgraphIB(in_features=3, num_classes=2)
elbo = ib.BetaELBO(beta={"subgraph": 0.02, "code": 1e-3})
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 5e-3}), elbo)

for epoch in range(25):
    pair.anneal(epoch / 24)  # The draws are soft in training, and grow harder.
    losses = [svi.step(batch) for batch in DataLoader(train, batch_size=64, shuffle=True)]
    if epoch % 6 == 0:
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f} nats per graph")

accuracy = (pair.predict(test).argmax(-1) == torch.stack([graph.y for graph in test])).float().mean()
kept, deciding = pair.edge_probabilities(test), torch.cat([graph.deciding for graph in test])
print(f"held-out accuracy under hard draws: {accuracy:.1%}")
print(f"kept with probability {kept[deciding].mean():.2f} if deciding, else {kept[~deciding].mean():.2f}")
print(pair.bounds(test))
