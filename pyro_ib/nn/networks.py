"""The feature extractors under the default encoders."""

from collections.abc import Sequence

from torch import nn


def mlp(inputs: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Map [rows, inputs] to [rows, hidden[-1]] through ReLU layers, each with dropout on its input."""
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Dropout(dropout), nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers)


def convnet(shape: Sequence[int], hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Map [rows, channels, height, width] through 3 × 3 convolutions of stride 2, then an MLP.

    There are at least two convolutions, and as many more as bring both sides down to 8 or less.
    """
    channels, height, width = shape
    layers: list[nn.Module] = []
    depth = 0
    while depth < 2 or max(height, width) > 8:
        wider = min(32 << depth, 128)
        layers += [nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.ReLU()]
        channels, height, width, depth = wider, (height + 1) // 2, (width + 1) // 2, depth + 1
    return nn.Sequential(*layers, nn.Flatten(), *mlp(channels * height * width, hidden, dropout))
