"""A VIB with a likelihood, a prior or an encoder of the user's."""

import math

import numpy as np
import pytest
import torch
from pyro import distributions as dist
from pyro.distributions import transforms
from torch import nn
from torch.utils.data import DataLoader

import pyro_ib as ib
from tests.cases import blobs, fit, one_line_error, small_vib

X, Y = blobs(300)


QUICK = {"epochs": 60, "learning_rate": 0.02}


class Decoder(nn.Linear):
    def __init__(self, family):
        super().__init__(2, 1)
        self.family = family

    def forward(self, z):
        return self.family(super().forward(z)[..., 0])


class Censored(dist.TorchDistribution):
    """A waiting time, and whether its end was seen. It has no sampler."""

    def __init__(self, log_rate):
        self.log_rate = log_rate
        super().__init__(log_rate.shape, torch.Size([2]), validate_args=False)

    @property
    def mean(self):
        return torch.stack([(-self.log_rate).exp(), torch.ones_like(self.log_rate)], -1)

    def log_prob(self, y):
        return y[..., 1] * self.log_rate - y[..., 0] * self.log_rate.exp()


def counts():
    y = torch.poisson(1.0 + 4 * Y).where(torch.arange(300) % 9 > 0, math.nan)
    return (lambda h: torch.distributions.Poisson(h.exp())), y, lambda mean: mean, [1, 5, 9]


def ordinal():
    cuts = torch.tensor([-2.0, 2.0])
    return (
        (lambda h: dist.OrderedLogistic(h, cuts)),
        Y,
        lambda probabilities: 1 + probabilities.argmax(1).float(),
        [1, 2, 3],
    )


def censored():
    times = torch.empty(300).exponential_() * (1 + Y)
    return Censored, torch.stack([times.clamp(max=3), times < 3], 1), lambda mean: mean[:, 0], [1, 2, 3]


@pytest.mark.parametrize("case", [counts, ordinal, censored])
def test_a_likelihood_of_ones_own_goes_through_every_call(case, tmp_path):
    family, y, read, expected = case()
    pair = small_vib(None, likelihood=Decoder(family))
    fit(pair, (X, y), beta=0.05, **QUICK)
    found = read(pair.predict(X))
    assert [found[k == Y].mean().item() for k in range(3)] == pytest.approx(expected, rel=0.3)
    relevance = pair.bounds(X, y).relevance
    assert (relevance.kind, 0.02 < relevance.value < 1.2) == ("in-sample", True)
    assert np.isfinite(ib.to_arviz(pair, (X, y), 5)["decoder_log_likelihood"]["y"]).all()
    assert not ib.diagnose(pair, (X, y), (X, y)).table["value"].isna().any()
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path, likelihood=Decoder(family)).predict(X), pair.predict(X))


def test_a_target_outside_the_likelihoods_support_is_named():
    with one_line_error(r"y\[0\] is -1: the likelihood's support"):
        fit(small_vib(None, likelihood=Decoder(counts()[0])), (X, Y - 1))
    with one_line_error(r"likelihood cannot take rows of shape \[32\].*give latent="):
        ib.VIB(4, likelihood=Decoder(dist.Poisson))


class ByLabel(nn.Embedding):
    def forward(self, y):
        return torch.distributions.Normal(super().forward(y), 1.0)


def test_a_prior_that_sees_the_label_pays_only_for_what_is_beyond_it():
    pair = ib.VIB(4, 3, hidden=(16,), prior=ByLabel(3, 2))
    fit(pair, (X, Y), beta=1.0, epochs=150, learning_rate=0.03)
    bounds = pair.bounds(X, Y)
    assert bounds.rate.quantity == "I(X;Z|Y)"
    assert bounds.rate.value < 0.2 < 0.9 < bounds.relevance.value
    assert pair.bounds(X).rate.value > bounds.relevance.value
    assert (pair.predict(X).argmax(1) == Y).float().mean() > 0.97
    with one_line_error("needs every label"):
        fit(pair, (X, Y.where(Y > 0, -1)))


