"""Scaling read off the training data, so that one learning rate serves data in any unit."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Shift and scale each column, or each channel of an image. The identity until ``adapt``."""

    loc: Tensor
    scale: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        columns = (shape[0], *[1] * (len(shape) - 1))
        self.register_buffer("loc", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.loc) / self.scale

    def adapt(self, x: Tensor) -> None:
        """Take the shift and scale from rows ``x``, in which NaN stands for a missing value."""
        columns = x.detach().transpose(0, 1).reshape(len(self.loc), -1)
        loc, scale = torch.tensor([_loc_and_scale(column) for column in columns], dtype=torch.float64).T
        # A column that never varied says nothing of its unit: let a later change in it count for little.
        scale = scale.where(scale > 0, scale.max() if scale.any() else 1.0)
        self.loc.copy_(loc.view_as(self.loc))
        self.scale.copy_(scale.view_as(self.scale))


def _loc_and_scale(column: Tensor) -> tuple[float, float]:
    values = column[~column.isnan()].double()
    if not len(values):
        return 0.0, 0.0
    half_range = (values.max() - values.min()).item() / 2
    # The deviation of a mostly constant column, such as a border pixel, would blow up its rare values.
    mostly_constant = (values == values.median()).sum() > len(values) / 2
    return values.mean().item(), half_range if mostly_constant else values.std(correction=0).item()
