"""Means over an epoch, summed on the device and read once."""

from collections import defaultdict

import torch
from torch import Tensor

from pyro_ib.inference.elbo import Terms
from pyro_ib.utils.inputs import Inputs, rows_in

Entries = dict[str, tuple[Tensor, Tensor | float]]
"""Figures by name, each with the number of items that it is a mean over."""


def entries_of(terms: Terms, inputs: Inputs) -> Entries:
    """Return what the history shows of one step. Its ``loss`` lacks the distortion, which ``read`` adds."""
    rows = rows_in(inputs) or 1
    entries: Entries = {
        "loss": (terms.loss - terms.distortion, rows),
        "distortion": (
            terms.distortion,
            terms.observed if isinstance(terms.observed, Tensor) else terms.observed or 1,
        ),
    }
    for name, rate in terms.rates.items():
        entries["rate" if len(terms.rates) == 1 else f"rate_{name}"] = rate, rows
    for name, share in terms.sites.items():
        if len(terms.sites) > 1 and name not in terms.rates:
            entries[f"rate_{name}"] = share, rows
    return entries | {name: (figure, rows) for name, figure in terms.figures.items()}


def table_of(entries: Entries) -> Tensor:
    """Return [2, figures]: their sums, and their weights."""
    values = torch.stack([value for value, _ in entries.values()]).detach()
    weights = torch.stack(
        [w if isinstance(w, Tensor) else values.new_full((), w) for _, w in entries.values()]
    )
    return torch.stack([values * weights, weights])


class Means:
    def __init__(self) -> None:
        self.tables: dict[tuple[str, ...], Tensor] = {}

    def add(self, entries: Entries) -> None:
        self.add_table(tuple(entries), table_of(entries))

    def add_table(self, names: tuple[str, ...], table: Tensor) -> None:
        self.tables[names] = self.tables[names] + table if names in self.tables else table.clone()

    def read(self) -> dict[str, float]:
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device="cpu"))
        for names, table in self.tables.items():
            for name, column in zip(names, table.cpu().T, strict=True):
                totals[name] += column
        means = {name: float(total / weight) for name, (total, weight) in totals.items()}
        # The two parts of the loss have different denominators when some rows have no label.
        if "loss" in means:
            means["loss"] += means["distortion"]
        return means
