"""Paths of two edges or more. None passes through a hub, so their number grows with the edges alone."""

import warnings

import numpy as np
from scipy import sparse

from pyro_ib.graphs.reading import nonzero_pattern

MOST_PATHS = 50_000_000


def without_hubs(links: sparse.csr_array, hub_degree: int) -> sparse.csr_array:
    """Return ``links`` with the row of each hub emptied, so that a path may end at a hub but not go on."""
    return nonzero_pattern(
        sparse.diags_array((np.diff(links.indptr) <= hub_degree).astype(np.float32)) @ links
    )


def hop_sets(links: sparse.csr_array, hops: int, hub_degree: int) -> list[sparse.csr_array]:
    """Return, for t = 1 to ``hops``, the matrix whose row v has a 1 for the nodes at distance t from v."""
    sets = [links]
    if hops == 1:
        return sets
    if hubs := int((np.diff(links.indptr) > hub_degree).sum()):
        warnings.warn(
            f"paths through the {hubs} nodes with more than hub_degree={hub_degree} neighbours are left out "
            "of the candidates beyond one hop",
            stacklevel=2,
        )
    onward, seen = without_hubs(links, hub_degree), links + sparse.eye_array(links.shape[0])
    for hop in range(2, hops + 1):
        paths = int(np.diff(onward.indptr)[sets[-1].indices].sum())
        if paths > MOST_PATHS:
            raise ValueError(
                f"hop {hop} has {paths:,} paths, over the limit of {MOST_PATHS:,}; lower hops or hub_degree"
            )
        sets.append(nonzero_pattern(nonzero_pattern(sets[-1] @ onward) - seen))
        seen = seen + sets[-1]
    return sets
