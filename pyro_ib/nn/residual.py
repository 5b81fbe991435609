"""The residual networks of VGAN's paper, for square images in [−1, 1]. They have no normalisation layers."""

from collections.abc import Sequence
from itertools import pairwise

from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions.codes import diagonal_normal

SIDE, SLOPE = 4, 0.2
"""The side of the smallest feature map, and the activation's slope below 0."""


class Block(nn.Module):
    """A shortcut, plus a tenth of two 3 × 3 convolutions."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner = min(inputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, bias=False)
        self.branch = nn.Sequential(*_convolution(inputs, inner), *_convolution(inner, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + 0.1 * self.branch(x)


def residual_generator(noise: int, channels: int, widths: Sequence[int]) -> nn.Sequential:
    """Map noise to images. ``widths`` are the channels at each size, from the image's down to 4 × 4."""
    layers: list[nn.Module] = [
        nn.Linear(noise, widths[-1] * SIDE**2),
        nn.Unflatten(1, (widths[-1], SIDE, SIDE)),
    ]
    for ends in pairwise(reversed(widths)):
        layers += [Block(*ends), nn.Upsample(scale_factor=2)]
    return nn.Sequential(*layers, Block(widths[0], widths[0]), *_convolution(widths[0], channels), nn.Tanh())


class ResidualEncoder(nn.Module):
    """Maps images to a Gaussian code with ``widths[-1]`` channels at each of 4 × 4 positions, in one row."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(channels, widths[0], 3, padding=1), Block(widths[0], widths[0])]
        for ends in pairwise(widths):
            layers += [nn.AvgPool2d(3, 2, 1), Block(*ends)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(widths[-1], 2 * widths[-1], 1), nn.Flatten())

    def forward(self, images: Tensor) -> TorchDistribution:
        loc, log_scale = self.layers(images).chunk(2, -1)
        return diagonal_normal(loc, log_scale.exp())


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.LeakyReLU(SLOPE), nn.Conv2d(inputs, outputs, 3, padding=1)]
