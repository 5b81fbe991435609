"""What a pair is told, and the rules that stand in where it is told nothing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from pyro import distributions as dist
from torch import nn

import pyro_ib as ib
from tests.cases import CASES, blobs, ceb, fit, one_line_error, small_vib

X, Y = DATA = blobs(30)


class Table(ib.Program):
    """A guide, or its model, over rows and over their four columns. It keeps the shape of each draw."""

    def __init__(self, observes):
        super().__init__()
        self.net, self.observes, self.shapes = nn.Linear(4, 4), observes, []

    def forward(self, x):
        with pyro.plate("people", len(x), dim=-2), pyro.plate("columns", 4, dim=-1):
            z = pyro.sample("z", dist.Normal(0 * x if self.observes else self.net(x), 1.0))
            self.shapes.append(z.shape)
            if self.observes:
                pyro.sample("x", dist.Normal(z, 1.0), obs=x)


def table(**options):
    return ib.Pair(Table(True), Table(False), **options)


def test_the_rows_plate_is_the_one_that_follows_the_batch():
    assert table().structure((X[:4],)).rows == {"people"}


@pytest.mark.covers("Pair:plate")
def test_the_rows_plate_may_be_named():
    def model():
        with pyro.plate("people", 3, dim=-2), pyro.plate("columns", 4, dim=-1):
            pyro.sample("x", dist.Normal(0.0, 1.0), obs=X[:3])

    assert ib.Pair(model, lambda: None).structure(()).rows == {"people"}
    assert ib.Pair(model, lambda: None, plate="columns").structure(()).rows == {"columns"}
    with one_line_error("plate='rows' names none of the pair's plates: .*people"):
        ib.Pair(model, lambda: None, plate="rows").structure(())


@pytest.mark.covers("Pair:vectorize")
@pytest.mark.parametrize(("vectorize", "shape"), [(False, (30, 4)), (True, (6, 30, 4))])
def test_draws_share_a_pass_only_if_that_is_declared(vectorize, shape):
    pair = table(vectorize=vectorize)
    torch.testing.assert_close(pair.predict(X, 6), pair.guide.net(X))
    assert pair.model.shapes[-1] == shape


class Scores(ib.Program):
    """A guide with a parameter for each row."""

    def __init__(self, inside_a_layer):
        super().__init__()
        self.held = (
            nn.ParameterList([torch.zeros(200)]) if inside_a_layer else nn.Parameter(torch.zeros(1, 200)[0])
        )

    def forward(self, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Normal(next(self.parameters()), 1.0))


def noisy_scores(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def test_a_guides_own_parameter_for_each_row_means_the_full_batch():
    with one_line_error("no validation data or batch_size, because it holds a parameter for each row"):
        fit(ib.Pair(noisy_scores, Scores(False)), torch.randn(200), batch_size=50)


@pytest.mark.covers("Pair:full_batch")
def test_an_error_on_a_batch_is_raised_and_names_full_batch():
    y = torch.randn(200)
    with pytest.raises(ValueError, match=r"(?s)Shape mismatch.*full_batch=True"):
        fit(ib.Pair(noisy_scores, Scores(True)), y)
    assert len(fit(ib.Pair(noisy_scores, Scores(True), full_batch=True), y, epochs=2)) == 2


def test_a_backward_pass_without_a_step_trains_nothing():
    pair = small_vib()
    ib.BetaELBO().differentiable_loss(pair.model, pair.guide, *DATA).backward()
    assert not pair.trained
    torch.optim.SGD(pair.parameters(), 0.1).step()
    assert pair.trained


ON_ROWS = [name for name in CASES if name.startswith(("vib", "ceb", "distributed", "vdb"))]


@pytest.mark.covers("Pair.as_module:draws", "Pair.as_module:seed")
@pytest.mark.parametrize("name", [*ON_ROWS, "own"])
def test_as_module_is_predict_with_its_gradient(name):
    pair, data = (ceb(), DATA) if name == "own" else (CASES[name].build(), CASES[name].inputs())
    fit(pair.double(), data, epochs=1)
    module, x = pair.as_module(4, seed=3), (0.99 * data[0][:2]).double().requires_grad_()
    numeric = name in ("vib-regression", "vib-two-outputs")
    torch.testing.assert_close(module(x) if numeric else module(x).exp(), pair.predict(x, 4, seed=3))
    assert torch.autograd.grad(module(x).flatten()[0], x)[0].abs().sum() > 0
    assert torch.autograd.gradcheck(module, x, fast_mode=True)


def test_a_pair_without_a_target_says_so():
    with one_line_error("MIB does not predict"):
        ib.MIB(4, 2).as_module()


def test_threads_get_what_they_would_alone():
    pair, batches = small_vib(), X.split(5)
    untrained = copy.deepcopy(pair)

    def work(number):
        if number % 6:
            return pair.predict(batches[number % 6], seed=number)
        return torch.tensor(fit(copy.deepcopy(untrained), DATA, epochs=2, seed=number)["loss"].tolist())

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(30)))
    torch.testing.assert_close(together, [work(number) for number in range(30)], rtol=0, atol=0)
