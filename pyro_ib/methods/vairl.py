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
    """A discriminator of rows [s, s', log π(a | s)], where a state has ``states`` numbers.

    If ``absorbing``, s and s' each have one more, a flag that is 1 in the state after an episode's end.

    Attributes:
        end: That state, with its flag.
    """

    end: Tensor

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
        absorbing: bool = False,
    ) -> None:
        arguments = dict(locals())
        width = checks.count("states", states) + absorbing
        shape = [2 * width + 1]
        latent = checks.count("latent", latent)
        encoder = TransitionEncoder(width, checks.layer_widths(shape, hidden), latent)
        head = ShapedHead(latent, checks.number("discount", discount))
        super().__init__(VDBGuide(encoder, shape), 3 * latent, head, max_rate, gradient_penalty, step_size)
        self.absorbing = absorbing
        if absorbing:
            self.register_buffer("end", torch.eye(width)[-1].clone())
        self.record_arguments(arguments)

    @torch.no_grad()
    def reward(self, x: Any) -> Tensor:
        """Return g at the mean of its code, [rows], for flattened states ``x``.

        If ``absorbing``, the end's reward is taken off, so that it is right to pay 0 once an episode is over.
        """
        states = self.guide.standardize.rows(x, [self.arguments["states"]], "states").to(self.device)
        if not self.absorbing:
            return self._g(states)
        rewards = self._g(torch.cat([nn.functional.pad(states, (0, 1)), self.end[None]]))
        return rewards[:-1] - rewards[-1]

    def _g(self, states: Tensor) -> Tensor:
        encoder, head = self.guide.encoder, self.model.head
        assert isinstance(encoder, TransitionEncoder)
        assert isinstance(head, ShapedHead)
        width = states.shape[1]
        scaled = self.guide.standardize(nn.functional.pad(states, (0, width + 1)))[:, :width]
        return head.reward(encoder.reward(scaled).mean)[:, 0]

    def adapt(self, *sample: Any, **unused: Any) -> None:
        x = sample[0]
        states = x[:, : x.shape[1] // 2]
        # The potential must read s and s' in one unit.
        self.guide.standardize.adapt(torch.cat([states, states, x[:, -1:]], 1))
