"""The default networks of a GAN."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pyro_ib.nn.networks import ChannelsLast
from pyro_ib.nn.scaling import Standardize

WAVES = 16
"""The directions along which a table's discriminator sees sines."""
SIGNS = 10
"""The inputs of a table's generator that are reduced to their signs."""
SPREAD_ROWS = 1000
OUTLYING = 25
"""A pixel so many standard deviations from the mean is no part of the images' range."""


def discriminator_body(shape: Sequence[int], hidden: Sequence[int]) -> nn.Sequential:
    """Map rows to features: for images, convolutions of stride 2 down to 4 × 4, and then dense layers."""
    layers: list[nn.Module] = []
    width = shape[0]
    if len(shape) == 3:
        channels, sides = _pyramid(shape)
        for inputs, outputs in pairwise([shape[0], *channels]):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), ChannelsLast(), nn.LeakyReLU(0.2)]
        layers.append(nn.Flatten())
        width = channels[-1] * math.prod(sides)
    return nn.Sequential(*layers, *_dense([width, *hidden]))


class Waves(nn.Module):
    """Adds sines and cosines along random directions to a row, so that dense layers can see narrow modes."""

    directions: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.empty(columns, WAVES))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        lengths = torch.logspace(0, 1, WAVES, base=3).to(self.directions)
        self.directions.copy_(nn.functional.normalize(self.directions.normal_(), dim=0) * lengths)

    def forward(self, x: Tensor) -> Tensor:
        phases = x @ self.directions
        return torch.cat([x, phases.sin(), phases.cos()], -1)


class RowGenerator(nn.Module):
    """Maps noise to rows in the data's unit.

    The last inputs are reduced to their signs, which choose a mode, and the others start small. A continuous
    map of Gaussian noise would have to leave a trail of samples between any two separate modes.
    """

    def __init__(self, noise: int, columns: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.smooth = max(noise - SIGNS, 1)
        self.layers = nn.Sequential(*_dense([noise, *hidden]), nn.Linear([noise, *hidden][-1], columns))
        self.unit = Standardize([columns])

    def forward(self, noise: Tensor) -> Tensor:
        return self.unit.centre + self.unit.scale * self._scaled_rows(noise)

    def _scaled_rows(self, noise: Tensor) -> Tensor:
        smooth, signs = noise[:, : self.smooth], noise[:, self.smooth :].sign()
        return self.layers(torch.cat([0.1 * smooth, signs], 1))

    @torch.no_grad()
    def adapt(self, x: Tensor) -> None:
        """Start at half the data's spread along its main axes. From one point, only near modes are found."""
        self.unit.adapt(x)
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        first, last = linear[0], linear[-1]
        real = self.unit(x[torch.randint(len(x), (SPREAD_ROWS,))].to(last.weight.device))
        made = self._scaled_rows(torch.randn(SPREAD_ROWS, first.in_features).to(real))
        _, real_spreads, real_axes = torch.linalg.svd(real - real.mean(0), full_matrices=False)
        _, made_spreads, made_axes = torch.linalg.svd(made - made.mean(0), full_matrices=False)
        gains = 0.5 * real_spreads / made_spreads.clamp(min=0.05 * made_spreads[0])
        transform = (real_axes.T * gains)[:, :SIGNS] @ made_axes[:SIGNS]
        last.weight.copy_(transform @ last.weight)
        last.bias.copy_(transform @ (last.bias - made.mean(0)))


class ImageGenerator(nn.Module):
    """Maps noise through transposed convolutions to images within the data's range."""

    limits: Tensor

    def __init__(self, noise: int, shape: Sequence[int], hidden: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        channels, sides = _pyramid(shape)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([noise, *hidden, channels[-1] * math.prod(sides)]):
            layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
        layers += [nn.Unflatten(1, (channels[-1], *sides)), ChannelsLast()]
        for inputs, outputs in pairwise(reversed(channels)):
            layers += [
                nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers, nn.ConvTranspose2d(channels[0], shape[0], 4, 2, 1))
        self.register_buffer("limits", torch.tensor([0.0, 1.0]))

    def forward(self, noise: Tensor) -> Tensor:
        images = self.layers(noise)
        _, height, width = self.shape
        top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
        cropped = images[..., top : top + height, left : left + width]
        return self.limits[0].lerp(self.limits[1], cropped.sigmoid())

    def adapt(self, x: Tensor) -> None:
        self.limits.copy_(pixel_range(x))


def pixel_range(images: Tensor) -> Tensor:
    """Return the least and the greatest pixel that is no outlier."""
    pixels = images.reshape(-1, 1)
    standardize = Standardize([1]).to(images.device, images.dtype)
    standardize.adapt(pixels)
    return torch.stack(pixels[standardize.affine(pixels).abs() < OUTLYING].aminmax())


def _pyramid(shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the channels after each halving of an image, and its sides after the last."""
    channels: list[int] = []
    sides = list(shape[1:])
    while not channels or max(sides) > 4:
        channels.append(min(16 << len(channels), 128))
        sides = [(side + 1) // 2 for side in sides]
    return channels, sides


def _dense(widths: Sequence[int]) -> list[nn.Module]:
    return [layer for ends in pairwise(widths) for layer in (nn.Linear(*ends), nn.LeakyReLU(0.2))]
