"""AttributionIB: planted answers, the same loop by hand, and a network that is left as it was."""

import copy
import math
import subprocess
import sys
from collections import OrderedDict
from functools import cache
from pathlib import Path

import pandas as pd
import pyro
import pytest
import torch
from pyro.infer.inspect import get_model_relations
from torch import nn
from torch.nn import functional as F

import pyro_ib as ib
from pyro_ib import AttributionIB
from pyro_ib.utils.rng import seeded

CPU = torch.device("cpu")
PAD, START, GOOD, BAD = range(4)


@pytest.fixture(autouse=True)
def _seed():
    with seeded(CPU, 0):
        yield


def trained(network, x, y, steps=150):
    optimiser = torch.optim.AdamW(network.parameters(), 0.02, weight_decay=0.3)
    for _ in range(steps):
        optimiser.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimiser.step()
    return network


@cache
def table():
    """Columns 2 and 5 decide."""
    with seeded(CPU, 1):
        x = torch.randn(500, 10)
        network = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 2))
        return trained(network, x, (x[:, 2] + x[:, 5] > 0).long()), x


def convolutional():
    layers = OrderedDict(
        first=nn.Conv2d(3, 4, 3, padding=1),
        norm=nn.BatchNorm2d(4),
        middle=nn.Conv2d(4, 6, 3, stride=2, padding=1),
        relu=nn.ReLU(inplace=True),
        drop=nn.Dropout(),
        pool=nn.AdaptiveMaxPool2d(1),
        flat=nn.Flatten(),
        head=nn.Linear(6, 3),
    )
    return nn.Sequential(layers)


def images(count=6):
    return torch.randn(count, 3, 8, 12)


