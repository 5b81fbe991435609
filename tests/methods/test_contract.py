"""What every method promises. A new method joins by adding to CASES."""

import copy
import gc
import subprocess
import sys
import weakref

import pyro
import pytest
import torch
from pyro.infer import Predictive
from torch_geometric.data import Data

import pyro_ib as ib
from tests.cases import (
    CASES,
    as_data,
    assert_same_state,
    fit,
    snapshot,
    train,
    unmoved,
)


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


@pytest.mark.parametrize("particles", [1, 3])
def test_stock_svi_moves_every_parameter_and_stores_none(case, particles):
    pair = case.build()
    before = snapshot(pair)
    train(pair, case.inputs(), particles=particles)
    assert unmoved(pair, before) == []
    assert list(pyro.get_param_store().keys()) == []


def test_instances_and_copies_train_independently(case):
    first, second, inputs = case.build(), case.build(), case.inputs()
    train(first, inputs)
    pairs = [first, second, copy.deepcopy(first)]
    for trained in pairs:
        before = [snapshot(pair) for pair in pairs]
        train(trained, inputs)
        for pair, state in zip(pairs, before, strict=True):
            if pair is trained:
                assert unmoved(pair, state) == []
            else:
                assert_same_state(pair, state)


def test_a_deleted_pair_is_freed(case):
    pair = case.build()
    train(pair, case.inputs())
    parameter = weakref.ref(next(pair.parameters()))
    del pair
    gc.collect()
    assert parameter() is None


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_codes_and_targets(case, parallel):
    pair, inputs = case.build(), case.inputs()
    inputs = [part.update({"y": None}) if isinstance(part, Data) else part for part in inputs]
    unlabelled = inputs[:1] if case.observed == "y" else inputs
    sites = (case.latent, "y") if case.observed == "y" else (case.latent,)
    draws = Predictive(pair.model, guide=pair.guide, num_samples=50, parallel=parallel, return_sites=sites)(
        *unlabelled
    )
    for name in sites:
        assert draws[name].shape[:2] == (50, len(getattr(pair, case.output)(inputs[0])))
        if name == "z_corrupted":  # A point, given the shuffle.
            assert not torch.equal(draws[name][0], pair.encode(*inputs))
        else:
            assert draws[name].float().std(0).mean() > 0.01


def test_render_model_joins_the_code_to_the_target(case):
    pair, inputs = case.build(), case.inputs()
    assert (
        f"{case.latent} -> {case.observed}"
        in pyro.render_model(pair.model, inputs, render_params=True).source
    )
    assert case.latent in pyro.render_model(pair.guide, inputs).source


def test_loss_and_backward_run_on_meta(case):
    pair, inputs = case.build(), case.inputs()
    prepared = [part.to("meta") for part in pair.prepare(as_data(inputs)) if part is not None]
    pair.to("meta")
    for beta in (ib.DualAscent(1.0), ib.WarmUp(0.1, steps=5)):
        loss = ib.BetaELBO(beta, 2).differentiable_loss(pair.model, pair.guide, *prepared)
        loss.backward()
        assert loss.is_meta
    assert all(parameter.grad.is_meta for parameter in pair.parameters())


@pytest.mark.parametrize("target", [torch.float64, pytest.param("cuda", marks=pytest.mark.cuda)], ids=str)
def test_steps_in_float64_and_on_cuda(case, target):
    pair, inputs = case.build().to(target), case.inputs()
    before = snapshot(pair)
    train(pair, inputs)
    assert unmoved(pair, before) == []
    assert fit(pair, as_data(inputs), epochs=2)["loss"].notna().all()
    prediction, parameter = getattr(pair, case.output)(inputs[0]), next(pair.parameters())
    assert (prediction.dtype, prediction.device) == (parameter.dtype, parameter.device)


def test_the_optimiser_saves_and_restores_every_parameter(case, tmp_path):
    pair, inputs, optimiser = case.build(), case.inputs(), pyro.optim.Adam({"lr": 0.01})
    train(pair, inputs, optimiser)
    pyro.clear_param_store()
    optimiser.save(tmp_path / "adam")
    assert set(optimiser.get_state()) == {name for name, _ in pair.named_parameters()}
    twin, restored = copy.deepcopy(pair), pyro.optim.Adam({"lr": 0.01})
    restored.load(tmp_path / "adam")
    for each, its_optimiser in ((pair, optimiser), (twin, restored)):
        pyro.set_rng_seed(1)
        train(each, inputs, its_optimiser)
    assert_same_state(twin, snapshot(pair))


def test_learning_rates_can_be_set_by_name(case):
    pair = case.build()
    before = snapshot(pair)
    train(
        pair, case.inputs(), pyro.optim.Adam(lambda name: {"lr": 0.0 if name.startswith("guide.") else 0.01})
    )
    assert unmoved(pair, before) == [name for name, _ in pair.guide.named_parameters("guide")]


def test_the_same_seed_gives_the_same_fit(case):
    data, (first, second, third) = as_data(case.inputs()), [case.build() for _ in range(3)]
    assert fit(first, data, epochs=3).equals(fit(second, data, epochs=3))
    assert_same_state(second, snapshot(first))
    fit(third, data, epochs=3, seed=1)
    assert unmoved(third, snapshot(first)) == []


def test_a_saved_pair_predicts_the_same_in_a_new_process(tmp_path):
    expected = {}
    for name, case in CASES.items():
        pair, inputs = case.build(), case.inputs()
        fit(pair, as_data(inputs), epochs=2)
        ib.save(pair, tmp_path / name)
        torch.save((case.output, inputs[0]), tmp_path / name / "input")
        expected[name] = getattr(pair, case.output)(inputs[0])
    program = (
        "import pathlib, torch, pyro_ib as ib\n"
        "torch.set_num_threads(1)\n"
        "for f in pathlib.Path().iterdir():\n"
        "    method, rows = torch.load(f / 'input', weights_only=False)\n"
        "    torch.save(getattr(ib.load(f), method)(rows), f / 'output')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    found = {name: torch.load(tmp_path / name / "output") for name in CASES}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
