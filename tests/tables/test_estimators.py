"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_ib as ib
from tests.cases import blobs, one_line_error, shop

REPEATS = {
    "check_sample_weight_equivalence_on_dense_data": "minibatches make repeated rows equal only on average"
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
