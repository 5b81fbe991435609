"""The scikit-learn estimators."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_ib as ib
from pyro_ib.tables import estimators
from tests.cases import blobs, one_line_error, shop

REPEATS = {
    f"check_sample_weight_equivalence_on_{layout}_data": "minibatches make repeats equal only on average"
    for layout in ("dense", "sparse")
}


@parametrize_with_checks(
    [ib.VIBClassifier(epochs=12), ib.VIBRegressor(epochs=25)], expected_failed_checks=lambda _: REPEATS
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_dataframe_goes_through_a_pipeline_and_a_search():
    table = shop(200)
    x, y = table.drop(columns="kind"), table["kind"]
    pipeline = make_pipeline(ib.VIBClassifier(epochs=15, random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"vibclassifier__latent": [2, 4]}, cv=2).fit(x, y)
    assert search.best_score_ > 0.95
    model = search.best_estimator_[0]
    assert model.left_out_ == {"order id": "an id"}
    assert list(model.predict(table.iloc[:, ::-1])) == list(y)
    with one_line_error("no column 'colour'; did you mean 'color'"):
        model.predict(x.rename(columns={"colour": "color"}))


def test_intervals_cover_as_they_say_and_widen_with_the_noise():
    x = np.random.default_rng(0).uniform(0.1, 1, (6000, 1))
    y = 100 * x[:, 0] * (1 + 0.3 * np.random.default_rng(1).normal(size=6000))
    model = ib.VIBRegressor(epochs=15, validation=0.4, random_state=0).fit(x[:3000], y[:3000])
    for level in (0.5, 0.9):
        low, high = model.predict_interval(x[3000:], level).T
        assert abs(np.mean((low < y[3000:]) & (y[3000:] < high)) - level) < 0.04
    assert np.corrcoef(high - low, x[3000:, 0])[0, 1] > 0.9


def sites(rows, seed):
    x, y = blobs(rows, seed)
    group = torch.arange(rows) // 3 % 2
    return x + 3 * group[:, None] * torch.tensor([1.0, 0, 0, 1]), y, group


def test_the_estimator_forgets_a_column_and_does_not_need_it_again():
    x, y, group = sites(120, 0)
    frame = pd.DataFrame(x.numpy(), columns=list("abcd")).assign(site=np.array(["north", "south"])[group])
    model = ib.VIBClassifier(forget="site", epochs=2, random_state=0).fit(frame, y.numpy())
    assert model.pair_.arguments["num_groups"] == 2
    np.testing.assert_array_equal(model.predict_proba(frame), model.predict_proba(frame.drop(columns="site")))
    assert model.novelty(frame).shape == model.rates(frame).shape == (120,)


@pytest.fixture
def fits(monkeypatch):
    """The data and the settings of each call of ``fit``."""
    calls = []

    def fit(pair, data, **settings):
        calls.append({"data": data, **settings})
        return ib.fit(pair, data, **settings)

    monkeypatch.setattr(estimators, "fit", fit)
    return calls


@pytest.mark.covers(
    "VIBClassifier.fit:groups",
    "VIBClassifier.fit:ordered",
    "VIBRegressor.fit:groups",
    "VIBRegressor.fit:ordered",
)
@pytest.mark.parametrize("kind", [ib.VIBClassifier, ib.VIBRegressor])
def test_groups_stay_on_one_side_and_ordered_rows_are_held_out_from_the_end(kind, fits):
    rng = np.random.default_rng(0)
    x, y, patients = rng.normal(size=(100, 2)), rng.integers(2, size=100), np.arange(100) % 10

    def held_out(**how):
        model = kind(epochs=1, validation=0.2, random_state=0).fit(x, y, **how)
        return np.flatnonzero(np.isin(model.prepare(x)[:, 0], fits[-1]["validation"][0][:, 0]))

    assert len(set(patients[held_out(groups=patients)])) == 2
    assert held_out(ordered=True).tolist() == list(range(80, 100))


def test_a_small_tables_intervals_are_sized_on_held_out_rows_or_refused():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1050, 20)), rng.normal(size=1050)
    low, high = ib.VIBRegressor(random_state=0).fit(x[:50], y[:50]).predict_interval(x[50:]).T
    assert np.mean((low < y[50:]) & (y[50:] < high)) > 0.75
    with one_line_error("none was held out"):
        ib.VIBRegressor(epochs=1).fit(x[:20], y[:20]).predict_interval(x)


def test_balanced_classes_count_the_rows_weights(fits):
    (x, y), weights = blobs(60), np.arange(60.0) % 3 + np.arange(60) / 60 + 1
    ib.VIBClassifier(epochs=1, class_weight="balanced").fit(x.numpy(), y.numpy(), weights)
    np.testing.assert_allclose(np.bincount(y, fits[0]["sample_weight"]), weights.sum() / 3)


def test_a_frames_own_array_gets_the_frames_answers():
    table = (
        shop()
        .drop(columns="price")
        .assign(code=pd.Categorical(["01", "02"] * 40), flag=pd.Categorical([True, True, False, True] * 20))
    )
    model = ib.VIBRegressor(epochs=1).fit(table, shop()["price"])
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(model.prepare(table.to_numpy()), model.prepare(table))
    model.fit(table[cast := ["weight", "flag", "code"]], shop()["price"])
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(model.prepare(table[cast].to_numpy(float)), model.prepare(table))
    model.fit(table[["weight", "colour"]], shop()["price"])
    with pytest.warns(UserWarning, match="feature names"), one_line_error("column 'colour'"):
        model.predict(np.ones((1, 2)))


def test_a_running_number_is_left_out_unless_it_is_all_there_is():
    table = pd.DataFrame({"entry": range(60), "a": blobs()[0][:, 0]})
    with pytest.warns(UserWarning, match="running number"):
        assert list(ib.VIBRegressor(epochs=1).fit(table, table["a"]).left_out_) == ["entry"]
    assert not ib.VIBRegressor(epochs=1).fit(table[["entry"]], table["a"]).left_out_


def test_groups_are_labels_and_not_a_name():
    table = pd.DataFrame({"patient": np.arange(60) // 3, "a": blobs()[0][:, 0]})
    with pytest.raises(TypeError, match=r"such as table\['patient'\]"):
        ib.VIBRegressor().fit(table, table["a"], groups="patient")


def test_a_wild_target_is_refused_by_its_row():
    x = blobs()[0].numpy()
    with one_line_error(r"y\[7\] is 1e\+06"):
        ib.VIBRegressor().fit(x, np.where(np.arange(60) == 7, 1e6, x[:, 0]))


def test_sparse_rows_are_fitted_as_they_are():
    y = np.arange(300) % 2
    x = sparse.hstack([sparse.random(300, 49, 0.1, random_state=0), sparse.csr_array(y[:, None])], "csr")
    model = ib.VIBClassifier(epochs=12, random_state=0).fit(x, y)
    assert sparse.issparse(model.prepare(x))
    assert model.score(x, y) > 0.95
    np.testing.assert_allclose(model.predict_proba(x.toarray()), model.predict_proba(x))


def test_threads_give_the_answers_of_one():
    x, y = (each.numpy() for each in blobs())
    model = ib.VIBClassifier(epochs=1, random_state=0).fit(x, y)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(model.predict_proba, [x] * 8):
            np.testing.assert_array_equal(found, model.predict_proba(x))

    def scores(jobs):
        search = GridSearchCV(model, {"latent": [2, 3]}, cv=2, n_jobs=jobs, scoring="neg_log_loss")
        return cross_val_score(search, x, y, cv=2, n_jobs=jobs, error_score="raise")

    with joblib.parallel_config("threading"):
        np.testing.assert_array_equal(scores(2), scores(1))
