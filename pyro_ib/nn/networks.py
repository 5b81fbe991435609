"""The feature extractors under the default encoders."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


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
        wider = min(32 * 2**depth, 128)
        layers += [nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.ReLU()]
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
        depth += 1
    return nn.Sequential(*layers, nn.Flatten(), *mlp(channels * height * width, hidden, dropout))


def view_encoder(shape: Sequence[int], hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Map a view to [rows, hidden[-1]], with dropout on its entries alone.

    Images get narrow, batch-normalised layers, which learn without labels several times faster.
    """
    if len(shape) == 1:
        return nn.Sequential(nn.Dropout(dropout), *mlp(shape[0], hidden, 0.0))
    channels, height, width = shape
    layers: list[nn.Module] = [nn.Dropout(dropout)]
    depth = 0
    while depth < 2 or max(height, width) > 4:
        wider = min(16 * 2**depth, 128)
        kernel = 3 if depth else 5
        convolution = nn.Conv2d(channels, wider, kernel, stride=2, padding=kernel // 2, bias=False)
        layers += [convolution, ChannelsLast(), nn.BatchNorm2d(wider), nn.ReLU()]
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
        depth += 1
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise([channels * height * width, *hidden]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class ChannelsLast(nn.Module):
    """Moves images to the memory layout that convolutions are quickest in."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)
