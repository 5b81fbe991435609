"""The scaling of features that every method shares, so that one learning rate serves data in any unit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_ib.utils import checks
from pyro_ib.utils.inputs import spaced
from pyro_ib.utils.precision import as_float64

LIMIT = 5.0
"""No scaled value lies further from 0."""
FAR = 10
"""A cell is an outlier at this many times its column's typical distance from the median."""
QUANTILE_ROWS = 4000
"""The rows that a column's median and typical distance are read from."""
BLOCK_CELLS = 2**18
"""How many cells ``adapt`` holds in float64 at once."""


class Standardize(nn.Module):
    r"""Shift, scale and smoothly clip each column, or each channel of an image. The identity until ``adapt``.

    A cell :math:`x` becomes :math:`s / \sqrt{1 + (s / 5)^2}`, where :math:`s = (x - loc) / scale`. The clip
    is RealMLP's. It bends usual values little, keeps their order, and bounds the rest.

    ``loc`` and ``scale`` are the mean and the standard deviation of the cells that are not outliers, so a
    code such as -9999 in up to a quarter of a column changes neither. A mostly constant column, such as a
    rare flag or a border pixel, is scaled by half its range, since its standard deviation would blow it up.
    """

    loc: Tensor
    scale: Tensor
    limit: Tensor | None
    """The bound of the clip. Without one nothing is clipped."""
    rest: Tensor | None
    """What ``loc`` is too coarse to hold, where the data needs float64."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        columns = (shape[0], *[1] * (len(shape) - 1))
        self.register_buffer("loc", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))
        self.register_buffer("limit", None)
        self.register_buffer("rest", None)

    def forward(self, x: Tensor) -> Tensor:
        return self.clip(self.affine(x))

    def affine(self, x: Tensor) -> Tensor:
        """Shift and scale without clipping, as suits a target."""
        return ((x - self.centre) / self.scale).to(self.scale.dtype)

    def entries(self, values: Tensor, columns: Tensor) -> Tensor:
        """Scale and clip the stored ``values`` of a sparse matrix, which lie in the given ``columns``."""
        scaled = (values - self.centre[columns]) / self.scale[columns]
        return self.clip(scaled.to(self.scale.dtype))

    def clip(self, scaled: Tensor) -> Tensor:
        """Bend scaled values so that none passes the limit."""
        return scaled if self.limit is None else smooth_clip(scaled, self.limit)

    @property
    def centre(self) -> Tensor:
        """``loc``, in float64 where the data needs that."""
        return self.loc if self.rest is None else as_float64(self.loc) + self.rest

    def precision(self, x: Tensor) -> torch.dtype:
        """Return the dtype that rows must keep until they are centred."""
        wide = self.rest is not None or checks.blurred(x, self.scale.dtype)
        return torch.float64 if wide else self.scale.dtype

    def rows(self, x: Any, shape: Sequence[int], name: str = "x") -> Tensor:
        """Check a user's rows, and return them as a dense tensor."""
        x = checks.tensor(name, x)
        return checks.features(x, shape, self.precision(x), name)

    def adapt(self, x: Tensor) -> None:
        """Take the shift and scale from rows ``x``, in which NaN stands for a missing value.

        If ``x`` is a sparse tensor, a column in which 0 is a usual value is not shifted, so that ``entries``
        leaves the matrix sparse.
        """
        blocks = map(column_statistics, _column_blocks(x.detach(), len(self.loc)))
        found = Statistics(*map(torch.cat, zip(*blocks, strict=True)))
        spans_zero = (found.least <= 0) & (found.greatest >= 0)
        loc = found.mean if x.layout == torch.strided else found.mean.where(~spans_zero, 0)
        # A column that never varied says nothing of its unit: let a later change in it count for little.
        widest = found.spread.max() if found.spread.any() else 1.0
        scale = found.spread.where(found.spread > 0, widest)

        self.loc.copy_(loc.view_as(self.loc))
        self.scale.copy_(scale.view_as(self.scale))
        self.limit = self.scale.new_tensor(LIMIT)
        if not (self.loc.isfinite().all() and self.scale.isfinite().all() and self.scale.all()):
            raise ValueError(f"a column's size is beyond {self.loc.dtype}; rescale it, or call pair.double()")

        square_overflows = scale.log10().abs().max() > 12
        if self.loc.dtype != torch.float64 and (x.dtype == torch.float64 or square_overflows):
            self.rest = (loc.view_as(self.loc) - self.loc.cpu()).to(self.loc)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        self.limit = self.scale.new_zeros(()) if f"{prefix}limit" in state else None
        self.rest = torch.zeros_like(self.loc) if f"{prefix}rest" in state else None
        super()._load_from_state_dict(state, prefix, *others)


def smooth_clip(scaled: Tensor, limit: Tensor) -> Tensor:
    r"""Return :math:`s / \sqrt{1 + (s / limit)^2}`."""
    scaled = scaled.clamp(-1e4, 1e4)  # A fill value such as 1e38 would overflow.
    return scaled * limit / torch.hypot(scaled, limit)


class Statistics(NamedTuple):
    """Of each column's cells that are neither missing nor outliers."""

    mean: Tensor
    spread: Tensor
    least: Tensor
    greatest: Tensor


def _column_blocks(x: Tensor, columns: int) -> Iterator[Tensor]:
    """Yield a few columns at a time, as [values, columns] in float64 on the host."""
    width = max(BLOCK_CELLS * columns // max(x.numel(), 1), 1)
    x = x if x.layout == torch.strided else x.to_sparse_coo()
    for start in range(0, columns, width):
        block = x.narrow_copy(1, start, min(width, columns - start)).to_dense()
        yield block.movedim(1, -1).reshape(-1, block.shape[1]).cpu().double()


def column_statistics(cells: Tensor) -> Statistics:
    """Return the statistics of [values, columns]."""
    some = spaced(cells, QUANTILE_ROWS)
    median = some.nanmedian(0).values
    distances = (some - median).abs()
    # The quartile of a mostly constant column is 0, so such a column is judged by the cells that differ.
    of_those_that_differ = distances.where(distances > 0, torch.nan).nanmedian(0).values
    typical = torch.maximum(distances.nanquantile(0.75, 0), of_those_that_differ)
    usual = cells.masked_fill((cells - median).abs() > FAR * typical, torch.nan)

    known = ~usual.isnan()
    mean = usual.nanmean(0)
    std = (usual - mean).square().nanmean(0).sqrt()
    least = usual.where(known, torch.inf).amin(0)
    greatest = usual.where(known, -torch.inf).amax(0)
    mostly_constant = (usual == median).sum(0) > known.sum(0) / 2
    spread = torch.where(mostly_constant, (greatest - least) / 2, std)
    seen = known.any(0)
    return Statistics(mean.where(seen, 0), spread.where(seen, 0), least, greatest)
