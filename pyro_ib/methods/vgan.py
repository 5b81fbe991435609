"""VGAN: a generator that plays against a Variational Discriminator Bottleneck.

Each step of ``fit`` trains the discriminator on a batch of real rows and as many generated ones,
moves β, and then trains the generator on −log D.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS
from pyro_ib.core.recipe import Recipe
from pyro_ib.guides.encoders import probe
from pyro_ib.methods.vdb import VDB
from pyro_ib.nn.adversarial import SIGNS, WAVES, ImageGenerator, RowGenerator, Waves, discriminator_body
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs


class VGAN(VDB):
    """A GAN, to generate new rows or images like the data, whose discriminator is a ``VDB``.

    ``fit(pair, x)`` trains the ``generator`` and the discriminator on real rows ``x``, and ``sample``
    makes new ones.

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
            smaller one, modes are lost.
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
        latent: int = 8,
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
        noise = checks.count(
            "noise", (min(shape[0], 64) + SIGNS if table else 32) if noise is None else noise
        )
        hidden = [128] * (3 if table else 1) if hidden is None else hidden
        if generator is None:
            widths = checks.layer_widths(shape, hidden)
            generator = (
                RowGenerator(noise, shape[0], widths) if table else ImageGenerator(noise, shape, widths)
            )
        made = list(probe(generator, [noise], "generator").shape[1:])
        if made != shape:
            raise ValueError(f"the generator makes rows of shape {made}, but in_features is {shape}")
        self._assemble(arguments, shape, _default_body(shape, hidden) if encoder is None else encoder)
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

        Its images have pixels in [−1, 1]. ``fit`` runs 1,000 epochs, and flips real images at random.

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
        from pyro_ib.methods.vgan_paper import PaperVGAN  # It is a subclass of this one.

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
        with self.evaluating(int(torch.randint(2**31, ())) if seed is None else seed):
            noise = self._noise(checks.count("count", count))
            return torch.cat([self.generator(part) for part in noise.split(BATCH_ROWS)])

    def _noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self.arguments["noise"], device=self.device, dtype=self.dtype)

    def labelled(self, *inputs: Any) -> int:
        """Return the number of rows that ``fit`` learns from, which is all of them.

        Args:
            *inputs: A batch, whose first array is the real rows.
        """
        return len(inputs[0])

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor | None) -> None:
        """Refuse labels. ``fit`` calls this before it trains.

        Args:
            recipe: The run's settings.
            x: A sample of the real rows.
            y: Their labels, if any were given.
        """
        if y is not None:
            raise ValueError("a VGAN is fitted to real rows alone: call fit(pair, x), with no labels")

    @property
    def rival(self) -> nn.Module:
        """The generator, which ``fit`` trains as a second player."""
        return self.generator

    def against_rival(self, x: Tensor, y: None) -> Inputs:
        """Return the discriminator's batch in a step of ``fit``: real rows, as many generated, and labels.

        Args:
            x: A batch of real rows.
            y: ``None``, since they have no labels.
        """
        with torch.no_grad():
            return self._joined(x, self.generator(self._noise(len(x))))

    def rival_loss(self, x: Tensor, y: None) -> Tensor:
        """Return the generator's loss in a step of ``fit``, on as many new rows as the batch has.

        Args:
            x: A batch of real rows.
            y: ``None``, since they have no labels.
        """
        return self.generator_loss(self.generator(self._noise(len(x))))

    def adapt(self, x: Tensor, y: Tensor | None = None) -> None:
        """Put the default networks in the data's unit. ``fit`` calls this before its first step.

        Args:
            x: A sample of the real rows.
            y: ``None``, since they have no labels.
        """
        super().adapt(x)
        if self.arguments["generator"] is None:
            self.generator.adapt(x)  # type: ignore[operator]

    def parameter_groups(self, x: Tensor, y: None) -> list[dict[str, Any]]:
        """Return Adam's groups for ``fit``: the discriminator's, and the generator's at a slower pace.

        Args:
            x: A sample of the real rows.
            y: ``None``, since they have no labels.
        """
        # A generator that keeps pace with its discriminator drops modes.
        judge = [*self.model.parameters(), *self.guide.parameters()]
        pace = 0.1 if len(self.guide.shape) == 1 else 0.5
        return [
            {"params": judge, "betas": (0.0, 0.99)},
            {"params": list(self.generator.parameters()), "betas": (0.0, 0.99), "pace": pace},
        ]


def _default_body(shape: Sequence[int], hidden: Sequence[int]) -> nn.Module:
    widths = checks.layer_widths(shape, hidden)[:2]
    if len(shape) == 1:
        return nn.Sequential(Waves(shape[0]), *discriminator_body([shape[0] + 2 * WAVES], widths))
    return discriminator_body(shape, widths)
