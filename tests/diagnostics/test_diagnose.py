"""Each warning fires on a fit that was broken on purpose, and none on a sound one."""

import re
import warnings

import pytest
import torch
from matplotlib.figure import Figure

import pyro_ib as ib
from pyro_ib.diagnostics.calibration import Claims, calibration
from tests.cases import blobs, communities, fit, one_line_error, small_vib

TRAIN, NEW = blobs(300), blobs(300, 1)


def fitted(pair, data, **options):
    with warnings.catch_warnings(action="ignore"):
        fit(pair, data, **{"epochs": 60, "learning_rate": 0.02, **options})
    return pair


def graph():
    return communities(120, val_mask=torch.arange(120) >= 60)


def views(data, shuffled=False):
    return data[0], (data[0] + 0.3 * torch.randn(300, 4))[torch.randperm(300) if shuffled else slice(None)]


def sources(data):
    return data[0], data[1] == 0


def edited(pair, change):
    with torch.no_grad():
        change(pair)
    return pair


SOUND = {
    "vib": lambda: (fitted(small_vib(), TRAIN), NEW, TRAIN),
    "mixture": lambda: (fitted(small_vib(prior=ib.MixturePrior(2, 3), max_rate=1.5), TRAIN), NEW, TRAIN),
    "regression": lambda: (
        fitted(small_vib(None), (TRAIN[0], TRAIN[0][:, 3] + torch.randn(300))),
        (NEW[0], NEW[0][:, 3] + torch.randn(300)),
    ),
    "gib": lambda: (fitted(ib.GIB(4, 3, latent=4), graph(), epochs=150), graph()),
    "mib": lambda: (fitted(ib.MIB(4, 4, hidden=(16,), latent=4), views(TRAIN), epochs=20), views(NEW)),
    "infonce": lambda: (fitted(ib.MIB(4, hidden=(16,), critic="infonce"), TRAIN[0], epochs=10), NEW[0]),
    "dgi": lambda: (fitted(ib.DGI(4, 16), graph()), graph()),
    "vdb": lambda: (fitted(ib.VDB(4, hidden=(16,)), sources(TRAIN), epochs=250), sources(NEW)),
    "discrete": lambda: (fitted(ib.DiscreteIB([[9, 1], [1, 9]]), None), None),
}
NOISE = torch.randn(2, 60, 40, generator=torch.Generator().manual_seed(0))
BROKEN = [
    ("information kept", lambda: (fitted(small_vib(), TRAIN, beta=10), NEW)),
    (
        "information kept",
        lambda: (fitted(ib.DiscreteIB([[9, 1], [1, 9]]), None, beta=2, learning_rate=0.2), None),
    ),
    ("slack", lambda: (edited(SOUND["vib"]()[0], lambda p: p.model.prior.loc.add_(5)), NEW)),
    (
        "mixture components",
        lambda: (
            edited(small_vib(prior=ib.MixturePrior(2, 10)), lambda p: p.model.prior.loc[1:].add_(50)),
            NEW,
        ),
    ),
    ("calibration", lambda: (SOUND["vib"]()[0], (NEW[0], NEW[1].where(torch.arange(300) % 2 == 0, 0)))),
    ("calibration", lambda: (SOUND["regression"]()[0], (NEW[0], 5 * torch.randn(300)))),
    (
        "generalisation",
        lambda: (
            fitted(ib.VIB(40, 3), (NOISE[0], blobs()[1]), beta=0, learning_rate=0.002),
            (NOISE[1], blobs()[1]),
            (NOISE[0], blobs()[1]),
        ),
    ),
    ("critic", lambda: (fitted(ib.MIB(4, 4, hidden=(16,)), views(TRAIN, True), epochs=10), views(NEW, True))),
    ("critic", lambda: (ib.DGI(4, 16), graph())),
    ("budget", lambda: (fitted(small_vib(max_rate=0.5), TRAIN, beta=0.001), NEW)),
    (
        "neighbours",
        lambda: (
            fitted(ib.GIB(4, 3, latent=4), graph(), beta={"aib": 10}, learning_rate=0.2, epochs=100),
            graph(),
        ),
    ),
    ("k-hat", lambda: (fitted(small_vib(), TRAIN, beta=1, epochs=1, learning_rate=1e-5), NEW)),
]


