"""GIB on a generated graph with planted edges, trained by stock Pyro SVI."""

import pyro
import torch
from torch_geometric.data import Data
from torch_geometric.utils import stochastic_blockmodel_graph, to_undirected

import pyro_ib as ib

pyro.set_rng_seed(0)
y = torch.arange(3).repeat_interleave(200)
x = torch.randn(3, 64)[y] + 3 * torch.randn(600, 64)
sound = stochastic_blockmodel_graph([200] * 3, 0.04 * torch.eye(3))
planted = to_undirected(torch.randint(600, (2, 600)))
known = torch.rand(600) < 0.15
data = Data(x=x, edge_index=torch.cat([sound, planted], 1), y=y, train_mask=known)

pair = ib.GIB(in_features=64, num_classes=3, neighbors="bernoulli")
pair.adapt(*pair.prepare(data))  # Reads the features' scales, as fit would.
elbo = ib.BetaELBO(beta={"aib": 0.01, "xib": 0.005})
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 0.01}), elbo)

for step in range(1, 151):
    loss = svi.step(data)
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.3f} nats per node")

accuracy = (pair.predict(data).argmax(-1) == y)[~known].float().mean()
kept, doubted = pair.edge_probabilities(data).split([sound.shape[1], planted.shape[1]])
print(f"held-out accuracy: {accuracy:.1%}")
print(f"mean probability: {kept.mean():.2f} for sound edges, {doubted.mean():.2f} for planted ones")
print(pair.bounds(data, ~known))
