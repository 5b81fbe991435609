"""A GAN on a ring, in a loop of your own: stock Pyro SVI trains the discriminator under its budget."""

import pyro
import torch
from torch import nn

import pyro_ib as ib

pyro.set_rng_seed(0)


def ring(rows):
    return nn.functional.normalize(torch.randn(rows, 2), dim=1) + 0.05 * torch.randn(rows, 2)


generator = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.0, 0.99))

pair = ib.VDB(in_features=2, max_rate=0.5, hidden=(64, 64))
adam = pyro.optim.Adam({"lr": 5e-3, "betas": (0.0, 0.99)})
svi = pyro.infer.SVI(pair.model, pair.guide, adam, ib.BetaELBO(pair.dual))
is_real = torch.arange(256) < 128

for _ in range(800):
    generated = generator(torch.randn(128, 8))
    svi.step(torch.cat([ring(128), generated.detach()]), is_real)
    optimizer.zero_grad()
    pair.generator_loss(generated).backward()
    optimizer.step()

accuracy = ((generator(torch.randn(2000, 8)).norm(dim=1) - 1).abs() < 0.25).float().mean()
print(f"samples on the ring: {accuracy:.1%}; β ended at {pair.beta['z']:.3g}")
