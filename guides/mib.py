"""The encoder side of the Multi-view Information Bottleneck."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.handlers import among_paired
from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import as_law
from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

Moments = tuple[Tensor, Tensor]


class ViewEncoder(nn.Module):
    """Scales one view, and maps it to q(z | v)."""

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.standardize, self.encoder = tuple(shape), Standardize(shape), encoder

    def forward(self, view: Tensor) -> TorchDistribution:
        return as_law(self.encoder(self.standardize(view)))

    def rows(self, view: Any, name: str) -> Tensor:
        """Check a user's view."""
        return self.standardize.rows(view, self.shape, name)


class MIBGuide(Program):
    r""":math:`z_1 \sim q(z \mid v_1)` and :math:`z_2 \sim q(z \mid v_2)`, each half of the rate ``skl``.

    With one encoder, all views pass through it as one batch. Given no second view, it makes two by
    augmenting the first. Given more, it deals each row's views at random into two hands, and fuses each.
    """

    def __init__(
        self, encoders: Sequence[ViewEncoder], augment: Callable[[Tensor], Tensor] | None, count: int
    ) -> None:
        super().__init__()
        self.encoders: Any = nn.ModuleList(encoders)
        self.augment, self.count = augment, count

    def encoder(self, view: int) -> ViewEncoder:
        """Return the encoder of a view, counted from 0."""
        return self.encoders[min(view, len(self.encoders) - 1)]

    def views(self, *given: Any) -> Inputs:
        """Check a user's views. If some rows lack one, ``checks.present_views`` follows them."""
        present = checks.present_views(given)
        if present is given[-1] and present is not None:
            return given
        if len(given) != self.count:
            raise ValueError(f"this pair takes {self.count} views, not {len(given)}")
        views: list[Any] = []
        for number, view in enumerate(given):
            if view is None and (self.count > 2 or not number):
                raise ValueError(f"view_{number + 1} is None; mark the rows that lack a view with NaN")
            if present is not None:
                view = _filled(checks.tensor("a view", view), present[:, number])
            views.append(None if view is None else self.encoder(number).rows(view, f"view_{number + 1}"))
        if len(lengths := dict.fromkeys(len(view) for view in views if view is not None)) > 1:
            raise ValueError(
                f"the views must be of equal length, row for row, not {' and '.join(map(str, lengths))}"
            )
        return (*views, *([] if present is None else [present]))

    def each(self, *views: Any) -> list[Moments]:
        """Return the means and deviations of each checked view."""
        device = self.encoders[0].standardize.loc.device
        if views[1] is None:
            if self.augment is None:
                raise ValueError(
                    "this pair needs two views, (view_1, view_2); MIB(features) augments a single one"
                )
            views = tuple(self.augment(views[0].to(device).clone()) for _ in range(2))
        given = [view.to(device) for view in views[: self.count]]
        if len(self.encoders) == 1:
            law = self.encoders[0](torch.cat(given))
            return list(zip(law.mean.chunk(self.count), law.base_dist.scale.chunk(self.count), strict=True))
        laws = [encoder(view) for encoder, view in zip(self.encoders, given, strict=True)]
        return [(law.mean, law.base_dist.scale) for law in laws]

    def posteriors(self, *views: Any) -> list[Moments]:
        """Return the means and deviations of the two codes."""
        each = self.each(*views)
        if self.count == 2:
            return each
        like = each[0][0]
        present = like.new_ones(len(like), self.count) if len(views) == self.count else views[-1].to(like)
        ranks = (torch.rand_like(present) - present).argsort(1).argsort(1)
        cut = 1 + (torch.rand_like(present[:, :1]) * (present.sum(1, keepdim=True) - 1)).floor()
        return [fused(each, present * hand) for hand in (ranks < cut, ranks >= cut)]

    def forward(self, view_1: Any, view_2: Any = None, *more: Any) -> None:
        views = self.views(view_1, view_2, *more)
        paired = among_paired(
            views[-1] if len(views) > self.count else None, self.encoders[0].standardize.loc
        )
        with pyro.plate("rows", checks.paired_rows(views[0]), dim=-1), paired:
            posteriors = self.posteriors(*views)
            with pyro.poutine.mask(mask=False):
                for view, (loc, scale) in enumerate(posteriors, 1):
                    both = torch.cat([loc, scale.log()], -1)
                    pyro.sample(
                        f"posterior_{view}",
                        Delta(both, event_dim=1, validate_args=False),
                        infer={"hidden": True},
                    )
            with pyro.poutine.scale(scale=0.5):
                for view, (loc, scale) in enumerate(posteriors, 1):
                    pyro.sample(
                        f"z{view}", diagonal_normal(loc, scale), infer={"rate": "skl", "dims": ["latent"]}
                    )


def fused(each: Sequence[Moments], weights: Tensor) -> Moments:
    """Return the geometric mean of the views' posteriors, under ``weights`` of [rows, views].

    A view counts for more where it is surer. A row with no weight gets the standard Normal.
    """
    loc, scale = (torch.stack(parts, 1) for parts in zip(*each, strict=True))
    precision, count = weights[..., None] / scale.square(), weights.sum(1, keepdim=True)
    total = precision.sum(1).where(count > 0, 1)
    return (precision * loc).sum(1) / total, (count.clamp(min=1) / total).sqrt()


def _filled(view: Tensor, present: Tensor) -> Tensor:
    """Rows that lack the view borrow another's, which keeps batch statistics sound. They get no weight."""
    places = present.nonzero()[:, 0]
    if not len(places):
        return torch.zeros_like(view)
    rows = torch.arange(len(view), device="cpu")
    view = view.to_dense()[rows.where(present, places[rows % len(places)])]
    return view if view.is_floating_point() else view.float()
