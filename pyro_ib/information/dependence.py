"""A penalty on how much a batch of codes depends on its rows' groups."""

import math

import torch
from torch import Tensor

FOURIER_FEATURES = 64
CODE_RIDGE, FOURIER_RIDGE = 1e-5, 0.03


def dependence(codes: Tensor, group: Tensor, count: int) -> Tensor:
    """Return half the summed squared canonical correlations between the groups and features of the codes.

    Where it is small, that is about I(Z;S) in nats. The features are the codes and random Fourier features of
    them, so groups must agree in their means and in their shapes. Each row's product with itself is left out,
    which removes the bias of a batch's size; one batch's value may then be negative.

    Args:
        codes: [rows, latent].
        group: Each row's group, from 0 to ``count`` − 1.
    """
    rows = len(codes)
    # Without whitening, an encoder could hide the group in a direction that it shrinks.
    std = (codes.var(0, correction=0) + 1e-12).sqrt()
    white = _whitened(codes / std, CODE_RIDGE)
    features = torch.cat([white, _whitened(_fourier_features(white), FOURIER_RIDGE)], 1)

    one_hot = (group[:, None] == torch.arange(count, device=group.device)).to(codes.dtype)
    shares = one_hot.mean(0)
    indicators = (one_hot - shares) / shares.clamp(min=1 / rows).sqrt()

    all_pairs = (indicators.T @ features).square().sum()
    same_row = features.square().sum(1) @ indicators.square().sum(1)
    return (all_pairs - same_row) / (2 * rows * max(rows - 1, 1))


def _fourier_features(codes: Tensor) -> Tensor:
    """Return cosines in random directions, with frequencies from about 0.5 to 6 and random phases."""
    width = codes.shape[1]
    frequencies = torch.logspace(-0.3, 0.8, FOURIER_FEATURES, dtype=codes.dtype, device=codes.device)
    directions = torch.randn_like(frequencies.expand(width, -1)) * (frequencies / math.sqrt(width))
    phases = 2 * math.pi * torch.rand_like(frequencies)
    return (codes @ directions + phases).cos()


def _whitened(values: Tensor, ridge: float) -> Tensor:
    centred = values - values.mean(0)
    identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
    root = torch.linalg.cholesky_ex(centred.T @ centred / len(values) + ridge * identity).L
    return torch.linalg.solve_triangular(root, centred.T, upper=False).T
