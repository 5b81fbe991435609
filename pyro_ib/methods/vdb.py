"""``VDB``: the Variational Discriminator Bottleneck. Its objective is in ``models/vdb.py``."""

from collections.abc import Sequence

from torch import nn

from pyro_ib.methods.discriminator import LATENT, Discriminator, gaussian_guide
from pyro_ib.models.vdb import LinearHead
from pyro_ib.nn.adversarial import discriminator_body
from pyro_ib.utils import checks

HIDDEN = (128, 128)


class VDB(Discriminator):
    """A discriminator between real and generated rows, for a GAN or an imitation learner.

    A discriminator that is never wrong gives its opponent nothing to learn from. This one sees only a noisy
    code of each row, and β rises or falls until the code keeps ``max_rate`` nats, which limits how sure
    it can be.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
        max_rate: The budget I_c, in nats per row; ``None`` keeps β at 0.
        latent: The width of the code.
        hidden: The widths of the default encoder's dense layers.
        encoder: Your own module, as for ``VIB``. If it returns a distribution, that sets the code's width.
        gradient_penalty: The weight of the logit's mean squared gradient on real rows, which keeps the
            discriminator smooth.
        step_size: How far β moves in a step for each nat over the budget; by default as in ``DualAscent``,
            which settles within a few hundred steps.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> real, generated = torch.randn(32, 4) + 1, torch.randn(32, 4)
        >>> x, is_real = torch.cat([real, generated]), torch.arange(64) < 32
        >>> pair = ib.VDB(4, max_rate=0.5)
        >>> history = ib.fit(pair, (x, is_real), epochs=2, progress=False)
        >>> pair.reward(generated).shape
        torch.Size([32])
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        max_rate: float | None = 0.5,
        *,
        latent: int = LATENT,
        hidden: Sequence[int] = HIDDEN,
        encoder: nn.Module | None = None,
        gradient_penalty: float = 0.0,
        step_size: float | None = None,
    ) -> None:
        arguments = dict(locals())
        shape = checks.shape("in_features", in_features)
        if encoder is None:
            encoder = discriminator_body(shape, checks.layer_widths(shape, hidden))
        else:
            checks.unused("beside your own encoder", hidden=hidden != HIDDEN)
        guide, latent = gaussian_guide(encoder, shape, latent)
        super().__init__(guide, latent, LinearHead(latent), max_rate, gradient_penalty, step_size)
        self.record_arguments(arguments)
