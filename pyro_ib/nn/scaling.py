"""Scaling read off the training data, so that one learning rate serves data in any unit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.utils import checks
from pyro_ib.utils.precision import widened


class Standardize(nn.Module):
    """Shift and scale each column, or each channel of an image. The identity until ``adapt``."""

    loc: Tensor
    scale: Tensor
    rest: Tensor | None
    """What ``loc`` is too coarse to hold, where the data needs float64. It is saved only then."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        columns = (shape[0], *[1] * (len(shape) - 1))
        self.register_buffer("loc", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))
        self.register_buffer("rest", None)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.scale).to(self.scale.dtype)

    @property
    def centre(self) -> Tensor:
        return self.loc if self.rest is None else widened(self.loc) + self.rest

    def precision(self, x: Tensor) -> torch.dtype:
        """Return the dtype that rows must keep until they are centred."""
        wide = self.rest is not None or checks.blurred(x, self.scale.dtype)
        return torch.float64 if wide else self.scale.dtype

    def rows(self, x: Any, shape: Sequence[int], name: str = "x") -> Tensor:
        """Check a user's rows."""
        return checks.features(x := checks.tensor(name, x), shape, self.precision(x), name)

    def adapt(self, x: Tensor) -> None:
        """Take the shift and scale from rows ``x``, in which NaN stands for a missing value."""
        columns = x.detach().transpose(0, 1).reshape(len(self.loc), -1)
        loc, scale = torch.tensor(
            [_loc_and_scale(column) for column in columns], dtype=torch.float64, device="cpu"
        ).T
        # A column that never varied says nothing of its unit: let a later change in it count for little.
        scale = scale.where(scale > 0, scale.max() if scale.any() else 1.0)
        self.loc.copy_(loc.view_as(self.loc))
        self.scale.copy_(scale.view_as(self.scale))
        if not (self.loc.isfinite().all() and self.scale.isfinite().all() and self.scale.all()):
            raise ValueError(f"a column's size is beyond {self.loc.dtype}; rescale it, or call pair.double()")
        # The square of a very large or very small scale is beyond float32 too.
        if self.loc.dtype != torch.float64 and (x.dtype == torch.float64 or scale.log10().abs().max() > 12):
            self.rest = (loc.view_as(self.loc) - self.loc.cpu()).to(self.loc)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        self.rest = torch.zeros_like(self.loc) if f"{prefix}rest" in state else None
        super()._load_from_state_dict(state, prefix, *others)


def _loc_and_scale(column: Tensor) -> tuple[float, float]:
    values = widened(column[~column.isnan()])
    if not len(values):
        return 0.0, 0.0
    half_range = (values.max() - values.min()).item() / 2
    # The deviation of a mostly constant column, such as a border pixel, would blow up its rare values.
    mostly_constant = (values == values.median()).sum() > len(values) / 2
    return values.mean().item(), half_range if mostly_constant else values.std(correction=0).item()