class Shaped(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = nn.Linear(4, 2), kind
        self.flow = transforms.planar(2) if kind == "planar" else transforms.affine_coupling(2)

    def forward(self, x):
        if self.kind in ("laplace", "cauchy"):
            return {"laplace": dist.Laplace, "cauchy": dist.Cauchy}[self.kind](self.net(x), 0.2)
        return dist.TransformedDistribution(dist.Normal(self.net(x), 0.3).to_event(1), [self.flow])


@pytest.mark.parametrize("kind", ["coupling", "planar", "laplace", "cauchy"])
def test_a_posterior_that_is_not_gaussian_goes_through_every_call(kind):
    pair = small_vib(encoder=Shaped(kind), prior=ib.MixturePrior(2, 2))
    fit(pair, (X, Y), beta=1e-5 if kind == "cauchy" else 0.01, epochs=30, learning_rate=0.02)
    assert (pair.predict(X).argmax(1) == Y).float().mean() > 0.9
    if kind != "cauchy":
        torch.testing.assert_close(
            pair.encode(X), pair.posterior(X).sample((2000,)).mean(0), atol=0.4, rtol=0.05
        )
    assert pair.bounds(X, Y).rate.value > pair.bounds(X, Y).relevance.value
    assert np.isfinite(ib.to_arviz(pair, (X, Y), 5)["constant_data"]["rate"]).all()
    found = ib.diagnose(pair, (X, Y)).table["value"]
    assert found.notna().all()
    assert found["information kept"] > 0.5
    assert ib.plots.plot_codes(pair, X, Y).collections
    assert ib.plots.plot_dimensions(pair, X).patches


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 8)

    def forward(self, ids, mask=None):
        return (self.table(ids) * (1 if mask is None else mask[..., None])).sum(1)


class WholeBatch(Words):
    def forward(self, batch):
        return super().forward(batch["ids"], batch["mask"])


def sentences():
    """Only the first word tells the class, and the mask hides the last, which lies."""
    ids = torch.stack([Y, torch.randint(3, 40, (300,)), torch.randint(3, (300,))], 1)
    return {"ids": ids, "mask": torch.tensor([1, 1, 0]).expand(300, 3)}


@pytest.mark.parametrize("form", ["integers", "keywords", "one dict", "loader"])
def test_batches_may_be_integers_or_dicts(form):
    x = sentences()
    pair = ib.VIB(8, 3, encoder=WholeBatch()) if form == "one dict" else ib.VIB(3, 3, encoder=Words())
    x = x["ids"][:, :2].numpy().astype(np.int32) if form == "integers" else x
    rows = (
        [{"ids": x["ids"][i], "mask": x["mask"][i], "labels": Y[i]} for i in range(300)]
        if form == "loader"
        else None
    )
    fit(pair, DataLoader(rows, 64) if rows else (x, Y), epochs=25, learning_rate=0.02, validation=(x, Y))
    assert (pair.predict(x).argmax(1) == Y).float().mean() > 0.98
    assert pair.encode(x).shape == (300, 32)
    assert ib.to_arviz(pair, (x, Y), 2)["posterior"]["z"].shape == (1, 2, 300, 32)
    assert "calibration" in ib.diagnose(pair, (x, Y)).table.index


class Bits(nn.Module):
    """Reads a dict without looking up a key, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 5)
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        return self.linear(torch.cat([part for _, part in batch.items()], 1))


@pytest.mark.covers("VIB:encoder_features", "CEB:encoder_features")
@pytest.mark.parametrize("method", [ib.VIB, ib.CEB])
def test_an_encoder_of_a_declared_width_runs_only_on_data(method):
    with one_line_error("give encoder_features"):
        method(4, 3, encoder=Bits())
    encoder = Bits()
    pair = method(4, 3, encoder=encoder, encoder_features=5)
    assert encoder.calls == 0
    assert pair.predict({"left": X[:, :2], "right": X[:, 2:]}).shape == (300, 3)
    with one_line_error("give encoder_features=5"):
        method(4, 3, encoder=Bits(), encoder_features=6).predict({"all": X})


def test_an_encoder_may_embed_one_column_and_read_the_others_as_numbers():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(3, 5), nn.Linear(3, 5)

        def forward(self, x):
            return self.table(x[:, 0].long()) + self.linear(x[:, 1:])

    x = torch.cat([Y[:, None], X[:, :3]], 1)
    assert ib.VIB(4, 3, encoder=Mixed()).predict(x).shape == (300, 3)
