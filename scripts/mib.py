"""Multi-view IB on the top and bottom halves of handwritten digits, trained by stock Pyro SVI."""

import pyro
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pyro_ib as ib

pyro.set_rng_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = map(torch.tensor, train_test_split(images / 8 - 1, labels, random_state=0))

pair = ib.MIB(features_1=32, features_2=32, dropout=0.1)
elbo = ib.BetaELBO(beta=ib.Anneal(1e-4, 0.01, steps=40 * 11))
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 2e-3}), elbo)

for _ in range(40):
    for rows in torch.randperm(len(x)).tensor_split(11):
        svi.step(x[rows, :32], x[rows, 32:])


def codes(rows):
    return torch.cat([pair.encode(rows[:, :32], view=0), pair.encode(rows[:, 32:], view=1)], 1)


accuracy = ib.linear_probe(codes(x), y, codes(x_test), y_test, labels_per_class=20).mean()
print(f"held-out accuracy with 20 labels a class: {accuracy:.1%}")
print(pair.bounds(x_test[:, :32], x_test[:, 32:]))
