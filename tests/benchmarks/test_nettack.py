import numpy as np
from scipy import sparse

from benchmarks.nettack import logits_after_flips, normalised


def test_the_benchmarks_scores_of_flips_are_those_of_brute_force():
    stream = np.random.default_rng(0)
    links, messages = np.triu(stream.random((9, 9)) < 0.4, 1) * 1.0, stream.normal(size=(9, 3))
    links += links.T
    found = logits_after_flips(sparse.csr_array(links), messages, 0)
    for other in range(1, 9):
        flipped = links.copy()
        flipped[0, other] = flipped[other, 0] = 1 - links[0, other]
        adjacency = normalised(sparse.csr_array(flipped))
        np.testing.assert_allclose(found[other], (adjacency @ adjacency @ messages)[0])
