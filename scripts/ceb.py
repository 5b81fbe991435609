"""A bottleneck of your own: the Conditional Entropy Bottleneck (Fischer, 2020), through every call."""

import tempfile

import pyro
import pyro.distributions as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import pyro_ib as ib


class Guide(ib.Program):
    def __init__(self, features, latent):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, latent))

    def forward(self, x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(self.encoder(x), 0.3).to_event(1))


class Model(ib.Program):
    def __init__(self, classes, latent):
        super().__init__()
        self.centres, self.decoder = nn.Embedding(classes, latent), nn.Linear(latent, classes)

    def forward(self, x, y):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(self.centres(y), 0.3).to_event(1))  # The prior sees the label.
            pyro.sample("y", dist.Categorical(logits=self.decoder(z)), obs=y)


pyro.set_rng_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)

pair = ib.Pair(Model(10, 8), Guide(64, 8))
swept = ib.sweep(pair, (x, y), betas=[0, 0.03, 0.3], seeds=1, epochs=40, progress=False)
ib.fit(pair, (x, y), beta=0.03, epochs=100, validation=0.1, seed=0, progress=False)

print(swept.curve.round(3), pair.bounds(x_test, y_test), ib.diagnose(pair, (x_test, y_test)), sep="\n")
print(pair.posterior(x_test), pair.encode(x_test).shape, ib.to_arviz(pair, (x_test, y_test))["posterior"])
with tempfile.TemporaryDirectory() as folder:
    ib.save(pair, folder)
    loaded = ib.load(folder, model=Model(10, 8), guide=Guide(64, 8))
accuracy = (loaded.predict(x_test).argmax(-1).numpy() == y_test).mean()
print(f"held-out accuracy: {accuracy:.1%}")
