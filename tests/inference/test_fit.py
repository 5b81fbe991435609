import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, fit, one_line_error, small_vib, snapshot


def noisy(rows, seed):
    """Blobs with a third of the labels redrawn, which a network soon overfits."""
    x, y = blobs(rows, seed)
    return x, torch.cat([y[: rows // 3].roll(1), y[rows // 3 :]])


def stop_at(epoch, signal=KeyboardInterrupt):
    def callback(row):
        if row["epoch"] == epoch:
            raise signal

    return callback


def test_the_given_epochs_run_on_every_row():
    seen, (x, y) = [], blobs(50)
    pair = small_vib()
    pair.guide.register_forward_pre_hook(lambda guide, args: seen.append(args[0]) if guide.training else None)
    history = fit(pair, (x, y), beta=0.2, epochs=3, batch_size=16)
    assert list(history) == ["epoch", "loss", "distortion", "rate", "beta"]
    assert history["epoch"].tolist() == [1, 2, 3]
    assert history["loss"].tolist() == pytest.approx((history["distortion"] + 0.2 * history["rate"]).tolist())
    assert max(map(len, seen)) <= 16
    assert sorted(torch.cat(seen)[:, 0].tolist()) == sorted(x[:, 0].tolist() * 3)


def test_batches_without_a_label_do_not_dilute_the_reported_distortion():
    x, y = blobs(200)
    history = fit(
        small_vib(), (x, y.where(torch.arange(200) < 3, -1)), epochs=1, batch_size=4, learning_rate=1e-9
    )
    assert history["distortion"][0] == pytest.approx(math.log(3), abs=0.3)


def test_the_progress_bar_shows_the_terms(capsys):
    fit(small_vib(), blobs(), beta=0.25, epochs=2, progress=True)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("epoch 2", "distortion=", "rate=", "β=0.25"))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


@pytest.mark.parametrize("rows", [TensorDataset(*blobs()), Stream()])
def test_a_dataloader_trains_and_validates(rows):
    pair, loader = small_vib(), DataLoader(rows, batch_size=20)
    history = fit(pair, loader, epochs=40, validation=loader, learning_rate=0.02)
    assert history["val_accuracy"].iloc[-1] > 0.95


def test_fit_leaves_the_global_random_stream_alone():
    pair, state = small_vib(), torch.get_rng_state()
    fit(pair, blobs(), epochs=2, validation=0.2)
    pair.predict(blobs()[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_second_fit_goes_on_from_the_first():
    pair, (x, y) = small_vib(), blobs()
    fit(pair, (x, y), epochs=30)
    before = pair.predict(x)
    fit(pair, (x[:9] + 5, y[:9]), epochs=1, seed=5, learning_rate=1e-9)
    torch.testing.assert_close(pair.predict(x), before)


def validation_loss(pair, data):
    return fit(copy.deepcopy(pair), data, beta=0, epochs=1, validation=data, learning_rate=1e-12)["val_loss"][
        0
    ]


OVERFIT = {"beta": 0, "epochs": 400, "learning_rate": 0.05, "validation": noisy(90, seed=1)}


def test_early_stopping_keeps_the_best_epoch():
    pair = small_vib()
    history = fit(pair, noisy(30, seed=0), patience=15, **OVERFIT)
    best = history["val_loss"].idxmin()
    assert history.attrs == {"seed": 0, "kept_epoch": best + 1, "stopped": "early stopping"}
    assert len(history) == best + 1 + 15
    assert validation_loss(pair, OVERFIT["validation"]) == pytest.approx(history["val_loss"][best], rel=1e-5)


def test_ctrl_c_keeps_the_best_state():
    pair = small_vib()
    with pytest.warns(UserWarning, match="interrupted after 60 epochs"):
        history = fit(pair, noisy(30, seed=0), patience=400, callback=stop_at(60), **OVERFIT)
    assert history.attrs["stopped"] == "interrupted"
    assert history["val_loss"].min() < 0.9 * history["val_loss"].iloc[-1]
    assert validation_loss(pair, OVERFIT["validation"]) == pytest.approx(history["val_loss"].min(), rel=1e-5)


def test_no_epoch_is_kept_from_before_beta_has_warmed_up():
    history = fit(small_vib(), noisy(30, seed=0), **{**OVERFIT, "beta": ib.WarmUp(0.01, 0.5), "epochs": 100})
    assert history["val_loss"].idxmin() < 40
    assert history.attrs["kept_epoch"] > 50


def test_the_result_is_the_moving_average_of_the_weights():
    pair, path = small_vib(), []
    bias = pair.model.likelihood.linear.bias
    fit(pair, blobs(), epochs=60, average=0.05, callback=lambda _: path.append(bias.detach().clone()))
    expected = path[0]
    for step, value in enumerate(path, 1):
        expected = expected.lerp(value, 1 / max(1, min(3, step / 10)))
    torch.testing.assert_close(bias.detach(), expected, rtol=0, atol=1e-7)
    assert not torch.allclose(bias, path[-1], rtol=0, atol=1e-6)


def shuffled_loader():
    return DataLoader(TensorDataset(*blobs()), 16, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("data", [lambda: blobs(300), shuffled_loader])
@pytest.mark.parametrize("beta", [ib.DualAscent(1.0), ib.WarmUp(0.1)])
def test_a_killed_run_resumes_exactly(tmp_path, beta, data, device):
    def build():
        torch.manual_seed(0)
        return small_vib(encoder=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)))

    options = {"beta": beta, "epochs": 12, "validation": blobs(seed=1), "average": 0.5, "device": device}
    whole, resumed = build(), build()
    expected = fit(whole, data(), **options)
    with pytest.raises(SystemExit):
        fit(build(), data(), checkpoint=tmp_path, callback=stop_at(7, SystemExit), **options)
    ran = []
    history = fit(resumed, data(), checkpoint=tmp_path, callback=ran.append, seed=None, **options)
    assert [row["epoch"] for row in ran] == [8, 9, 10, 11, 12]
    assert history.equals(expected)
    assert_same_state(resumed, snapshot(whole))
    assert resumed.beta == whole.beta


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused(tmp_path):
    fit(small_vib(), blobs(), epochs=2, checkpoint=tmp_path)
    with one_line_error("different beta, data"):
        fit(small_vib(), blobs(seed=1), beta=0.5, epochs=2, checkpoint=tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with one_line_error("damaged"):
        fit(small_vib(), blobs(), epochs=2, checkpoint=tmp_path)


class Fuse(nn.Module):
    """Spoils the value or the gradient from its fourth training step on."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.steps = spoil, 0

    def forward(self, x):
        self.steps += self.training
        return self.spoil(x) if self.steps > 3 else x


@pytest.mark.parametrize("spoil", [lambda x: x * math.nan, lambda x: x + (0 * x).sqrt()])
def test_a_non_finite_step_never_reaches_the_weights(spoil):
    pair, states = small_vib(encoder=nn.Sequential(nn.Linear(4, 8), Fuse(spoil), nn.BatchNorm1d(8))), []
    with one_line_error("non-finite", FloatingPointError):
        fit(pair, blobs(), epochs=9, average=0, callback=lambda _: states.append(snapshot(pair)))
    assert len(states) == 3
    assert_same_state(pair, states[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": -0.1}, "beta must be .* not negative"),
        ({"beta": {"code": 1}}, "beta names the rates"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"validation": 1.5}, "validation must be"),
        ({"validation": 0.999}, "none of the 60 rows"),
        ({"device": "cuda:99"}, "'cuda:99' is not available.*GPU"),
        ({"device": "gpu"}, "device must be"),
        ({"data": blobs()[0]}, "no labels"),
        ({"data": (blobs()[0], -torch.ones(60))}, "no labels"),
        ({"data": DataLoader(TensorDataset(blobs()[0]), 9)}, "no labels"),
        ({"data": DataLoader(TensorDataset(torch.zeros(0, 4)))}, "empty"),
        ({"data": shuffled_loader(), "batch_size": 5}, "DataLoader has its own"),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, message):
    pair = small_vib()
    before = snapshot(pair)
    with one_line_error(message):
        fit(pair, **{"data": blobs(), **options})
    assert_same_state(pair, before)


def rows_trained_on(data, **options):
    seen, pair = [], small_vib()
    pair.guide.register_forward_pre_hook(lambda guide, args: seen.append(args[0]) if guide.training else None)
    history = fit(pair, data, epochs=1, validation=0.25, **options)
    return torch.isin(data[0][:, 0], torch.cat(seen)[:, 0]), history.attrs["split"]


@pytest.mark.covers("fit:groups")
def test_a_group_is_held_out_whole():
    groups = torch.arange(60) % 12
    trained, reason = rows_trained_on(blobs(), groups=groups)
    assert set(groups[trained].tolist()).isdisjoint(groups[~trained].tolist())
    assert "Whole groups" in reason


@pytest.mark.covers("fit:ordered")
def test_ordered_rows_are_held_out_from_the_end():
    trained, reason = rows_trained_on(blobs(), ordered=True)
    assert trained[:40].all()
    assert not trained[45:].any()
    assert "time order" in reason


@pytest.mark.covers("Recipe:validation")
@pytest.mark.parametrize(
    ("rows", "epochs", "holds_out"), [(60, None, True), (60, 2, False), (30, None, False)]
)
def test_a_recipes_share_is_held_out_if_nothing_else_sets_the_length(rows, epochs, holds_out):
    pair = small_vib()
    pair.recipe = ib.Recipe(epochs=2, validation=0.2)
    assert ("val_loss" in fit(pair, blobs(rows), epochs=epochs)) == holds_out


@pytest.mark.covers("Recipe:validations")
def test_a_recipe_may_limit_its_validations():
    pair = small_vib()
    pair.recipe = ib.Recipe(epochs=12, validations=3)
    assert fit(pair, blobs(), validation=0.2).dropna()["epoch"].tolist() == [4, 8, 12]


def test_an_error_after_training_is_not_swallowed():
    class Broken(ib.VIB):
        def novelty_features(self, inputs):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(Broken(4, 3), blobs(), epochs=1)
