"""Means over an epoch, summed on the device and read once."""

from collections import defaultdict

import torch
from torch import Tensor

from pyro_ib.inference.elbo import Terms
from pyro_ib.utils.inputs import Inputs, rows_in

Row = dict[str, float]
"""One epoch's figures."""
Entries = dict[str, tuple[Tensor, Tensor | float]]
"""One batch's figures by name, each with the number of items that it is a mean over."""


def entries_of(terms: Terms, inputs: Inputs) -> Entries:
    """Return what the history shows of one step.

    Its ``loss`` lacks the distortion, which ``Means.read`` adds: the two are means over different numbers of
    items when some rows have no label.
    """
    rows = rows_in(inputs) or 1
    observed = terms.observed if isinstance(terms.observed, Tensor) else terms.observed or 1
    entries: Entries = {"loss": (terms.weighted_rates, rows), "distortion": (terms.distortion, observed)}
    for name, rate in terms.rates.items():
        entries["rate" if len(terms.rates) == 1 else f"rate_{name}"] = rate, rows
    for name, share in terms.sites.items():
        if len(terms.sites) > 1 and name not in terms.rates:
            entries[f"rate_{name}"] = share, rows
    for name, figure in terms.figures.items():
        entries[name] = figure, rows
    return entries


def table_of(entries: Entries) -> Tensor:
    """Return [2, figures]: their sums, and their weights."""
    values = torch.stack([value for value, _ in entries.values()])
    weights = [weight for _, weight in entries.values()]
    # Most figures share one weight, and a number is filled in on the device, since a copy to it would wait.
    filled = {
        weight: values.new_full((), weight) for weight in set(weights) if not isinstance(weight, Tensor)
    }
    stacked = torch.stack([weight if isinstance(weight, Tensor) else filled[weight] for weight in weights])
    return torch.stack([values * stacked, stacked])


class Means:
    """The weighted means of the figures of many batches."""

    def __init__(self) -> None:
        self.tables: dict[tuple[str, ...], Tensor] = {}

    def add(self, entries: Entries) -> None:
        self.add_table(tuple(entries), table_of(entries))

    def add_table(self, names: tuple[str, ...], table: Tensor) -> None:
        if names in self.tables:
            self.tables[names] += table
        else:
            self.tables[names] = table.clone()

    def read(self) -> Row:
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device="cpu"))
        for names, table in self.tables.items():
            for name, column in zip(names, table.cpu().T, strict=True):
                totals[name] += column
        means = {name: float(total / weight) for name, (total, weight) in totals.items()}
        if "loss" in means:
            means["loss"] += means["distortion"]
        return means
