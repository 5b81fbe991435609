"""Deep VIB on handwritten digits, trained by stock Pyro SVI."""

import pyro
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pyro_ib as ib

pyro.set_rng_seed(0)
images, labels = load_digits(return_X_y=True)
parts = train_test_split(images / 16, labels, stratify=labels, random_state=0)
x, x_test, y, y_test = (torch.tensor(part) for part in parts)

pair = ib.VIB(in_features=64, num_classes=10, latent=16)
elbo = ib.BetaELBO(beta=1e-2)
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 2e-3}), elbo)

for epoch in range(1, 41):
    for rows in torch.randperm(len(x)).split(128):
        svi.step(x[rows], y[rows])
    if epoch % 10 == 0:
        terms = elbo.terms(pair.model, pair.guide, x, y)
        print(f"epoch {epoch}: distortion {terms.distortion:.3f}, rate {terms.rates['z']:.2f} nats per row")

accuracy = (pair.predict(x_test).argmax(-1) == y_test).float().mean()
print(f"held-out accuracy: {accuracy:.1%}")
print(pair.bounds(x_test, y_test))