class Reader(nn.Module):
    """torch's own transformer, which puts the rows second unless ``batch_first``."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.embedding = nn.Embedding(20, 6, padding_idx=PAD)
        block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=batch_first)
        self.head = nn.Linear(6, 2)
        self.batch_first = batch_first

    def forward(self, input_ids, attention_mask):
        swap = (0, 0) if self.batch_first else (0, 1)
        state = self.embedding(input_ids).transpose(*swap)
        state = self.encoder(state, src_key_padding_mask=attention_mask == 0).transpose(*swap)
        return {"logits": 4 * self.head((state * attention_mask[..., None]).sum(1))}


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8, padding_idx=PAD), nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.embedding(ids).sum(1))


def texts(lengths=(5, 9, 3, 7, 9, 4), width=9):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(4, 20, mask.shape) * mask
    ids[:, 0] = START
    return {"input_ids": ids, "attention_mask": mask}


# The answers.


def test_the_bits_lie_on_the_deciding_columns():
    network, x = table()
    nats = AttributionIB(network, reference=x, batch_size=64).attribute(x[:64])
    assert nats.shape == (64, 10)
    assert nats[:, [2, 5]].sum() > 0.95 * nats.sum()


def test_without_a_price_they_do_not():
    network, x = table()
    nats = AttributionIB(network, reference=x, beta=0, batch_size=64).attribute(x[:64])
    assert nats[:, [2, 5]].sum() < 0.5 * nats.sum()


def test_the_bits_lie_on_the_deciding_token():
    ids, y = texts([6, 9] * 100)["input_ids"], torch.arange(200) // 2 % 2
    ids[range(200), torch.randint(1, 6, (200,))] = GOOD + y
    nats = AttributionIB(trained(Bag(), ids, y), "embedding", ids).attribute(ids[:8])
    assert (nats.argmax(1) == ((ids[:8] == GOOD) | (ids[:8] == BAD)).long().argmax(1)).all()
    assert nats.amax(1).sum() > 0.95 * nats.sum()
    assert (nats[ids[:8] <= START] == 0).all()


@pytest.mark.covers("AttributionIB.attribute:target", "AttributionIB.explain:target")
def test_each_class_gets_its_own_part_of_an_image():
    network = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network[0].weight.data = 40 * torch.eye(2)[..., None, None]
    x = torch.zeros(1, 2, 12, 24)
    x[:, 0, 2:10, 2:10] = x[:, 1, 2:10, 14:22] = 1
    explainer = AttributionIB(network, "1", (torch.rand(20, 2, 12, 24) < 0.2).float())
    left, right = explainer.attribute(x, 0), explainer.explain(x, [1]).nats
    assert left[:, 2:10, 2:10].sum() > 0.9 * left.sum()
    assert right[:, 2:10, 14:22].sum() > 0.9 * right.sum()


def test_a_regression_reaches_the_optimum_of_its_closed_form():
    """For f(x) = x at m = 0, s = 1, the loss is (1 - λ)²(x² + 1) / 2 + β KL."""
    reference = torch.tensor([[-1.0], [1.0]])
    mask = torch.linspace(0, 0.999, 5000)
    divergence = 0.5 * (4 * mask**2 + (1 - mask) ** 2 - 1) - (1 - mask).log()
    best = ((1 - mask) ** 2 * 5 / 2 + 0.3 * divergence).argmin()
    explainer = AttributionIB(nn.Identity(), reference=reference, beta=0.3, steps=80, draws=20000)
    assert explainer.attribute([[2.0]]).item() == pytest.approx(divergence[best].item(), rel=0.03)


def test_a_regression_does_not_depend_on_its_units():
    x, network = torch.randn(50, 3), nn.Linear(3, 1, bias=False)
    units = torch.tensor([1e3, 1e-3, 1.0])
    rescaled = copy.deepcopy(network)
    rescaled.weight.data *= 1e4 / units
    expected = AttributionIB(network, reference=x).attribute(x[:3])
    found = AttributionIB(rescaled, reference=pd.DataFrame(x * units)).attribute((x[:3] * units).numpy())
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)


def test_it_is_the_papers_loop():
    network, x, y = convolutional().double().eval(), images().double(), torch.tensor([0, 2])
    found = AttributionIB(network, "middle", x, steps=5, draws=1, beta=0.01, blur=0).explain(x[:2], y)

    with torch.no_grad():
        features = network[:3](x).permute(0, 2, 3, 1)
    mean, scale, features = features.mean((0, 1, 2)), features.std((0, 1, 2), correction=0), features[:2]
    logits = torch.full_like(features, 3.0, requires_grad=True)
    optimiser = torch.optim.Adam([logits], 1.0)

    def divergence():
        mask, standard = logits.sigmoid(), (features - mean) / scale
        return (0.5 * ((mask * standard) ** 2 + (1 - mask) ** 2 - 1) - (1 - mask).log()).sum((1, 2, 3))

    for step in range(5):
        with seeded(CPU, 0, step):
            noise = mean + scale * torch.randn_like(features[0].contiguous())
        z = logits.sigmoid() * features + (1 - logits.sigmoid()) * noise
        loss = F.cross_entropy(network[3:](z.permute(0, 3, 1, 2)), y, reduction="none") + 0.01 * divergence()
        logits.grad = torch.autograd.grad(loss.sum(), logits)[0]
        optimiser.step()
    assert found.nats.shape == (2, 8, 12)
    torch.testing.assert_close(found.total, divergence().detach())
    torch.testing.assert_close(found.bits * math.log(2), found.nats)
    torch.testing.assert_close(found.original_probability, network(x[:2]).softmax(1)[[0, 1], y].detach())


@pytest.mark.covers("AttributionIB:beta", "AttributionIB.explain:draws")
def test_the_probability_follows_what_is_kept():
    network, x = table()
    clear = x[(x[:, 2] + x[:, 5]).abs() > 2][:4]
    kept, lost = (AttributionIB(network, reference=x, beta=beta, steps=30) for beta in (0.01, 100))
    assert (kept.explain(clear).probability > 0.95).all()
    found = lost.explain(clear, draws=60)
    assert (found.total < 0.01).all()
    assert found.probability.mean().item() == pytest.approx(0.5, abs=0.15)
    assert found.loss.ne(lost.explain(clear, draws=1).loss).all()


@pytest.mark.covers("AttributionIB:loss")
def test_a_loss_of_ones_own():
    network, x = table()
    own = AttributionIB(network, reference=x, loss=nn.CrossEntropyLoss(reduction="none"), steps=5)
    expected = AttributionIB(network, reference=x, steps=5).attribute(x[:3], 1)
    torch.testing.assert_close(own.attribute(x[:3], 1), expected, rtol=1e-3, atol=1e-4)
    second = AttributionIB(nn.Identity(), reference=x, loss=lambda output, own: (output - own)[:, 1] ** 2)
    found = second.explain(x[:3])
    assert found.nats.argmax(1).tolist() == [1, 1, 1]
    assert found.probability is None


def test_a_network_that_ends_in_a_softmax_gets_the_same_map():
    network, x = convolutional(), images()
    maps = [
        AttributionIB(each, layer, x, steps=5).attribute(x[:2])
        for each, layer in [(network, "middle"), (nn.Sequential(network, nn.Softmax(1)), network.middle)]
    ]
    torch.testing.assert_close(*maps, rtol=1e-3, atol=1e-4)


@pytest.mark.covers(
    "AttributionIB:layer",
    "AttributionIB:reference",
    "AttributionIB:steps",
    "AttributionIB:draws",
    "AttributionIB:blur",
    "AttributionIB:seed",
)
@pytest.mark.parametrize(
    "option",
    [
        {"layer": "first"},
        {"reference": torch.ones(2, 3, 8, 12)},
        {"steps": 4},
        {"draws": 3},
        {"blur": 2},
        {"seed": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_changes_the_map(option):
    network, x = convolutional(), images()
    usual = {"layer": "middle", "reference": x, "steps": 3}
    first, again, other = (
        AttributionIB(network, **each).attribute(x[:1]) for each in (usual, usual, usual | option)
    )
    assert first.equal(again)
    assert first.isfinite().all()
    assert other.isfinite().all()
    assert not first.equal(other)


# Batches and padding.


@pytest.mark.covers("AttributionIB:batch_size")
def test_a_map_does_not_depend_on_its_batch():
    network, x = convolutional().double(), images().double()
    explainer = AttributionIB(network, "middle", x, draws=1, batch_size=4)
    sizes = set()
    network.head.register_forward_hook(lambda module, inputs, output: sizes.add(len(output)))
    together = explainer.attribute(x)
    assert sizes == {4, 2}
    torch.testing.assert_close(explainer.attribute(x[[5, 1]]), together[[5, 1]])


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("padding", [(0, 40), (35, 0)])
def test_a_map_does_not_depend_on_its_padding(padding, batch_first):
    inputs = texts()
    explainer = AttributionIB(Reader(batch_first).double(), reference=inputs, steps=6)
    assert explainer.layer == "encoder.layers.0"
    alone = explainer.attribute({name: part[:1, :5] for name, part in inputs.items()})
    padded = explainer.attribute({name: F.pad(part, padding) for name, part in inputs.items()})
    torch.testing.assert_close(padded[:1], F.pad(alone, (padding[0], 4 + padding[1])))
    assert alone[0, 0] == 0
    assert (alone[0, 1:] > 0).all()


def test_the_tokenizer_may_mark_the_special_tokens():
    inputs = texts()
    inputs["input_ids"][:, 1] = GOOD
    inputs["special_tokens_mask"] = (inputs["input_ids"] <= GOOD).long()
    nats = AttributionIB(Reader(), reference=inputs, steps=2).attribute(inputs)
    assert (nats == 0).equal(inputs["special_tokens_mask"].bool())


# The network.


def state_of(network):
    modules = [
        (vars(each).keys() - set(), each.training, dict(each._forward_hooks)) for each in network.modules()
    ]
    gradients = [(each.requires_grad, repr(each.grad)) for each in network.parameters()]
    weights = {name: each.tolist() for name, each in network.state_dict().items()}
    return (
        modules,
        gradients,
        weights,
        torch.get_rng_state().tolist(),
        torch.backends.mha.get_fastpath_enabled(),
    )


@pytest.mark.parametrize("failing_call", [None, 1, 3, 5])
def test_the_network_is_left_as_it_was(failing_call):
    network, x = convolutional(), images()
    network.first(x).sum().backward()
    network.head.bias.requires_grad_(False)
    network.drop.eval()
    calls = []

    def fail(module, inputs, output):
        calls.append(1)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    network.head.register_forward_hook(fail)
    before, inputs = state_of(network), x.clone()
    try:
        AttributionIB(network, "middle", x, steps=3).double().train().explain(x)
    except KeyboardInterrupt:
        assert failing_call
    assert state_of(network) == before
    assert x.equal(inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_matter(mode):
    network, x = convolutional(), images()
    expected = AttributionIB(network, "middle", x, steps=2).attribute(x, 1)
    with mode():
        assert AttributionIB(network, "middle", x + 0, steps=2).attribute(x + 0, 1).equal(expected)


def test_a_network_in_bfloat16_gets_masks_in_float32():
    x = images()
    nats = AttributionIB(convolutional().bfloat16(), "middle", x, steps=2).attribute(x)
    assert nats.dtype == torch.float32
    assert nats.isfinite().all()


# The rest of the library.


def test_stock_svi_moves_the_masks_alone():
    network, x = convolutional(), images()
    explainer = AttributionIB(network, "middle", x, steps=1)
    arguments = explainer.prepare((x, 1))
    before = state_of(network)[:3], explainer.guide.logits.clone()
    elbo = pyro.infer.TraceMeanField_ELBO()
    with seeded(CPU, 1):
        expected = len(x) * ib.BetaELBO(1.0).loss(explainer.model, explainer.guide, *arguments)
    with seeded(CPU, 1):
        loss = pyro.infer.SVI(explainer.model, explainer.guide, pyro.optim.Adam({}), elbo).step(*arguments)
    assert loss == pytest.approx(expected)
    assert state_of(network)[:3] == before[0]
    assert not explainer.guide.logits.equal(before[1])


@pytest.mark.parametrize("kind", ["image", "text", "regression", "own loss"])
def test_stock_pyro_draws_the_model_and_predicts(kind):
    network, layer, x, loss = {
        "image": lambda: (convolutional(), "middle", images(), None),
        "text": lambda: (Reader(), None, texts(), None),
        "regression": lambda: (nn.Linear(3, 1), None, torch.randn(6, 3), None),
        "own loss": lambda: (nn.Linear(3, 2), None, torch.randn(6, 3), nn.L1Loss(reduction="none")),
    }[kind]()
    explainer = AttributionIB(network, layer, x, loss=loss, steps=1)
    arguments = explainer.prepare(x)
    assert get_model_relations(explainer.model, arguments)["sample_sample"] == {"z": [], "y": ["z"]}
    predictive = pyro.infer.Predictive(explainer.model, guide=explainer.guide, num_samples=2)
    assert predictive(*arguments)["z"].shape[0] == 2


def test_arviz_gets_the_draws_of_the_same_masks():
    inputs = texts()
    explainer = AttributionIB(Reader(), reference=inputs, steps=3)
    drawn = ib.to_arviz(explainer, (inputs, 1), draws=4)
    nats = explainer.attribute(inputs, 1)
    assert dict(drawn["posterior"]["z"].sizes) == {
        "chain": 1,
        "draw": 4,
        "row": 6,
        "position": 9,
        "channel": 6,
    }
    assert drawn["posterior_predictive"]["probability"].shape == (1, 4, 6, 2)
    assert drawn["constant_data"]["attribution"].values == pytest.approx(nats.numpy())
    assert drawn["constant_data"]["rate"].values == pytest.approx(nats.sum(1).numpy(), rel=1e-5)


@pytest.mark.parametrize("kind", ["image", "text", "table"])
def test_the_statistics_are_saved_without_the_network_or_the_masks(kind, tmp_path):
    network, layer, x = {
        "image": lambda: (convolutional(), "middle", images()),
        "text": lambda: (Reader(), None, texts()),
        "table": lambda: (table()[0], None, table()[1][:6]),
    }[kind]()
    explainer = AttributionIB(network, layer, x, steps=2, seed=3)
    expected = explainer.attribute(x)
    assert set(explainer.state_dict()) == {f"model.prior.{name}" for name in ("loc", "scale", "output_scale")}
    ib.save(explainer, tmp_path)
    assert ib.load(tmp_path, network=network).attribute(x).equal(expected)
    assert copy.deepcopy(explainer).attribute(x).equal(expected)


@pytest.mark.slow
def test_it_runs_on_a_second_device():
    command = [sys.executable, "-m", "tests.methods.attribution_on_device"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_bad_input_is_named():
    network, x = convolutional(), images()
    explainer = AttributionIB(network, "middle", x, steps=1)
    mean_loss = AttributionIB(network, "middle", x, loss=nn.CrossEntropyLoss())
    for message, call in {
        "no default layer; give layer= one of .*'first', 'norm', 'middle'": lambda: AttributionIB(
            network, reference=x
        ),
        "'lost' is no part of the network.*'first'": lambda: AttributionIB(network, "lost", x),
        "'head' has no place on an input": lambda: AttributionIB(network, "head", x),
        "give reference=": lambda: AttributionIB(network, "middle"),
        "at least 2 inputs": lambda: AttributionIB(network, "middle", x[:1]),
        "give that layer too": lambda: AttributionIB(network, reference=explainer.prior),
        "loss must be": lambda: AttributionIB(network, "middle", x, loss="mse"),
        "a value for each row": lambda: mean_loss.attribute(x, 0),
        "statistics are for 6": lambda: AttributionIB(network, "first", explainer.prior).attribute(x),
        "from 0 to 2": lambda: explainer.attribute(x, 3),
        "2 values for 6 inputs": lambda: explainer.attribute(x, [0, 1]),
        "must be finite": lambda: explainer.attribute(x / 0),
        "must be a batch": lambda: explainer.attribute(x.flatten()),
        "not be empty": lambda: explainer.attribute(x[:0]),
        "give loss=": lambda: AttributionIB(network[:3], "first", x).attribute(x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="nothing for fit to train"):
        ib.fit(explainer, x, progress=False)
