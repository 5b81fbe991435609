"""``diagnose``: every check that applies to a fit, in plain words."""

from dataclasses import asdict, dataclass
from functools import cache, partial
from html import escape
from typing import Any

import pandas as pd
import torch

from pyro_ib.core.findings import Finding
from pyro_ib.core.pair import Pair
from pyro_ib.diagnostics import findings, predictive
from pyro_ib.diagnostics.codes import code_of
from pyro_ib.inference.batches import gathered
from pyro_ib.utils.inputs import Inputs, rows_in, select

CODED, SCORED, TAILED = 1000, 10_000, 100
"""The most items that the checks of the code, of predictions and of k-hat look at."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What ``diagnose`` found. It prints in plain words, and renders as a table in a notebook."""

    findings: tuple[Finding, ...]
    khat: pd.Series | None
    """Without global latents: k-hat for up to 100 of the labelled rows, numbered among those."""

    @property
    def warnings(self) -> list[str]:
        """The names of the checks that found something wrong."""
        return [finding.check for finding in self.findings if finding.advice]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check: its ``value``, ``message`` and ``advice``."""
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
            + cell(f.check)
            + cell(escape(f"{f.message} {f.advice or ''}"))
            for f in self.findings
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def diagnose(pair: Pair, data: Any = None, training: Any = None, *, seed: int = 0) -> Diagnosis:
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
    code, inputs = code_of(pair, data, CODED), gathered(pair, data)
    if code is not None and len(code.mean) < 8:
        raise ValueError(f"a diagnosis needs at least 8 items, not {len(code.mean)}")
    training = data if training is None and pair.item == "node" and pair.predicts else training
    found: list[Finding] = []
    khat = None
    with pair.evaluating(seed):
        held_out = predictive.measured(pair, _some(pair, predictive.held_out(pair, data), SCORED), 32)
        cause = cache(partial(findings.cause, pair, held_out))
        if code is not None:
            found += findings.of_code(code, pair.max_rate, cause)
        if held_out:
            dead = any(
                each.advice for each in found if each.check in ("active dimensions", "information kept")
            )
            found += findings.chance(held_out, cause() if dead else None)
        found += pair.findings(*pair.on_device(_some(pair, inputs, SCORED)))
        seen = (
            None
            if training is None
            else predictive.measured(pair, _some(pair, gathered(pair, training), SCORED), 32)
        )
        if held_out and not held_out.weighted and (claims := predictive.claims(held_out)):
            found.append(findings.calibration(*claims, max(pair.beta.values(), default=0)))
        if held_out and seen:
            found.append(findings.gap(seen, held_out))
        if pair.max_rate is not None:
            scored = seen or held_out
            rate = pair.bounds(scored.inputs if scored else _some(pair, inputs, SCORED)).rate
            found.append(findings.budget(pair, rate.value, rate.standard_error))
        structure = held_out and pair.structure(held_out.inputs)
        if (
            held_out
            and structure
            and rows_in(inputs)
            and not (held_out.weighted or structure.has_globals or structure.tied or pair.parts)
        ):
            labelled = select(held_out.inputs, held_out.labelled.nonzero()[:, 0])
            rows = torch.randperm(rows_in(labelled), device="cpu")[:TAILED].sort().values
            if (weights := predictive.posterior_weights(pair, select(labelled, rows), 1000)) is not None:
                khat = pd.Series(predictive.pareto_k(weights).numpy(), rows.numpy(), name="k-hat")
                found.append(findings.tails(pair, khat))
    return Diagnosis(tuple(found), khat)


def _some(pair: Pair, inputs: Inputs, most: int) -> Inputs:
    if rows_in(inputs) <= most or pair.structure(inputs).tied:
        return inputs
    return select(inputs, torch.randperm(rows_in(inputs), device="cpu")[:most])
