"""How a Multi-view IB is measured: its bounds, the checks of its critic, and what it exports."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from pyro_ib.core.findings import Finding
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.sites import traced
from pyro_ib.guides.mib import MIBGuide
from pyro_ib.information.bounds import Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.models.critics import (
    CHANCE,
    INFONCE,
    NWJ,
    critic_finding,
    critic_gain,
    off_diagonal,
    warn_at_chance,
)
from pyro_ib.models.mib import MIBModel
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, select
from pyro_ib.utils.precision import widened

BATCH_ROWS = 256


class MeasuredViews(Pair):
    """The part of ``MIB`` that compares the two codes of each row."""

    model: MIBModel
    guide: MIBGuide

    def bounds(  # type: ignore[override]
        self, view_1: Any, view_2: Any = None, *more: Any, seed: int = 0
    ) -> Bounds:
        """Measure how much the codes keep of one view alone, and how much they share.

        The figures hold for new data only if these rows were not trained on. Rows with fewer than two views
        are left out. It warns if the critic does no better than guessing.

        Args:
            view_1: The rows of the first view, [rows, ...], or the one input of a pair that augments it.
            view_2: Those of the second view, row for row.
            *more: Those of any further views.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A ``Bounds`` in nats per row. Its ``rate`` is an upper bound on what a code keeps that the other
            view lacks, and its ``relevance`` is a lower bound on I(Z1;Z2). Its ``bracket`` is on all that the
            first code keeps.
        """
        views = self._paired(self.checked((view_1, view_2, *more)))
        checks.paired_rows(views[0][:2])
        parts, codes, count = [], [], math.ceil(len(views[0]) / BATCH_ROWS)
        with self.evaluating(seed):
            for rows in torch.randperm(len(views[0]), device="cpu").tensor_split(count):
                first, second, rates = self._laws(views, rows)
                scores = widened(self.model.critic(first.sample(), second.sample()))
                parts.append((rates, *self._critic_terms(scores)))
                codes.append((first.loc, first.scale))
        rate, shared, gain = (mean_and_error(torch.cat(column)) for column in zip(*parts, strict=True))
        warn_at_chance(gain[0], self.beta, "these rows")
        ceiling = math.log(len(parts[0][0])) if self.model.contrastive else None
        name = "I(Z1;Z2) by InfoNCE" if self.model.contrastive else "I(Z1;Z2) by NWJ"
        found = Bounds(
            Figure("½ I(Z1;V1|V2) + ½ I(Z2;V2|V1)", rate[0], "upper bound", rate[1]),
            Figure(name, shared[0], "lower bound", shared[1], ceiling),
        )
        loc, scale = map(torch.cat, zip(*codes, strict=True))
        return bracketed(
            found, loc, scale, seed, "I(V1;Z1)" if self.guide.count == 2 else "I(a hand of views;Z1)"
        )

    def _paired(self, views: Inputs) -> Inputs:
        return (
            views
            if len(views) == self.guide.count
            else select(views, (views[-1].sum(1) >= 2).nonzero()[:, 0])
        )

    def _critic_terms(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's term of the bound, and how far its loss is below chance."""
        if self.model.contrastive:
            gain = scores.log_softmax(-1).diagonal() + math.log(len(scores))
            return gain, gain
        joint, shuffled, softplus = scores.diagonal(), off_diagonal(scores), nn.functional.softplus
        return joint + 1 - shuffled.exp().mean(-1), CHANCE - softplus(-joint) - softplus(shuffled).mean(-1)

    def _laws(self, views: Inputs, rows: Tensor) -> tuple[Normal, Normal, Tensor]:
        """Return both posteriors of some rows, and each row's rate."""
        moments = self.guide.posteriors(*select(views, rows))
        first, second = (Normal(*each, validate_args=False) for each in moments)
        return first, second, (kl_divergence(first, second) + kl_divergence(second, first)).sum(-1) / 2

    def measure(self, data: Any) -> Bounds:
        return self.bounds(*self.checked(data))

    def review(self, row: Mapping[str, float], *sample: Any) -> None:
        held_out = "val_" if math.isfinite(row.get("val_distortion", math.nan)) else ""
        gain = row[held_out + INFONCE] if NWJ not in row else CHANCE - row[held_out + "distortion"]
        warn_at_chance(gain, self.beta, "the validation rows" if held_out else "the training rows")

    def findings(self, *views: Any) -> Iterator[Finding]:
        views = self._paired(views)
        some = select(views, torch.randperm(len(views[0]), device="cpu")[: 2 * BATCH_ROWS])
        yield critic_finding(critic_gain(traced(self.model, self.guide, *some)[0]), self.beta)

    def variables(self, run: Pass) -> Iterator[Variable]:
        first, second = (run.variable("", run.guide[name], run.guide[name]["value"]) for name in ("z1", "z2"))
        yield Variable(
            CHAINS, "agreement", first.dims[:2], torch.cosine_similarity(first.values, second.values, -1)
        )