@pytest.mark.parametrize("case", SOUND.values(), ids=SOUND)
def test_a_sound_fit_gets_no_warning(case):
    found = ib.diagnose(*case())
    assert found.warnings == [], str(found)
    assert "collapse" not in str(found) + found._repr_html_()
    assert "information kept" in found.table.index or "active dimensions" in found.table.index


@pytest.mark.parametrize(("check", "case"), BROKEN, ids=[name for name, _ in BROKEN])
def test_a_broken_fit_is_warned_of(check, case):
    found = ib.diagnose(*case())
    assert check in found.warnings, str(found)
    assert found.table.loc[check, "advice"] in str(found)


def test_active_dimensions_are_counted():
    pair = edited(SOUND["vib"]()[0], lambda p: p.guide.encoder.head.weight[0].zero_())
    assert ib.diagnose(pair, NEW).table.loc["active dimensions", "value"] == 1


def test_k_hat_is_free_of_beta():
    pair = SOUND["vib"]()[0]
    first = ib.diagnose(pair, NEW).khat
    pair.beta = {"z": 1.0}
    assert ib.diagnose(pair, NEW).khat.equals(first)
    assert first.median() > 0.7


def test_the_predictive_density_is_the_log_of_the_predicted_chance():
    pair, (x, y) = small_vib(), NEW
    chances = pair.predict(x, 4000)[torch.arange(300), y].log()[10:]
    found = ib.log_predictive_density(pair, (x, y.where(torch.arange(300) >= 10, -1)), draws=2000)
    assert [found.value, found.standard_error] == pytest.approx(
        [chances.mean().item(), chances.std().item() / 290**0.5], abs=1e-3
    )
    with one_line_error("needs targets"):
        ib.log_predictive_density(pair, x)


@pytest.mark.parametrize(
    ("rows", "off_by", "warns"), [(4000, 0.07, True), (4000, 0.03, False), (40, 0, False)]
)
def test_calibration_warns_past_five_points_and_luck(rows, off_by, warns):
    stated = 0.6 + 0.3 * torch.rand(20, rows)
    found = [
        calibration(Claims(each, torch.rand(rows) < each - off_by, torch.arange(rows)), 0) for each in stated
    ]
    assert sum(bool(each.advice) == warns for each in found) >= 19


@pytest.mark.covers("diagnose:groups", "diagnose:ordered")
def test_sampling_errors_count_groups_and_blocks():
    pair, group = SOUND["vib"]()[0], torch.arange(300) // 50
    data = NEW[0], NEW[1].where(group > 0, (NEW[1] + 1) % 3)

    def error(**options):
        return float(
            re.search(r"± (\S+)", ib.diagnose(pair, data, **options).table.loc["chance", "message"])[1]
        )

    assert min(error(groups=group), error(ordered=True)) > 3 * error()


@pytest.mark.covers("plot_reliability:groups", "plot_reliability:ordered")
def test_the_bars_of_reliability_count_groups_and_blocks():
    pair, group = SOUND["vib"]()[0], torch.arange(300) // 50
    data = NEW[0], NEW[1].where(group > 0, (NEW[1] + 1) % 3)

    def longest_bar(**options):
        ax = ib.plots.plot_reliability(pair, data, Figure().subplots(), **options)
        return max(high - low for (_, low), (_, high) in ax.collections[0].get_segments())

    assert min(longest_bar(groups=group), longest_bar(ordered=True)) > 1.5 * longest_bar()


@pytest.mark.parametrize(("latent", "rows"), [(1000, 16), (3000, None)])
def test_a_wide_code_gets_k_hat_for_fewer_rows(latent, rows):
    x, y = (part[20:40] for part in NEW)
    khat = ib.diagnose(ib.VIB(x.shape[1], 3, latent=latent, hidden=()), (x, y)).khat
    assert rows == (None if khat is None else len(khat))
