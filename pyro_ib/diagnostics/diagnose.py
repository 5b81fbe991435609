"""``diagnose``: every check that applies to a fit, in plain words."""

from dataclasses import asdict, dataclass
from functools import cache, partial
from html import escape
from typing import Any

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured, log_weights
from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics import findings, predictive
from pyro_ib.diagnostics.calibration import calibration, claims
from pyro_ib.diagnostics.codes import code_of
from pyro_ib.inference.batches import gathered
from pyro_ib.information.units import unit_labels
from pyro_ib.utils.inputs import Inputs, rows_in, select

CODED, SCORED, TAILED = 1000, 10_000, 100
"""The most items that the checks of the code, of predictions and of k-hat look at."""
DRAWS, TAIL_DRAWS = 32, 1000
TAIL_NUMBERS = 2**24
"""The most numbers drawn for k-hat. A wide code gets fewer rows, and a very wide one no k-hat."""
FEWEST_TAILED = 8
EMPTY_CODE = ("active dimensions", "information kept")
"""The checks that fail when the code says nothing."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What ``diagnose`` found. It prints in plain words, and renders as a table in a notebook."""

    findings: tuple[Finding, ...]
    khat: pd.Series | None
    """The k-hat of up to 100 labelled rows, numbered among those, if the pair has no global latent."""

    @property
    def warnings(self) -> list[str]:
        """The names of the checks that found something wrong."""
        return [finding.check for finding in self.findings if finding.advice]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check, with its ``value``, ``message`` and ``advice``."""
        columns = ["check", "value", "message", "advice"]
        return pd.DataFrame(map(asdict, self.findings), columns=columns).set_index("check")

    def __repr__(self) -> str:
        lines = [
            f"WARNING  {f.message} {f.advice}" if f.advice else f"ok       {f.message}" for f in self.findings
        ]
        return "\n".join(lines) or "No check applies to this pair and data."

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">{}</td>'.format
        rows = (
            cell("<b>warning</b>" if f.advice else "ok")
            + cell(escape(f.check))
            + cell(escape(f"{f.message} {f.advice or ''}"))
            for f in self.findings
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def diagnose(
    pair: Pair,
    data: Any = None,
    training: Any = None,
    *,
    seed: int = 0,
    groups: ArrayLike | None = None,
    ordered: bool | None = None,
) -> Diagnosis:
    """Check a fitted pair for the usual faults, and say in plain words what to try.

    It runs every check that applies, such as whether the code has collapsed, whether predictions beat chance,
    whether they are calibrated, and whether a budget was met.

    Args:
        pair: The fitted pair.
        data: At least 8 items that were not trained on, in a form that ``fit`` takes. Without targets, the
            checks of predictions are left out. A pair that takes no argument needs no data.
        training: The training data, to check how much of the fit carries over to ``data``. For a ``GIB``, the
            graph's ``train_mask`` and ``val_mask`` serve as both.
        seed: Decides the draws of the code, and which items are checked if there are many.
        groups: A label for each row of ``data``, such as its patient. Sampling errors then count groups.
        ordered: Whether the rows are in time order, so that sampling errors count blocks of them. By default
            it is whether they depend on their neighbours.

    Returns:
        A ``Diagnosis``, which prints a line for each check. Its ``warnings`` names those that failed, and its
        ``table`` holds all their figures.

    Example:
        A β this large makes it cheapest to keep nothing.

        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(5, 2, latent=2, hidden=())
        >>> history = ib.fit(pair, (x[:100], y[:100]), 100.0, epochs=60, learning_rate=0.1, progress=False)
        >>> diagnosis = ib.diagnose(pair, (x[100:], y[100:]))
        >>> diagnosis.table.loc["information kept", "advice"]
        'Lower beta, or warm it up with ib.WarmUp.'
    """
    code = code_of(pair, data, CODED)
    if code is not None and len(code.mean) < 8:
        raise ValueError(f"a diagnosis needs at least 8 items, not {len(code.mean)}")
    inputs = gathered(pair, data)
    if training is None and pair.held_out(data) is not None:
        training = data  # One graph holds both sets of labels.
    beta = findings.largest_beta(pair)

    with pair.evaluating(seed):
        held_out = _measured(pair, predictive.scored_inputs(pair, data), groups, ordered)
        seen = None if training is None else _measured(pair, gathered(pair, training), None, ordered)
        some_inputs = _some(pair, inputs)[0]
        cause = cache(partial(findings.cause, pair, held_out))

        found = [] if code is None else list(findings.of_code(code, pair.max_rate, cause))
        is_empty = any(each.advice for each in found if each.check in EMPTY_CODE)
        if held_out and held_out.in_sample:
            found.append(findings.in_sample())
        if held_out:
            found.append(findings.chance(held_out, cause() if is_empty else None))
        found += pair.findings(*pair.on_device(some_inputs))
        if (
            held_out
            and not (held_out.weighted or held_out.encodes_target)
            and (claimed := claims(pair, held_out))
        ):
            found.append(calibration(claimed, beta))
        if held_out and seen:
            found.append(findings.generalisation(seen, held_out))
            found += pair.comparisons(seen.inputs, held_out.inputs)
        if pair.max_rate is not None:
            scored = seen or held_out
            rate = pair.bounds(scored.inputs if scored else some_inputs).rate
            found.append(findings.budget(rate, pair.max_rate, beta))
        khat = _khat(pair, held_out) if held_out else None
        if khat is not None:
            found.append(findings.tails(khat, beta))
    return Diagnosis(tuple(found), khat)


def _some(pair: Pair, inputs: Inputs) -> tuple[Inputs, Tensor | slice]:
    """Return at most ``SCORED`` rows, in their order, and which they are."""
    if rows_in(inputs) <= SCORED or pair.structure(inputs).tied:
        return inputs, slice(None)
    rows = torch.randperm(rows_in(inputs), device="cpu")[:SCORED].sort().values
    return select(inputs, rows), rows


def _measured(pair: Pair, inputs: Inputs, groups: object, ordered: bool | None) -> Measured | None:
    units = unit_labels(inputs, groups, ordered)
    some, rows = _some(pair, inputs)
    return predictive.measured(pair, some, DRAWS, groups=None if units is None else units[rows])


def _khat(pair: Pair, held_out: Measured) -> pd.Series | None:
    """Return k-hat for some labelled rows, if each row has a code and importance weights of its own."""
    structure = pair.structure(held_out.inputs)
    rows_interact = held_out.weighted or structure.has_globals or structure.tied or pair.parts
    if rows_interact or held_out.rate is None or not rows_in(held_out.inputs):
        return None
    most = min(TAILED, TAIL_NUMBERS // (TAIL_DRAWS * structure.drawn_for_a_row))
    if most < FEWEST_TAILED:
        return None
    labelled = held_out.labelled.nonzero()[:, 0]
    rows = torch.randperm(len(labelled), device="cpu")[:most].sort().values
    weights = log_weights(pair, select(held_out.inputs, labelled[rows]), TAIL_DRAWS)
    return pd.Series(predictive.pareto_k(weights).numpy(), rows.numpy(), name="k-hat")
