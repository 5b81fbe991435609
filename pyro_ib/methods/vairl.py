r"""The discriminator of VAIRL: adversarial inverse RL (Fu, Luo and Levine, 2018) under one rate budget.

Its logit is :math:`g(z_g) + \gamma h(z_h') - h(z_h) - \log \pi(a \mid s)`. The potential h absorbs what
depends on the dynamics, which leaves g, a function of the state, as a reward for other dynamics. The
three codes lie side by side in the site ``z``, so their KLs are added and share one β.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.guides.vdb import TransitionEncoder, VDBGuide
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.models.vdb import ShapedHead
from pyro_ib.utils import checks


class LearntReward(Discriminator):
    """A discriminator of rows [s, s', log π(a | s)], where a state has ``states`` numbers."""

    def __init__(
        self,
        states: int,
        max_rate: float | None = 0.5,
        *,
        latent: int = 8,
        hidden: Sequence[int] = (64, 64),
        discount: float = 0.95,
        gradient_penalty: float = 0.0,
        step_size: float | None = None,
    ) -> None:
        arguments = dict(locals())
        shape = [2 * checks.count("states", states) + 1]
        latent = checks.count("latent", latent)
        encoder = TransitionEncoder(states, checks.layer_widths(shape, hidden), latent)
        head = ShapedHead(latent, checks.number("discount", discount))
        super().__init__(VDBGuide(encoder, shape), 3 * latent, head, max_rate, gradient_penalty, step_size)
        self.record_arguments(arguments)

    def reward(self, x: Any) -> Tensor:
        """Return g at the mean of its code, [rows], for flattened states ``x``."""
        width, standardize = self.arguments["states"], self.guide.standardize
        states = standardize.rows(x, [width], "states").to(self.device)
        scaled = standardize(nn.functional.pad(states, (0, width + 1)))[:, :width]
        encoder, head = self.guide.encoder, self.model.head
        assert isinstance(encoder, TransitionEncoder)
        assert isinstance(head, ShapedHead)
        with torch.no_grad():
            return head.reward(encoder.reward(scaled).mean)[:, 0]

    def adapt(self, *sample: Any, **unused: Any) -> None:
        x = sample[0]
        states = x[:, : self.arguments["states"]]
        # The potential must read s and s' in one unit.
        self.guide.standardize.adapt(torch.cat([states, states, x[:, -1:]], 1))
