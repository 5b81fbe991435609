"""The problems, pairs and assertions that several test files share."""

import copy
import json
import re
import shlex
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions import constraints
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_undirected
from typer.testing import CliRunner

import pyro_ib as ib
from pyro_ib.cli.main import app

FIXTURES = Path(__file__).parent / "fixtures"
MARKUP, FORMULA = "<img src=x onerror=alert(1)><b>$\\x$", "=1+1"


def blobs(rows=60, seed=0):
    """Three classes, each around its own corner in four dimensions."""
    y = torch.arange(rows) % 3
    noise = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return 4 * torch.eye(4)[y] + noise, y


def small_vib(classes=3, **options):
    sizes = {"latent": 2} if "encoder" in options else {"latent": 2, "hidden": (16,)}
    return ib.VIB(4, classes, **{**sizes, **options})


def fit(pair, data, **options):
    return ib.fit(pair, data, **{"progress": False, "seed": 0, **options})


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same_state(module, state):
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


@contextmanager
def one_line_error(match, kind=ValueError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def communities(nodes=60, seed=0, **parts):
    """The rows of ``blobs``, each linked to two of its own class. Half the labels are for training."""
    x, y = blobs(nodes, seed)
    source = torch.arange(nodes).repeat(2)
    steps = torch.randint(1, nodes // 3, source.shape, generator=torch.Generator().manual_seed(seed))
    edge_index = to_undirected(torch.stack([source, (source + 3 * steps) % nodes]))
    whole = {"x": x, "y": y, "edge_index": edge_index, "train_mask": torch.arange(nodes) < nodes // 2}
    return Data(**{**whole, **parts})


def shop(rows=80):
    """A table with every kind of column. ``kind`` follows from ``colour``, and ``price`` from ``weight``."""
    rng = np.random.default_rng(0)
    colour, weight = rng.choice(["red", "green", "blue"], rows), rng.uniform(1, 9, rows).round(2)
    return pd.DataFrame(
        {
            "order id": np.arange(rows) + 1000,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D"),
            "colour": colour,
            "weight": np.where(np.arange(rows) % 40 == 7, np.nan, weight),
            "gift": rng.random(rows) < 0.3,
            "price": (400 * weight + rng.normal(0, 50, rows)).round(2),
            "kind": np.where(colour == "red", "warm", "cool"),
        }
    )


def marked_graphs(count=40, seed=0, edge_features=False):
    """Chains of coloured nodes, of class 1 if a red node touches a green one. ``truth`` marks that edge."""
    stream, graphs = torch.Generator().manual_seed(seed), []
    for number in range(count):
        size = int(torch.randint(5, 9, (), generator=stream))
        red = int(torch.randint(size - 3, (), generator=stream))
        colours = torch.zeros(size, dtype=torch.long)
        colours[red], colours[red + (1 if number % 2 else 3)] = 1, 2
        edges = to_undirected(torch.stack([torch.arange(size - 1), torch.arange(1, size)]))
        attr = torch.rand(edges.shape[1], 2, generator=stream) if edge_features else None
        truth = colours[edges].prod(0) > 0
        graphs.append(Data(torch.eye(3)[colours], edges, attr, torch.tensor(number % 2), truth=truth))
    return graphs


class Case(NamedTuple):
    build: Callable
    inputs: Callable
    """Returns the arguments of the model and the guide."""
    latent: str = "z"
    observed: str = "y"
    output: str = "predict"
    """The method that takes the first input alone."""


def images():
    return torch.rand(12, 1, 6, 6), torch.arange(12) % 3


def graph():
    return (communities(),)


def molecules():
    return (Batch.from_data_list(marked_graphs(12, edge_features=True)),)


UNLABELLED = ("joint", "encode")


CASES = {
    "vib": Case(small_vib, blobs),
    "vib-mixture": Case(lambda: small_vib(prior=ib.MixturePrior(2, 3)), blobs),
    "vib-conv": Case(lambda: ib.VIB((1, 6, 6), 3, latent=2, hidden=(8,)), images),
    "vib-regression": Case(lambda: small_vib(None), lambda: (blobs()[0], blobs()[1].float())),
    "vib-two-outputs": Case(lambda: small_vib(None, outputs=2), lambda: (blobs()[0], blobs()[0][:, :2])),
    "vib-multilabel": Case(lambda: small_vib(multilabel=True), lambda: (blobs()[0], blobs()[0][:, :3] > 1)),
    "vib-forgetting": Case(lambda: small_vib(num_groups=2), lambda: (*blobs(), torch.arange(60) % 2)),
    "ceb": Case(lambda: ib.CEB(4, 3, latent=2, hidden=(8,)), blobs),
    "distributed": Case(lambda: ib.DistributedIB(4, 3, [[0, 2]], hidden=(8,)), blobs),
    "subgraph": Case(lambda: ib.SubgraphIB(3, 2, 2, width=8, depth=1), molecules),
    "gib-bern": Case(lambda: ib.GIB(4, 3, latent=2), graph, "xib_1"),
    "gib-cat": Case(lambda: ib.GIB(4, 3, "categorical", latent=2, heads=2, depth=3), graph, "xib_2"),
    "gib-paper-cat": Case(lambda: ib.GIB.paper(4, 3, heads=2, components=3), graph, "xib_1_hop1"),
    "gib-paper-bern": Case(lambda: ib.GIB.paper(4, 3, "bernoulli", hops=1, components=3), graph, "xib_1"),
    "mib": Case(
        lambda: ib.MIB(4, 2, hidden=(8,)), lambda: (blobs()[0], blobs()[0][:, :2]), "z1", *UNLABELLED
    ),
    "mib-three": Case(
        lambda: ib.MIB(4, 3, 2, hidden=(8,)),
        lambda: tuple(blobs(seed=n)[0][:, : 4 - n] for n in range(3)),
        "z1",
        *UNLABELLED,
    ),
    "mib-table": Case(
        lambda: ib.MIB(4, hidden=(8,), critic="infonce"), lambda: blobs()[:1], "z1", *UNLABELLED
    ),
    "mib-images": Case(lambda: ib.MIB((1, 6, 6), hidden=(8,)), lambda: images()[:1], "z1", *UNLABELLED),
    "vdb": Case(lambda: ib.VDB(4, hidden=(8,)), lambda: (blobs()[0], blobs()[1] == 0)),
    "vdb-conv": Case(
        lambda: ib.VDB((1, 6, 6), hidden=(8,), gradient_penalty=0.1), lambda: (images()[0], images()[1] == 0)
    ),
    "dgi": Case(lambda: ib.DGI(4, 6), graph, "z_corrupted", "shuffled", "encode"),
    "dgi-gaussian": Case(lambda: ib.DGI(4, 6, gaussian=True), graph, "z", *UNLABELLED),
}


def as_data(inputs):
    return inputs if len(inputs) > 1 else inputs[0]


def train(pair, inputs, optimiser=None, steps=2, particles=1):
    svi = SVI(pair.model, pair.guide, optimiser or pyro.optim.Adam({"lr": 0.01}), ib.BetaELBO(0.1, particles))
    return [svi.step(*inputs) for _ in range(steps)]


def unmoved(pair, before):
    return [name for name, parameter in pair.named_parameters() if torch.equal(parameter, before[name])]


def ceb(base=ib.Program, **options):
    """Both halves have a layer of one name, and the model cannot run without its labels."""

    class Guide(base):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 2)
            self.noise = PyroParam(torch.tensor(0.5), constraints.positive) if base is PyroModule else 0.5

        def forward(self, x, y=None):
            with pyro.plate("batch", len(x)):
                pyro.sample("code", dist.Normal(self.net(x), self.noise).to_event(1))

    class Model(base):
        def __init__(self):
            super().__init__()
            self.centres, self.net = nn.Embedding(3, 2), nn.Linear(2, 3)

        def forward(self, x, y):
            with pyro.plate("batch", len(x)):
                z = pyro.sample("code", dist.Normal(self.centres(y), 1.0).to_event(1))
                pyro.sample("label", dist.Categorical(logits=self.net(z)), obs=y)

    return ib.Pair(Model(), Guide(), **options)


class Regression(PyroModule):
    """Global weights, a noise and group effects, and a code for each row."""

    def __init__(self):
        super().__init__()
        self.w = PyroSample(dist.Normal(0.0, 2.0).expand([2]).to_event(1))

    def forward(self, x, group, y=None):
        slope, noise = x @ self.w, pyro.sample("noise", dist.LogNormal(0.0, 0.5))
        with pyro.plate("groups", 3):
            effects = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean_y", slope + effects[group])
            pyro.sample("y", dist.Normal(mean + pyro.sample("z", dist.Normal(0.0, 0.3)), noise), obs=y)


class RegressionGuide(PyroModule):
    def __init__(self, model):
        super().__init__()
        self.globals = AutoNormal(pyro.poutine.block(model, hide=["z"]))
        self.net, self.log_scale = nn.Linear(6, 1), nn.Parameter(torch.tensor(-1.0))

    def forward(self, x, group, y=None):
        self.globals(x, group, y)
        known = torch.cat([x, nn.functional.one_hot(group, 3), (x[:, 0] * 0 if y is None else y)[:, None]], 1)
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(self.net(known)[:, 0], self.log_scale.exp()))


def regression():
    model = Regression()
    return ib.Pair(model, RegressionGuide(model))


def mean_model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


ALL = {
    **{name: case for name, case in CASES.items() if name != "subgraph"},  # Its batches differ in shape.
    "vgan": Case(lambda: ib.VGAN(4, hidden=(8,), gradient_penalty=0.1), lambda: blobs()[:1]),
    "vib-budget": Case(lambda: small_vib(max_rate=1.0, dropout=0.2), blobs),
    "own": Case(ceb, blobs),
    "discrete": Case(lambda: ib.DiscreteIB([[3, 1], [1, 3]]), lambda: [None]),
}


def gradients_of(pair, data, **options):
    """Return the history, and what Adam is given at each step. Its weights would hide a gradient's scale."""
    seen = []

    def keep(optimizer, *_):
        seen.append([each.grad.clone() for each in pair.parameters() if each.grad is not None])

    with register_optimizer_step_pre_hook(keep):
        return torch.tensor(fit(pair, data, **options).to_numpy()), seen


def both_ways(case, **fast):
    plain, data = case.build().double(), as_data(case.inputs())
    # Seven rows a batch leave batches of two sizes, and the schedule moves β at every step.
    options = {"epochs": 3, **({"batch_size": 7} if isinstance(case.inputs()[0], torch.Tensor) else {})}
    options |= {} if plain.max_rate or plain.recipe.beta == 0 else {"beta": ib.Anneal(0.01, 0.3)}
    other = copy.deepcopy(plain)
    found = gradients_of(other, data, **options, **fast)
    expected = gradients_of(plain, data, **options, replay=False)
    torch.testing.assert_close((found, snapshot(other)), (expected, snapshot(plain)), rtol=1e-5, atol=1e-6)


def run(command, fails=None):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == (1 if fails else 0), result.output
    if fails:
        assert re.fullmatch(f"error: .*{fails}.*\n", result.output), result.output
    return result.output


def metrics(out="out"):
    return json.loads(Path(out, "metrics.json").read_text())
