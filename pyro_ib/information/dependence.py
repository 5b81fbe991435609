"""A penalty on how much a batch of codes depends on its rows' groups."""

import math

import torch
from torch import Tensor

WAVES = 64


def dependence(codes: Tensor, group: Tensor, count: int) -> Tensor:
    """Return half the summed squared canonical correlations between the groups and features of the codes.

    Where it is small, that is about I(Z;S) in nats. The features are the codes and random waves in them, so
    groups must agree in their means and in their shapes. Each row's product with itself is left out, which
    removes the bias of a batch's size; one batch's value may then be negative.
    """
    rows, width = codes.shape
    # Without whitening, an encoder could hide the group in a direction that it shrinks.
    white = _whitened(codes / (codes.var(0, correction=0) + 1e-12).sqrt(), 1e-5)
    pace = torch.logspace(-0.3, 0.8, WAVES, dtype=codes.dtype, device=codes.device) / math.sqrt(width)
    waves = white @ (torch.randn_like(pace.expand(width, WAVES)) * pace) + 2 * math.pi * torch.rand_like(pace)
    features = torch.cat([white, _whitened(waves.cos(), 0.03)], 1)
    marks = (group[:, None] == torch.arange(count, device=group.device)).to(codes.dtype)
    shares = marks.mean(0)
    marks = (marks - shares) / shares.clamp(min=1 / rows).sqrt()
    own = features.square().sum(1) @ marks.square().sum(1)
    return ((marks.T @ features).square().sum() - own) / (2 * rows * max(rows - 1, 1))


def _whitened(values: Tensor, ridge: float) -> Tensor:
    centred = values - values.mean(0)
    eye = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
    root = torch.linalg.cholesky_ex(centred.T @ centred / len(values) + ridge * eye).L
    return torch.linalg.solve_triangular(root, centred.T, upper=False).T
