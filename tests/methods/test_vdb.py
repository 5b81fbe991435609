import json
import math

import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn.functional import softplus

import pyro_ib as ib
from pyro_ib.utils.sparse import SparseTable
from tests.cases import FIXTURES, assert_same_state, fit, one_line_error, snapshot


def mixed(rows=2000):
    y = (torch.arange(rows) % 4 == 0).float()
    return torch.randn(rows, 4) + 1.5 * y[:, None], y


def small(kind=ib.VDB, *arguments, **options):
    return kind(4, *arguments, **{"hidden": (16,), "latent": 2, **options})


class Sharp(nn.Module):
    """A code with almost no noise, so that a loss has one value."""

    def __init__(self):
        super().__init__()
        self.map = nn.Linear(4, 2)

    def forward(self, x):
        return self.map(x), torch.full((2,), 1e-6)


def test_the_loss_is_the_papers_on_unequal_batches():
    pair = ib.VDB(4, encoder=Sharp(), gradient_penalty=0.3)
    real, generated = torch.randn(3, 4) + 2, torch.randn(17, 4)
    beta, encoder, head = pair.beta["z"], pair.guide.encoder.map, pair.model.head

    def rate(x):
        return (encoder(x).square() / 2 - math.log(1e-6) - 0.5).sum(1).mean()

    def logit(x):
        return head(encoder(x), x)

    expected = softplus(-logit(real)).mean() + softplus(logit(generated)).mean()
    expected += (
        beta * (rate(real) + rate(generated)) / 2 + 0.3 * (head.weight @ encoder.weight).square().sum()
    )
    torch.testing.assert_close(pair.loss(real, generated), expected)


def test_beta_takes_the_dual_step_and_stops_at_zero():
    real, generated = torch.randn(5, 4), torch.randn(9, 4)
    pair = small(ib.VDB, 0.01, step_size=0.5)
    x, y = torch.cat([real, generated]), torch.arange(14) < 5
    expected = pair.beta["z"] + 0.5 * (pair.bounds(x, y).rate.value - 0.01)
    with torch.no_grad():
        pair.loss(real, generated)
    pair.loss(real, generated)
    assert pair.beta["z"] == pytest.approx(expected, rel=1e-4)
    assert not pair.dual.value.requires_grad
    slack = small(ib.VDB, 100.0, step_size=0.5)
    slack.loss(real, generated)
    assert slack.beta == {"z": 0.0}


def test_the_classification_loss_reaches_the_mean_and_the_scale_but_not_the_rows():
    pair, generated = small(ib.VDB, None), torch.randn(8, 4, requires_grad=True)
    pair.loss(torch.randn(8, 4), generated).backward()
    assert (pair.guide.encoder.head.weight.grad.abs().sum(1) > 0).all()
    assert generated.grad is None


def test_a_generator_step_leaves_the_discriminator_untouched_and_pays_no_rate():
    pair = ib.VDB(4, encoder=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
    before, generated = snapshot(pair), torch.randn(8, 4, requires_grad=True)
    loss = pair.generator_loss(generated)
    loss.backward()
    assert_same_state(pair, before)
    assert all(each.grad is None and each.requires_grad for each in pair.parameters())
    assert generated.grad.abs().sum() > 0
    torch.testing.assert_close(loss, softplus(-pair.model.head(pair.encode(generated), generated)).mean())


@pytest.mark.parametrize("budget", [0.1, 0.4])
def test_a_fit_ends_at_its_budget_and_pays_real_rows_more(budget):
    pair, (x, y) = small(ib.VDB, budget), mixed()
    fit(pair, (x, y), epochs=70, learning_rate=0.01)
    bounds, reward = pair.bounds(x, y), pair.reward(x)
    assert bounds.rate.value == pytest.approx(budget, rel=0.1)
    assert 0 < bounds.relevance.value < bounds.rate.value
    assert reward[y == 1].mean() > 1.5 * reward[y == 0].mean() > 0


def test_a_slack_budget_ends_with_beta_at_zero():
    pair = small(ib.VDB, 1000.0)
    fit(pair, mixed(), epochs=25)
    assert pair.beta == {"z": 0.0}


@pytest.mark.parametrize("kind", [ib.VDB, ib.VGAN])
def test_a_resumed_run_continues_beta(kind, tmp_path):
    data = mixed(300) if kind is ib.VDB else mixed(300)[0]
    whole, resumed = small(kind, 0.01), small(kind, 0.01)
    expected = fit(whole, data, epochs=4)

    def die(row):
        if row["epoch"] == 2:
            raise SystemExit

    with pytest.raises(SystemExit):
        fit(small(kind, 0.01), data, epochs=4, checkpoint=tmp_path, callback=die)
    assert fit(resumed, data, epochs=4, checkpoint=tmp_path).equals(expected)
    assert expected["beta"].nunique() == 4
    assert_same_state(resumed, snapshot(whole))
    ib.save(whole, tmp_path / "model")
    assert ib.load(tmp_path / "model").beta == whole.beta


@pytest.mark.slow
def test_vgan_learns_a_shifted_gaussian_in_any_unit_and_samples_once_saved(tmp_path):
    x, pair = torch.randn(1280, 4) * torch.tensor([1, 10, 100, 0.1]) + 50, small(ib.VGAN, hidden=(32, 32))
    history = fit(pair, x, epochs=80, learning_rate=0.01)
    samples = pair.sample(2000, seed=1)
    assert ((samples.mean(0) - x.mean(0)).abs() < 0.3 * x.std(0)).all()
    assert ((samples.std(0) / x.std(0)).log().abs() < 0.4).all()
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path).sample(2000, seed=1), samples)
    assert list(ib.plots.plot_budget(history, 0.5).lines[0].get_ydata()) == list(history["rate"])
    assert len(ib.plots.plot_samples(samples, x).collections[1].get_offsets()) == 2000


