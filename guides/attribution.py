r"""The guide of attribution: a mask that fades each of a layer's features into noise.

With R the layer's output, and m and s the prior's mean and standard deviation,

.. math:: Z = \lambda R + (1 - \lambda) \epsilon, \quad \epsilon \sim N(m, s^2), \qquad \text{so} \qquad
          q(z \mid x) = N\big(\lambda R + (1 - \lambda) m, \; (1 - \lambda)^2 s^2\big).

At λ = 1 the network runs as it is. At λ = 0 the guide is the prior, and the feature costs nothing.
"""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.nn.explained import ExplainedBatch

INITIAL_LOGIT = 3.0
"""Masks start almost open, where the network's gradients are those of the real input."""
LEAST_NOISE = 1e-6
"""A floor for 1 - λ, which keeps the KL finite."""


class AttributionGuide(Program):
    """Holds a mask for each input of one batch. Nothing is shared between inputs.

    λ is the sigmoid of ``logits``, blurred over an image's grid. It is 0 on padding and special tokens.

    Args:
        prior: Gives N(m, s²) for kinds of positions. It is the model's.
        per_channel: Whether each channel has a logit, or all channels of a position share one.
        blur: The standard deviation of the blur, in cells of the grid.
    """

    logits: nn.Parameter | None

    def __init__(self, prior: Callable[[Tensor], Normal], per_channel: bool, blur: float) -> None:
        super().__init__()
        self.prior = prior
        self.per_channel = per_channel
        self.blur = blur
        self.register_parameter("logits", None)

    def open_masks(self, batch: ExplainedBatch) -> None:
        """Start new masks for a batch."""
        like = batch.features if self.per_channel else batch.features[..., :1]
        self.logits = nn.Parameter(torch.full_like(like, INITIAL_LOGIT))

    def forward(self, batch: ExplainedBatch, target: Tensor | None = None) -> Tensor:
        posterior = self.posterior(batch)
        with pyro.plate("rows", batch.rows, dim=-1):
            return pyro.sample("z", posterior.to_event(2), infer={"dims": ["position", "channel"]})

    def posterior(self, batch: ExplainedBatch) -> Normal:
        """Return q(z | x), of shape [rows, positions, channels]."""
        if self.logits is None or self.logits.shape[:2] != batch.features.shape[:2]:
            raise ValueError("the guide holds no masks for this batch; make it with the explainer's prepare")
        positions = batch.positions
        prior = self.prior(positions.kinds)
        noise_share = positions.blurred(torch.sigmoid(-self.logits), self.blur)  # 1 - λ
        noise_share = noise_share.clamp(min=LEAST_NOISE).where(positions.explained[..., None], 1.0)
        mean = torch.lerp(batch.features, prior.loc, noise_share)
        return Normal(mean, noise_share * prior.scale)

    # Masks describe a user's inputs, so they are neither saved nor loaded.

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        self.logits = None
