"""Each column of evidence about a pair, worked out by plain loops."""

import numpy as np
import pytest
from scipy import sparse

from pyro_ib.graphs.evidence import COLUMNS, EDGE, FAR, SIMILAR, Evidence, Likeness


@pytest.mark.parametrize("column", COLUMNS)
def test_each_column_is_what_it_says(column):
    stream, group = np.random.default_rng(0), np.arange(24) // 3
    views = [np.eye(8)[group] + 0.2 * stream.normal(size=(24, 8)) for _ in "ab"]
    links = (group[:, None] == group) | np.eye(24, k=7, dtype=bool) | np.eye(24, k=-7, dtype=bool)
    links &= ~np.eye(24, dtype=bool)
    triangles, degree = links & (1 * links @ links > 0), links.sum(1)
    scores, doubt = [], 0
    for rows in views:
        products = rows @ rows.T - (rows @ rows.T)[~np.eye(24, dtype=bool)].mean()
        weights = triangles[links] + 20 / links.sum()
        centre = np.average(products[links], weights=weights)
        spread = np.average((products[links] - centre) ** 2, weights=weights) ** 0.5 + 1e-3
        telling = min(centre / spread / 0.7, 1) ** 2
        scores.append((products - centre) * telling / spread)
        doubt += telling * min(0.85 - products[links].mean() / centre, 0.2) / 0.4
    target, source = np.indices((24, 24))
    kind = np.where(links, EDGE, np.where((target + source) % 2, FAR, SIMILAR))
    linked = kind != SIMILAR
    expected = {
        "edge": links,
        "similar": ~linked,
        "far": kind == FAR,
        "cosine": linked * scores[0].clip(-3, 3),
        "topic": linked * scores[1].clip(-3, 3),
        "triangle": triangles,
        "doubt": linked * doubt,
        "degree": linked * np.log(degree / 4)[:, None],
        "company": ~linked * ((links * sum(scores) / 2).sum(1) / (degree + 1))[:, None],
    }[column]
    evidence = Evidence(sparse.csr_array(links, dtype=np.float32), Likeness(tuple(views), None), 200)
    found = evidence(target.ravel(), source.ravel(), kind.ravel())[:, list(COLUMNS).index(column)]
    assert np.abs(1.0 * expected).max() > 0.1
    np.testing.assert_allclose(found, 1.0 * expected.ravel(), atol=1e-4)
