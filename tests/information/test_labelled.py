"""Tables and samples that carry pandas labels."""

import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score

import pyro_ib as ib
from tests.cases import one_line_error

STREAM = np.random.default_rng(0)
X = STREAM.integers(3, size=400)
ROWS = pd.DataFrame({"x": X, "y": np.array(list("abcd"))[X + STREAM.integers(2, size=400)], "z": X % 2 == 0})
FLOATS = pd.DataFrame(STREAM.normal(size=(200, 2)), columns=["x", "y"])


@pytest.mark.parametrize("kind", ["object", "category", "string"])
def test_kl_matches_counts_by_their_labels(kind):
    first, second, wider = (
        pd.Series(list(text), dtype=kind) for text in ("a" * 9 + "b", "b" * 9 + "a", "cbba")
    )
    assert ib.kl_divergence(first.value_counts(), second.value_counts()) == pytest.approx(0.8 * math.log(9))
    expected = stats.entropy([9, 1, 0], [1, 2, 1])
    assert ib.kl_divergence(first.value_counts(), wider.value_counts()) == pytest.approx(expected)
    assert ib.kl_divergence(Counter(first), Counter(wider)) == pytest.approx(expected)
    assert ib.kl_divergence(wider.value_counts(), first.value_counts()) == math.inf


def test_kl_matches_both_axes_and_missing_values():
    table = pd.crosstab(ROWS.x, ROWS.y)
    for same in (table.iloc[::-1, ::-1], table.T, ROWS[["y", "x"]].value_counts()):
        assert ib.kl_divergence(table, same) == pytest.approx(0, abs=1e-12)
    first, second = (pd.Series(each).value_counts(dropna=False) for each in ([1, 1, None], [1, None, None]))
    assert ib.kl_divergence(first, second) == pytest.approx(math.log(2) / 3)


def test_labels_on_one_side_alone_must_leave_no_doubt():
    counts = pd.Series({"b": 3, "a": 1})
    assert ib.kl_divergence(counts.sort_index(), [1, 3]) == 0
    assert ib.kl_divergence([1, 1], counts) == pytest.approx(stats.entropy([1, 1], [1, 3]))
    with one_line_error("only one of p and q has labels"):
        ib.kl_divergence(counts, [1, 3])


@pytest.mark.parametrize(
    "table",
    [
        ROWS[["x", "y"]].value_counts(),
        pd.crosstab(ROWS.x, ROWS.y, margins=True),
        pd.crosstab(ROWS.x, ROWS.y, margins=True, margins_name="Gesamt", normalize=True),
    ],
)
def test_levels_are_variables_and_margins_are_no_outcomes(table):
    plain = pd.crosstab(ROWS.x, ROWS.y).to_numpy()
    assert ib.mutual_information(table) == pytest.approx(mutual_info_score(ROWS.x, ROWS.y))
    assert ib.entropy(table) == pytest.approx(stats.entropy(plain.ravel()))
    assert ib.conditional_entropy(table) == pytest.approx(ib.conditional_entropy(plain))
    np.testing.assert_allclose(ib.DiscreteIB(table).arguments["joint"], plain / 400)


def test_three_levels_give_a_conditional_information():
    expected = sum(len(part) / 400 * mutual_info_score(part.x, part.y) for _, part in ROWS.groupby("z"))
    for table in (ROWS.value_counts(), pd.crosstab([ROWS.x, ROWS.y], ROWS.z)):
        assert ib.conditional_mutual_information(table) == pytest.approx(expected)


def test_samples_are_paired_by_their_indexes():
    shuffled, exact = ROWS.y.sample(frac=1, random_state=0), mutual_info_score(ROWS.x, ROWS.y)
    assert ib.discrete_curve(ROWS.x, shuffled, betas=[1e-3])["relevance"][0] == pytest.approx(exact)
    assert ib.binned_information(ROWS[["x"]], shuffled).relevance.value == pytest.approx(exact)
    covariance = FLOATS.assign(z=FLOATS.sum(axis=1) ** 3).cov()
    assert ib.gaussian_curve(covariance[list("zxy")], 1).equals(ib.gaussian_curve(covariance.to_numpy(), 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ib.discrete_curve(FLOATS.x, FLOATS.y),
        lambda: ib.discrete_curve(FLOATS.x.round(1), FLOATS.y.round(1)),
        lambda: ib.discrete_curve(FLOATS.x > 0, FLOATS.y),
        lambda: ib.discrete_curve(FLOATS.x.astype(str), FLOATS.y > 0),
        lambda: ib.discrete_curve(pd.crosstab(FLOATS.x, FLOATS.y)),
        lambda: ib.discrete_ib(pd.crosstab(FLOATS.x > 0, FLOATS.y), 0.1),
        lambda: ib.DiscreteIB(FLOATS.value_counts()),
        lambda: ib.mutual_information(pd.crosstab(FLOATS.x, FLOATS.y)),
        lambda: ib.entropy(FLOATS.x.value_counts()),
    ],
)
def test_continuous_samples_are_refused_with_advice(call):
    with one_line_error("bins.*pd.qcut"):
        call()


def test_once_binned_independent_samples_share_next_to_nothing():
    assert ib.discrete_curve(pd.qcut(FLOATS.x, 3), pd.qcut(FLOATS.y, 3))["relevance"].max() < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ib.entropy(pd.Series([1, 2], ["a", "a"])), "'a' twice"),
        (lambda: ib.mutual_information(ROWS.x, ROWS.y), "count them first"),
        (lambda: ib.discrete_curve(ROWS.x[:200], ROWS.y[200:]), "indexes of x and y disagree"),
        (lambda: ib.kl_divergence(ROWS.value_counts(), ROWS.x.value_counts()), "same variables"),
    ],
)
def test_bad_labels_are_named(call, message):
    with one_line_error(message):
        call()
