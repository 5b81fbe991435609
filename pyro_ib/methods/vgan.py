"""VGAN: a generator that plays against a Variational Discriminator Bottleneck.

Each step of ``fit`` trains the discriminator on a batch of real rows and as many generated ones,
moves β, and then trains the generator on −log D.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.inference.beta import DualAscent
from pyro_ib.methods.discriminator import LATENT, Discriminator, gaussian_guide, labelled_batch
from pyro_ib.models.vdb import LinearHead
from pyro_ib.nn.adversarial import (
    SIGNS,
    WAVES,
    ImageGenerator,
    RowGenerator,
    Waves,
    discriminator_body,
    pixel_range,
)
from pyro_ib.nn.residual import SIDE, SLOPE, ResidualEncoder, residual_generator
from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.widths import blank_output
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

POSITIONS = SIDE**2
"""The positions of the code of ``VGAN.paper``."""
MOST_CHANNELS = 512


class VGAN(Discriminator):
    """A GAN, to generate new rows or images like the data, whose discriminator is a ``VDB``.

    ``fit(pair, x)`` trains the ``generator`` and the discriminator on real rows ``x``, and ``sample``
    makes new ones. It has all the methods of ``VDB`` too.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for convolutional networks.
        max_rate: The most nats that the discriminator may keep of a row; ``None`` keeps β at 0.
        noise: The width of the generator's input, which is standard Normal; by default 32 for images, and
            for tables 10 more than the columns, up to 74.
        latent: The width of the discriminator's code.
        hidden: The generator's dense widths: three of 128 for tables, one for images. The default
            discriminator has the first two.
        generator: Your own module from [rows, noise] to rows like the data. It is never reset.
        encoder: Your own module for the discriminator, as for ``VDB``.
        gradient_penalty: The weight of the penalty that keeps the discriminator smooth. With a much
            smaller one, modes are lost. ``fit`` takes its slopes per half a standard deviation of each
            column, or per the range of the pixels, so that the weight suits data in any unit.
        step_size: How fast β moves, as for ``VDB``.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> pair = ib.VGAN(2)
        >>> history = ib.fit(pair, torch.randn(128, 2), epochs=2, progress=False)
        >>> pair.sample(5).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        max_rate: float | None = 0.5,
        *,
        noise: int | None = None,
        latent: int = LATENT,
        hidden: Sequence[int] | None = None,
        generator: nn.Module | None = None,
        encoder: nn.Module | None = None,
        gradient_penalty: float = 1.0,
        step_size: float | None = None,
    ) -> None:
        arguments = dict(locals())
        checks.unused("beside your own networks", hidden=None not in (hidden, generator, encoder))
        shape = checks.shape("in_features", in_features)
        table = len(shape) == 1
        if noise is None:
            noise = min(shape[0], 64) + SIGNS if table else 32
        noise = checks.count("noise", noise)
        if hidden is None:
            hidden = [128, 128, 128] if table else [128]

        if generator is None:
            widths = checks.layer_widths(shape, hidden)
            generator = (
                RowGenerator(noise, shape[0], widths) if table else ImageGenerator(noise, shape, widths)
            )
        made = list(blank_output(generator, [noise], "generator").shape[1:])
        if made != shape:
            raise ValueError(f"the generator makes rows of shape {made}, but in_features is {shape}")
        if encoder is None:
            encoder = _default_body(shape, hidden)

        guide, latent = gaussian_guide(encoder, shape, latent)
        super().__init__(guide, latent, LinearHead(latent), max_rate, gradient_penalty, step_size)
        self.model.unit = torch.ones_like(guide.standardize.scale)
        self.generator = generator
        self.recipe = Recipe(
            self.dual,
            3e-3 if table else 2e-3,
            epochs=(5, 5000),
            steps=5000,
            batch_size=128 if table else 64,
            average=0.02,
            monitor=None,
        )
        self.record_arguments(arguments, noise=noise, hidden=hidden)

    @staticmethod
    def paper(
        in_features: Sequence[int] = (3, 32, 32),
        max_rate: float | None = 1.6,
        *,
        noise: int = 256,
        width: int = 32,
        gradient_penalty: float = 10.0,
    ) -> "VGAN":
        """Return a VGAN with the authors' residual networks and their recipe for CIFAR-10, made for a GPU.

        Its images have pixels in [−1, 1]. ``fit`` runs 1,000 epochs in batches of 64, at a constant learning
        rate of 0.0001. Real images are flipped at random, and get uniform noise of 1/128.

        Args:
            in_features: ``(channels, side, side)``, where the side is 8, 16, 32 or a higher power of 2.
            max_rate: The budget in nats per image; ``None`` keeps β at 0. The default is the authors' 0.1
                for each of the code's 4 × 4 positions.
            noise: The width of the generator's input.
            width: The channels at the image's own size. They double with each halving, up to 512.
            gradient_penalty: The penalty's weight: 10 is the paper's VGAN-GP, and 0 its VGAN.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair = ib.VGAN.paper((3, 8, 8), width=4)
            >>> history = ib.fit(pair, 2 * torch.rand(16, 3, 8, 8) - 1, epochs=1, progress=False)
            >>> pair.sample(5).shape
            torch.Size([5, 3, 8, 8])
        """
        return PaperVGAN(in_features, max_rate, noise=noise, width=width, gradient_penalty=gradient_penalty)

    def sample(self, count: int, *, seed: int | None = None) -> Tensor:
        """Return new rows from the generator, in the data's shape and unit.

        Args:
            count: The number of rows.
            seed: The seed of their noise. Without one, each call gives other rows.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair = ib.VGAN((1, 8, 8))
            >>> history = ib.fit(pair, torch.rand(16, 1, 8, 8), epochs=1, progress=False)
            >>> pair.sample(3, seed=0).shape
            torch.Size([3, 1, 8, 8])
        """
        if seed is None:
            seed = int(torch.randint(2**31, ()))
        with self.evaluating(seed):
            noise = self._noise(checks.count("count", count))
            return torch.cat([self.generator(part) for part in noise.split(BATCH_ROWS)])

    def _noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self.arguments["noise"], device=self.device, dtype=self.dtype)

    # Hooks of ``Pair``. A sample or a batch is ``(x, None)``, with real rows alone.

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        if sample[1] is not None:
            raise ValueError("a VGAN is fitted to real rows alone: call fit(pair, x), with no labels")

    def labelled(self, *inputs: Any) -> int:
        return len(inputs[0])

    def parameter_groups(self, *sample: Any, **unused: Any) -> list[ParameterGroup]:
        # A generator that keeps pace with its discriminator drops modes.
        pace = 0.1 if len(self.guide.shape) == 1 else 0.5
        return [
            {"params": [*self.model.parameters(), *self.guide.parameters()], "betas": (0.0, 0.99)},
            {"params": list(self.generator.parameters()), "betas": (0.0, 0.99), "pace": pace},
        ]

    def adapt(self, *sample: Any, **unused: Any) -> None:
        super().adapt(*sample)
        self.model.unit = (
            _penalty_unit(sample[0]).to(self.like).expand_as(self.guide.standardize.scale).clone()
        )
        if self.arguments["generator"] is None:
            assert isinstance(self.generator, RowGenerator | ImageGenerator)
            self.generator.adapt(sample[0])

    @property
    def rival(self) -> nn.Module:
        return self.generator

    def against_rival(self, *batch: Any, **unused: Any) -> Inputs:
        real = batch[0]
        with torch.no_grad():
            return labelled_batch(self, real, self.generator(self._noise(len(real))))

    def rival_loss(self, *batch: Any, **unused: Any) -> Tensor:
        return self.generator_loss(self.generator(self._noise(len(batch[0]))))


