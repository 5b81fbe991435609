"""Attribution in a small convolutional network, whose class is the colour of a patch hidden in noise."""

import pyro
import torch
from torch import nn

import pyro_ib as ib

pyro.set_rng_seed(0)
x, y = 0.3 * torch.randn(1000, 3, 24, 24), torch.randint(3, (1000,))
patches = torch.zeros(1000, 24, 24, dtype=torch.bool)
for patch, (top, left) in zip(patches, torch.randint(19, (1000, 2)), strict=True):
    patch[top : top + 6, left : left + 6] = True
x[range(1000), y] += 2 * patches

layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2), nn.ReLU()
network = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3))
optimiser = torch.optim.Adam(network.parameters(), 0.01)
for batch in torch.randint(16, 1000, (150, 32)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
    optimiser.step()
accuracy = (network(x[:16]).argmax(1) == y[:16]).float().mean()
print(f"held-out accuracy: {accuracy:.0%}")

for name, beta in [("the default β", None), ("β = 0", 0.0)]:
    found = ib.AttributionIB(network, layer=network[1], reference=x[16:80], beta=beta).explain(x[:16])
    share = found.bits[patches[:16]].sum() / found.bits.sum()
    print(f"{name}: {found.bits.sum() / 16:,.0f} bits an image, {share:.0%} of them on the patch")
