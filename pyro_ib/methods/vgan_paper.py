r"""VGAN as its authors trained it on CIFAR-10.

They average the KL over the code's 16 positions, where a rate here is the sum over a whole image. The
same objective then has 16 times their budget (0.1), a 16th of their β (which starts at 0.1), and
:math:`1 / 16^2` of their step size (1e-5).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_ib.core.recipe import Recipe
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.vgan import VGAN
from pyro_ib.nn.residual import SIDE, ActivatedHead, ResidualEncoder, residual_generator
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

POSITIONS, WIDEST = SIDE**2, 512


class PaperVGAN(VGAN):
    """What ``VGAN.paper`` returns, and documents."""

    def __init__(
        self,
        in_features: Sequence[int],
        max_rate: float | None,
        *,
        noise: int,
        width: int,
        gradient_penalty: float,
    ) -> None:
        arguments, shape = dict(locals()), checks.shape("in_features", in_features)
        halvings = (shape[-1] // SIDE).bit_length() - 1
        if halvings < 1 or shape[1:] != [SIDE << halvings] * 2:
            raise ValueError(
                "in_features must be (channels, side, side) with a side of 8, 16, 32 or a higher power of 2, "
                f"not {in_features!r}"
            )
        width = checks.count("width", width)
        widths = [min(width << level, max(width, WIDEST)) for level in range(halvings + 1)]
        latent, step_size = POSITIONS * widths[-1], None if max_rate is None else 1e-5 / POSITIONS**2
        Discriminator.__init__(
            self,
            {**arguments, "step_size": step_size},
            shape,
            ResidualEncoder(shape[0], widths),
            latent,
            ActivatedHead(latent),
            start=0.1 / POSITIONS,
        )
        self.generator = residual_generator(checks.count("noise", noise), shape[0], widths)
        # Over 1,000 epochs of CIFAR-10, this average remembers 1,000 steps: the authors' decay of 0.999.
        self.recipe = Recipe(
            self.dual, 1e-4, 1000, batch_size=64, cosine=False, average=0.00128, monitor=None
        )
        self.record_arguments(arguments)

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor | None) -> None:
        super().check_fit(recipe, x, y)
        checks.refuse(x.abs() > 1.001, x, "x", "the paper's networks take pixels scaled to [-1, 1]")

    def adapt(self, x: Tensor, y: Tensor | None = None) -> None:
        """Leave the pixels in their unit, for which the penalty's weight was chosen."""

    def against_rival(self, x: Tensor, y: None) -> Inputs:
        flipped = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
        return super().against_rival(x.flip(-1).where(flipped, x) + torch.rand_like(x) / 128, y)

    def parameter_groups(self, x: Tensor, y: None) -> list[dict[str, Any]]:
        # Without momentum, Adam is RMSprop but for its first steps. Both players have the same rate.
        return [{**group, "pace": 1.0} for group in super().parameter_groups(x, y)]
