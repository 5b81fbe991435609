"""Deep Graph Infomax on a generated graph with three communities, trained by stock Pyro SVI."""

import pyro
import torch
from torch_geometric.data import Data
from torch_geometric.utils import stochastic_blockmodel_graph

import pyro_ib as ib

pyro.set_rng_seed(0)
y = torch.arange(3).repeat_interleave(200)
x = (torch.randn(3, 64)[y] + 5 * torch.randn(600, 64)) / 40
data = Data(x=x, edge_index=stochastic_blockmodel_graph([200] * 3, 0.003 + 0.04 * torch.eye(3)))

pair = ib.DGI(in_features=64, latent=128)
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 5e-3}), ib.BetaELBO())

for step in range(1, 151):
    loss = svi.step(data)
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.3f} nats per node")

codes = pair.encode(data)
accuracy = ib.linear_probe(codes[::2], y[::2], codes[1::2], y[1::2], labels_per_class=5).mean()
raw = ib.linear_probe(x[::2], y[::2], x[1::2], y[1::2], labels_per_class=5).mean()
print(f"held-out accuracy with 5 labels a class: {accuracy:.1%}, and {raw:.1%} on the raw features")