class PaperVGAN(VGAN):
    r"""What ``VGAN.paper`` returns: VGAN as its authors trained it on CIFAR-10.

    They average the KL over the code's 16 positions, where a rate here is the sum over a whole image. The
    same objective then has 16 times their budget (0.1), a 16th of their β (which starts at 0.1), and
    :math:`1 / 16^2` of their step size (1e-5).
    """

    def __init__(
        self,
        in_features: Sequence[int],
        max_rate: float | None,
        *,
        noise: int,
        width: int,
        gradient_penalty: float,
    ) -> None:
        arguments = dict(locals())
        shape = checks.shape("in_features", in_features)
        halvings = (shape[-1] // SIDE).bit_length() - 1
        if halvings < 1 or shape[1:] != [SIDE << halvings] * 2:
            raise ValueError(
                "in_features must be (channels, side, side) with a side of 8, 16, 32 or a higher power of 2, "
                f"not {in_features!r}"
            )
        width = checks.count("width", width)
        widths = [min(width << level, max(width, MOST_CHANNELS)) for level in range(halvings + 1)]
        super().__init__(
            shape,
            max_rate,
            noise=noise,
            generator=residual_generator(checks.count("noise", noise), shape[0], widths),
            encoder=ResidualEncoder(shape[0], widths),
            gradient_penalty=gradient_penalty,
        )
        self.model.head = LinearHead(POSITIONS * widths[-1], negative_slope=SLOPE)
        if max_rate is not None:
            self.dual = DualAscent(max_rate, 1e-5 / POSITIONS**2, start=0.1 / POSITIONS).float()
        # Over 1,000 epochs of CIFAR-10, this average remembers 1,000 steps: the authors' decay of 0.999.
        self.recipe = Recipe(
            self.dual, 1e-4, 1000, batch_size=64, cosine=False, average=0.00128, monitor=None
        )
        self.record_arguments(arguments)

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        super().check_fit(recipe, *sample)
        x = sample[0]
        checks.refuse(x.abs() > 1.001, x, "x", "the paper's networks take pixels scaled to [-1, 1]")

    def parameter_groups(self, *sample: Any, **unused: Any) -> list[ParameterGroup]:
        # Without momentum, Adam is RMSprop but for its first steps. Both networks have the same rate.
        return [{**group, "pace": 1.0} for group in super().parameter_groups(*sample)]

    def adapt(self, *sample: Any, **unused: Any) -> None:
        """Leave the pixels in their unit, for which the penalty's weight was chosen."""

    def against_rival(self, *batch: Any, **unused: Any) -> Inputs:
        real = batch[0]
        flipped = torch.rand(len(real), 1, 1, 1, device=real.device) < 0.5
        return super().against_rival(real.flip(-1).where(flipped, real) + torch.rand_like(real) / 128)


def _penalty_unit(x: Tensor) -> Tensor:
    """Return the unit in which one weight of the gradient penalty suits any data."""
    if x.ndim > 2:
        darkest, brightest = pixel_range(x)
        return (brightest - darkest).where(brightest > darkest, 1)
    standardize = Standardize(x.shape[1:]).to(x.device, x.dtype)
    standardize.adapt(x)
    return standardize.scale / 2


def _default_body(shape: Sequence[int], hidden: Sequence[int]) -> nn.Module:
    widths = checks.layer_widths(shape, hidden)[:2]
    if len(shape) == 1:
        return nn.Sequential(Waves(shape[0]), *discriminator_body([shape[0] + 2 * WAVES], widths))
    return discriminator_body(shape, widths)
