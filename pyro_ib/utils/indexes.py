"""pandas labels: arrays that carry them are matched by label, and not by position."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pandas as pd


def by_index(parts: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """Return the parts with the rows of each Series or DataFrame in the order of the first of those.

    Raises:
        ValueError: If two indexes differ, and are not the same distinct labels in another order.
    """
    labelled = [place for place, part in enumerate(parts) if isinstance(part, pd.Series | pd.DataFrame)]
    aligned = list(parts)
    for place in labelled[1:]:
        wanted, found = parts[labelled[0]].index, parts[place].index
        if wanted.equals(found):
            continue
        unmatched = wanted.symmetric_difference(found, sort=False).tolist()
        if unmatched or not (wanted.is_unique and found.is_unique):
            cause = f"only one has {unmatched[0]!r}" if unmatched else "their labels repeat"
            raise ValueError(
                f"the indexes of {names[labelled[0]]} and {names[place]} disagree: {cause}; "
                "align them, or pass .to_numpy() to pair the rows by position"
            )
        aligned[place] = parts[place].reindex(wanted)
    return aligned


def require_one_order(parts: Sequence[Any], names: Sequence[str]) -> None:
    """Raise if two Series or DataFrames have the same row labels in different orders.

    Labels or positions may then be meant to pair the rows. Under unrelated labels, positions are.
    """
    named = zip(names, parts, strict=False)
    indexes = [(name, part.index) for name, part in named if isinstance(part, pd.Series | pd.DataFrame)]
    for (name, index), (other, found) in pairwise(indexes):
        if len(index) == len(found) and not index.equals(found) and set(index) == set(found):
            raise ValueError(
                f"the indexes of {name} and {other} list the same rows in different orders; pass "
                f"{other}.loc[{name}.index] to pair them by label, or {other}.to_numpy() to go by position"
            )
