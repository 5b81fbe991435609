"""VGAN: a generator that plays against a Variational Discriminator Bottleneck.

Each step of ``fit`` trains the discriminator on a batch of real rows and as many generated ones,
moves β, and then trains the generator on −log D.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.guides.encoders import probe
from pyro_ib.inputs import Inputs
from pyro_ib.methods.vdb import VDB
from pyro_ib.nn.adversarial import SIGNS, WAVES, ImageGenerator, RowGenerator, Waves, discriminator_body
from pyro_ib.recipe import Recipe
from pyro_ib.tracing.draws import BATCH_ROWS


class VGAN(VDB):
    """A ``VDB`` with a ``generator``. ``fit(pair, x)`` trains both on real rows ``x``.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for convolutional networks.
        noise: The width of the generator's input, which is standard Normal; by default 32 for images, and
            for tables 10 more than the columns, up to 74.
        hidden: The generator's dense widths: three of 128 for tables, one for images. The default
            discriminator has the first two.
        generator: Your own module from [rows, noise] to rows like the data. It is never reset.
        gradient_penalty: With a much smaller one, modes are lost.

    The other arguments are those of ``VDB``.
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
        self._built_from(arguments, noise=noise, hidden=hidden)

    def sample(self, count: int, *, seed: int | None = None) -> Tensor:
        """Return ``count`` generated rows. Without a seed, each call gives new ones."""
        with self._evaluating(int(torch.randint(2**31, ())) if seed is None else seed):
            noise = self._noise(checks.count("count", count))
            return torch.cat([self.generator(part) for part in noise.split(BATCH_ROWS)])

    def _noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self._arguments["noise"], device=self._device, dtype=self._dtype)

    def labelled(self, *inputs: Any) -> int:
        return len(inputs[0])

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor | None) -> None:
        if y is not None:
            raise ValueError("a VGAN is fitted to real rows alone: call fit(pair, x), with no labels")

    @property
    def rival(self) -> nn.Module:
        return self.generator

    def against_rival(self, x: Tensor, y: None) -> Inputs:
        with torch.no_grad():
            return self._joined(x, self.generator(self._noise(len(x))))

    def rival_loss(self, x: Tensor, y: None) -> Tensor:
        return self.generator_loss(self.generator(self._noise(len(x))))

    def adapt(self, x: Tensor, y: Tensor | None = None) -> None:
        super().adapt(x)
        if self._arguments["generator"] is None:
            self.generator.adapt(x)  # type: ignore[operator]

    def parameter_groups(self, x: Tensor, y: None) -> list[dict[str, Any]]:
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
