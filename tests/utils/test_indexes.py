"""Rows whose pandas labels disagree with their positions."""

import numpy as np
import pandas as pd
import pytest

import pyro_ib as ib

X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)))
Y = (X[0] > 0).astype(int)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y: ib.fit(ib.VIB(2, 2), (x, y)),
        lambda x, y: ib.fit(ib.DistributedIB(2, 2), (x, y)),
        lambda x, y: ib.VIBClassifier().fit(x, y),
        lambda x, y: ib.VIBRegressor().fit(x, y),
    ],
)
def test_targets_in_another_order_are_refused(fit):
    with pytest.raises(ValueError, match="same rows in different orders"):
        fit(X, Y[::-1])


def test_unrelated_labels_pair_rows_by_position():
    _, y = ib.VIB(2, 2).prepare((X, Y.set_axis(range(10, 30))))
    assert y.tolist() == Y.tolist()
