"""The encoder side of the Multi-view Information Bottleneck."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.guides.encoders import as_law
from pyro_ib.nn.scaling import Standardize
from pyro_ib.program import Program


class ViewEncoder(nn.Module):
    """Scales one view, and maps it to q(z | v)."""

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.standardize, self.encoder = tuple(shape), Standardize(shape), encoder

    def forward(self, view: Tensor) -> TorchDistribution:
        return as_law(self.encoder(self.standardize(view)))

    def rows(self, view: Any, name: str) -> Tensor:
        """Check a user's view."""
        return checks.features(view, self.shape, self.standardize.loc.dtype, name)


class MIBGuide(Program):
    r""":math:`z_1 \sim q(z \mid v_1)` and :math:`z_2 \sim q(z \mid v_2)`, each half of the rate ``skl``.

    With one encoder, both views pass through it as one batch. Given no second view, it makes two by
    augmenting the first.
    """

    def __init__(self, encoders: Sequence[ViewEncoder], augment: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.encoders: Any = nn.ModuleList(encoders)
        self.augment = augment

    def views(self, view_1: Any, view_2: Any) -> tuple[Tensor, Tensor | None]:
        """Check a user's views."""
        first = self.encoders[0].rows(view_1, "view_1")
        second = None if view_2 is None else self.encoders[-1].rows(view_2, "view_2")
        if second is not None and len(first) != len(second):
            raise ValueError(
                f"the views must be of equal length, row for row, not {len(first)} and {len(second)}"
            )
        return first, second

    def posteriors(self, first: Tensor, second: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Return the means and deviations for each of two checked views."""
        device = self.encoders[0].standardize.loc.device
        first = first.to(device)
        if second is None:
            if self.augment is None:
                raise ValueError(
                    "this pair needs two views, (view_1, view_2); MIB(features) augments a single one"
                )
            first, second = self.augment(first.clone()), self.augment(first.clone())
        views = [first, second.to(device)]
        if len(self.encoders) == 1:
            law = self.encoders[0](torch.cat(views))
            return list(zip(law.mean.chunk(2), law.base_dist.scale.chunk(2), strict=True))
        laws = [encoder(view) for encoder, view in zip(self.encoders, views, strict=True)]
        return [(law.mean, law.base_dist.scale) for law in laws]

    def forward(self, view_1: Any, view_2: Any = None) -> None:
        views = self.views(view_1, view_2)
        with pyro.plate("rows", checks.paired_rows(views[0]), dim=-1):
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
