"""Each column's share in a code, for the report."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_ib.cli.page import Section
from pyro_ib.cli.tasks.base import LISTED

SHUFFLED = 100
"""The most shuffles in one round."""
BY_SHUFFLING = "Each column's share of how far the code moves when that column is shuffled."


def dependence_section(shares: pd.Series, measure: str = BY_SHUFFLING) -> Section:
    text = f"{measure} This describes the model, and not causes."
    return Section("Columns that the code depends on", text, shares=shares.nlargest(LISTED))


def by_shuffling(encode: Callable[[np.ndarray], Tensor], x: np.ndarray, spans: dict[str, slice]) -> pd.Series:
    """Return the shares of how far the code moves when one column is shuffled among the rows.

    A wide table's columns are shuffled in blocks, and the search goes on in those that move it most.
    """
    codes = encode(x)
    order = np.random.default_rng(0).permutation(len(x))

    def movement(names: list[str]) -> float:
        changed = x.copy()
        for name in names:
            changed[:, spans[name]] = x[order, spans[name]]
        return (encode(changed) - codes).square().mean().item()

    names, elsewhere = list(spans), 0.0
    while len(names) > SHUFFLED:
        blocks = [names[start::SHUFFLED] for start in range(SHUFFLED)]
        moved = pd.Series([movement(block) for block in blocks])
        chosen = moved.nlargest(max(LISTED, SHUFFLED // len(blocks[0]))).index
        elsewhere += moved.drop(chosen).sum()
        names = [name for block in chosen for name in blocks[block]]
    moved = pd.Series({name: movement([name]) for name in names}, dtype=float)
    return moved / max(moved.sum() + elsewhere, 1e-30)


def by_first_layer(weight: Tensor, x: np.ndarray, spans: dict[str, slice]) -> pd.Series:
    """Return the shares of the variance that enters a layer, whose ``weight`` is [units, features]."""
    variance = weight.detach().square().sum(0).cpu().numpy() * x.var(0)
    sizes = pd.Series({name: variance[span].sum() for name, span in spans.items()}, dtype=float)
    return sizes / max(sizes.sum(), 1e-30)
