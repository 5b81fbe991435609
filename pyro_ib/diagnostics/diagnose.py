"""``diagnose``: every check that applies to a fit, in plain words."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import pandas as pd
import torch

from pyro_ib.diagnostics import findings, predictive
from pyro_ib.diagnostics.codes import code_of
from pyro_ib.diagnostics.findings import Finding
from pyro_ib.inference.batches import has_rows, select
from pyro_ib.inference.export import gathered
from pyro_ib.methods.dgi import DGI
from pyro_ib.methods.discrete import DiscreteIB
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.methods.mib import MIB
from pyro_ib.methods.vib import VIB
from pyro_ib.pair import Inputs, Pair

CODED, SCORED, PAIRED, TAILED = 1000, 10_000, 512, 100
"""The most items that the checks of the code, of predictions, of a critic and of k-hat look at."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Prints in plain words, and renders as a table in a notebook."""

    findings: tuple[Finding, ...]
    khat: pd.Series | None
    """For a VIB with targets: k-hat for up to 100 of the labelled rows, numbered among those."""

    @property
    def warnings(self) -> list[str]:
        """The names of the checks that found something wrong."""
        return [finding.check for finding in self.findings if finding.advice]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check: its ``value``, ``message`` and ``advice``."""
        return pd.DataFrame(map(asdict, self.findings)).set_index("check")

    def __repr__(self) -> str:
        lines = [
            f"WARNING  {f.message} {f.advice}" if f.advice else f"ok       {f.message}" for f in self.findings
        ]
        return "\n".join(lines)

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
    """Check a fit on ``data``, which should not have been trained on. Targets are optional.

    Args:
        training: The training data, to measure the gap between the two. A graph's ``train_mask`` and
            ``val_mask`` serve as both.
    """
    code, inputs = code_of(pair, data, CODED), gathered(pair, data)
    if code is not None and len(code.mean) < 8:
        raise ValueError(f"a diagnosis needs at least 8 items, not {len(code.mean)}")
    method: Any = pair
    budget, found, khat = pair._arguments.get("max_rate"), [], None
    with pair._evaluating(seed):
        if isinstance(pair, DiscreteIB):
            found.append(findings.kept(pair.bounds().rate.value, findings.NOTHING))
        elif code is not None:
            found += findings.of_code(code, budget)
        if isinstance(pair, GraphPair):
            found.append(findings.neighbours(pair, inputs))
            training = data if training is None else training
        held_out = predictive.labelled(pair, data)
        seen = None if training is None else predictive.labelled(pair, training, training=True)
        if isinstance(pair, MIB | DGI) or (isinstance(pair, Discriminator) and held_out):
            found.append(findings.critic(pair, _some(inputs, SCORED if held_out else PAIRED)))
        if held_out and not isinstance(pair, Discriminator):
            found.append(findings.calibration(pair, _some(held_out, SCORED)))
        if held_out and seen:
            found.append(findings.gap(pair, _some(seen, SCORED), _some(held_out, SCORED)))
        if budget is not None and (held_out or not isinstance(pair, Discriminator)):
            rate = method.bounds(*_some(seen or inputs, SCORED)).rate
            found.append(findings.budget(pair, rate.value, rate.standard_error))
        if held_out and isinstance(pair, VIB):
            rows = torch.randperm(len(held_out[0]))[:TAILED].sort().values
            values = predictive.pareto_k(
                predictive.posterior_weights(pair, held_out[0][rows], held_out[1][rows], 1000)
            )
            found.append(findings.tails(pair, values))
            khat = pd.Series(values.numpy(), rows.numpy(), name="k-hat")
    return Diagnosis(tuple(found), khat)


def _some(inputs: Inputs, most: int) -> Inputs:
    return select(inputs, torch.randperm(len(inputs[0]))[:most]) if has_rows(inputs) else inputs
