import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import pyro_ib as ib
from tests.cases import blobs, one_line_error


@pytest.mark.parametrize("tags", [False, True])
def test_retrieval_matches_scikit_learn_with_ties(tags):
    stream = np.random.default_rng(0)
    queries, gallery = stream.normal(size=(20, 3)), stream.normal(size=(10, 3)).repeat(3, 0)
    asked, held = (
        stream.random((rows, 4)) < 0.4 if tags else stream.integers(4, size=rows) for rows in (20, 30)
    )
    same = asked @ held.T if tags else asked[:, None] == held
    scores = cosine_similarity(queries - gallery.mean(0), gallery - gallery.mean(0)).round(9)
    expected = [
        average_precision_score(row, score) for row, score in zip(same, scores, strict=True) if row.any()
    ]
    assert ib.retrieval_precision(queries, asked, gallery, held) == pytest.approx(np.mean(expected))


def test_a_probe_gains_from_labels_whatever_their_names_and_the_codes_unit():
    (x, y), (x_test, y_test) = blobs(), blobs(300, 1)
    few, names = ib.linear_probe(x, y, x_test, y_test, 1), np.array(["a", "b", "c"])
    assert 0.8 < few.mean() < ib.linear_probe(x, y, x_test, y_test).item()
    assert few.equals(ib.linear_probe(x / 1024, names[y], x_test / 1024, names[y_test], 1))
    assert ib.linear_probe(x, x > 0.5, x_test, x_test > 0.5).item() > 0.9


def test_a_probe_names_what_is_wrong():
    x, y = blobs()
    with one_line_error("rarest class has 20"):
        ib.linear_probe(x, y, x, y, 21)
    with one_line_error("60 rows"):
        ib.linear_probe(x, y[:5], x, y)