@pytest.mark.parametrize("columns", [1, 3, 40])
def test_a_tables_generator_starts_at_half_the_datas_spread(columns):
    x, pair = torch.randn(2000, 2) @ torch.randn(2, columns) + 7, ib.VGAN(columns)
    fit(pair, x, epochs=1, batch_size=2000, learning_rate=1e-9)
    torch.testing.assert_close(pair.sample(4000).std(0), x.std(0) / 2, rtol=0.15, atol=0)


def test_vgan_makes_images_of_any_size_in_the_datas_range():
    x, pair = 255 * torch.rand(8, 3, 7, 10), ib.VGAN((3, 7, 10), gradient_penalty=0.1)
    fit(pair, x, epochs=2)
    samples = pair.sample(5)
    assert x.min() <= samples.min() < samples.max() <= x.max()
    assert ib.plots.plot_samples(samples).images[0].get_array().shape == (2 * 9, 3 * 12, 3)


@pytest.mark.parametrize("shape", [(4,), (1, 8, 8)])
def test_a_gan_trains_alike_in_any_unit(shape):
    x, samples = torch.rand(64, *shape, dtype=torch.float64), []
    for unit in (1, 1 / 256):
        pair = ib.VGAN(shape, hidden=(8,)).double()
        fit(pair, unit * x, epochs=4)
        samples.append(pair.sample(5, seed=0) / unit)
    torch.testing.assert_close(*samples, rtol=1e-4, atol=1e-5)


def test_a_users_generator_is_trained():
    generator = nn.Linear(3, 4)
    before = generator.weight.clone()
    fit(small(ib.VGAN, noise=3, generator=generator), mixed(50)[0], epochs=2)
    assert 0 < (generator.weight - before).abs().max() < 0.01


@pytest.mark.parametrize("name", ["vdb", "vgan", "vgan-images", "reward"])
def test_format_1_opens_whole(name):
    pair, stored = (
        ib.load(FIXTURES / f"format-1-{name}"),
        json.loads((FIXTURES / "format-1-vdb.json").read_text()),
    )
    x = torch.tensor(stored[name]["x"])
    torch.testing.assert_close(pair.reward(x), torch.tensor(stored[name]["reward"]))
    assert pair.beta["z"] == pytest.approx(stored[name]["beta"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ib.VDB(4, 0), "max_rate must be"),
        (lambda: fit(small(), (torch.randn(6, 4), torch.ones(6))), "real rows, y = 1, and generated"),
        (lambda: fit(small(), (torch.randn(6, 4), torch.arange(6))), "1 for a real row"),
        (lambda: small().loss(torch.randn(6, 4), torch.randn(6, 3)), "generated must have shape"),
        (lambda: small().loss(torch.randn(6, 4), torch.randn(0, 4)), "generated is empty"),
        (lambda: fit(small(ib.VGAN), mixed(8)), "real rows alone"),
        (lambda: small(ib.VGAN, noise=3, generator=nn.Linear(3, 5)), r"makes rows of shape \[5\]"),
        (lambda: ib.plots.plot_samples(torch.ones(3, 2, 4, 4)), "samples must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with one_line_error(message):
        call()


@pytest.mark.covers(
    "VDB.as_module:draws", "VDB.as_module:seed", "VGAN.as_module:draws", "VGAN.as_module:seed"
)
@pytest.mark.parametrize("kind", [ib.VDB, ib.VGAN])
def test_as_a_module_it_is_the_log_of_predict_with_its_gradient(kind):
    pair, x = small(kind).double(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    module = pair.as_module(5, seed=2)
    torch.testing.assert_close(module(x).exp(), pair.predict(x, 5, seed=2))
    assert torch.autograd.gradcheck(module, x)
    nn.init.constant_(pair.model.head.bias, 200)
    assert module(x)[:, 0].max().item() == pytest.approx(-200, abs=5)


@pytest.mark.covers("VDB.bounds:entropy", "VGAN.bounds:entropy")
def test_the_entropy_of_an_equal_mix_is_known():
    with pytest.warns(UserWarning, match="entropy has no effect"):
        small().bounds(*mixed(8), entropy=1.0)


@pytest.mark.parametrize("kind", [ib.VDB, ib.VGAN])
def test_sparse_rows_stay_sparse_and_give_the_dense_results(kind):
    x, y = mixed(60)
    x, found = x.where(x > 1, 0), []
    for rows in (x, sparse.csr_array(x.numpy())):
        pair = small(kind)
        fit(pair, (rows, y) if kind is ib.VDB else rows, epochs=2)
        found.append(
            [pair.predict(rows), pair.encode(rows), pair.reward(rows), pair.bounds(rows, y).rate.value]
        )
    assert isinstance(pair.prepare(rows)[0], SparseTable)
    torch.testing.assert_close(*found)


def test_outlying_cells_set_no_scale_of_a_gans():
    table, images = torch.randn(400, 4) + 50, torch.rand(40, 1, 8, 8)
    table[:30, 0] = images[:3, 0, 0, 0] = -9999
    for x, pair, centre in ((table, small(ib.VGAN), 50), (images, ib.VGAN((1, 8, 8)), 0.5)):
        fit(pair, x, epochs=1)
        assert (pair.sample(100) - centre).abs().max() < 5
