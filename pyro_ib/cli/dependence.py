"""Each column's share in a code, for the report."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

SHUFFLED = 100


def by_first_layer(weight: Tensor, x: np.ndarray, spans: dict[str, slice]) -> pd.Series:
    """Return the shares of the variance that enters a layer, whose ``weight`` is [units, features]."""
    read = weight.detach().square().sum(0).cpu().numpy() * x.var(0) if spans else x
    return _shares({name: read[span].sum() for name, span in spans.items()})


def by_shuffling(
    encode: Callable[..., Tensor], encoder: Any, x: np.ndarray, spans: dict[str, slice]
) -> pd.Series:
    """Return the shares of how far the code moves. Of a wide table, only the columns read most are tried."""
    read = by_first_layer(next(encoder.parameters()) / encoder.standardize.scale, x, spans)
    codes, order, moved = encode(x), np.random.default_rng(0).permutation(len(x)), {}
    for name in read.nlargest(SHUFFLED).index:
        changed = x.copy()
        changed[:, spans[name]] = x[order, spans[name]]
        moved[name] = (encode(changed) - codes).square().mean().item()
    return _shares(moved)


def _shares(sizes: dict[str, float]) -> pd.Series:
    return pd.Series(sizes, dtype=float) / max(sum(sizes.values()), 1e-30)
