"""Bits for each column of a Boolean circuit, by stock Pyro SVI."""

import math

import pyro
import torch

import pyro_ib as ib

pyro.set_rng_seed(0)
x = torch.randint(2, (3000, 6)).float()
y = (x[:, 0] != x[:, 1]).long()  # The other four columns are noise.

pair = ib.DistributedIB(in_features=6, num_classes=2)
pair.adapt(*pair.prepare((x, y)))  # Reads each column's quantiles, as fit would.
elbo = ib.BetaELBO(beta=ib.WarmUp(0.03, steps=800))
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 3e-3}), elbo)

for _ in range(800):
    rows = torch.randint(2000, (256,))
    svi.step(x[rows], y[rows])

accuracy = (pair.predict(x[2000:]).argmax(-1) == y[2000:]).float().mean()
print(f"held-out accuracy: {accuracy:.1%}")
print((pair.feature_information(x[2000:]) / math.log(2)).round(2))
