"""Several views of each row, of which a row may lack some: their checks and their encoders."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions.utils import broadcast_all

from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils import checks
from pyro_ib.utils.indexes import by_index
from pyro_ib.utils.sparse import SparseTable, is_sparse

Rows = Tensor | SparseTable
MOST_BATCH_ROWS = 8192
"""A critic scores every pair of rows in a batch."""


class Gaussian(NamedTuple):
    """The means and standard deviations of a diagonal Gaussian for each row."""

    loc: Tensor
    scale: Tensor


class Views(NamedTuple):
    """Checked views.

    Attributes:
        values: Each view's rows, or the one input that is to be augmented.
        present: Which views each row has, [rows, views]; ``None`` if every row has all.
    """

    values: tuple[Rows, ...]
    present: Tensor | None

    def arguments(self) -> tuple[Rows | None, ...]:
        """Return them as the model and the guide take them. ``present`` follows, so no step looks for NaN."""
        if len(self.values) == 1:
            return self.values[0], None
        return self.values if self.present is None else (*self.values, self.present)

    def weights(self, like: Tensor) -> Tensor:
        """Return ``present`` as ones and zeros, in the dtype and on the device of ``like``."""
        if self.present is None:
            return like.new_ones(len(self.values[0]), len(self.values))
        return self.present.to(like)


class ViewEncoder(nn.Module):
    """Scales one view, and maps it to q(z | v). ``encoder`` returns a diagonal Normal or its parameters."""

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.standardize = Standardize(shape)
        self.encoder = encoder

    def forward(self, view: Tensor) -> Gaussian:
        output = self.encoder(self.standardize(view))
        if isinstance(output, tuple | list):
            return Gaussian(*broadcast_all(*output))
        normal = getattr(output, "base_dist", output)
        return Gaussian(normal.loc, normal.scale)

    def rows(self, view: Any, name: str) -> Rows:
        """Check a user's view. A sparse one stays sparse."""
        if is_sparse(view):
            return checks.sparse_features(view, self.shape, self.standardize.loc.dtype, name)
        return self.standardize.rows(view, self.shape, name)


class ViewEncoders(nn.Module):
    """An encoder for each of ``count`` views, or one that they all share."""

    def __init__(self, encoders: Sequence[ViewEncoder], count: int) -> None:
        super().__init__()
        self.count = count
        self.distinct = tuple(encoders)
        for number, encoder in enumerate(encoders):
            self.add_module(str(number), encoder)

    def __iter__(self) -> Iterator[ViewEncoder]:
        return (self[view] for view in range(self.count))

    def __getitem__(self, view: int) -> ViewEncoder:
        """Return the encoder of a view, counted from 0."""
        return self.distinct[0 if self.shared else view]

    @property
    def shared(self) -> bool:
        return len(self.distinct) == 1

    @property
    def device(self) -> torch.device:
        return self[0].standardize.loc.device

    def forward(self, views: Sequence[Tensor]) -> list[Gaussian]:
        """Return each view's posterior. A shared encoder takes them all as one batch."""
        if not self.shared:
            return [encoder(view) for encoder, view in zip(self.distinct, views, strict=True)]
        loc, scale = self[0](torch.cat(list(views)))
        return list(map(Gaussian, loc.chunk(len(views)), scale.chunk(len(views))))

    def checked(self, arguments: Sequence[Any]) -> Views:
        """Check a user's views, or take back those of ``Views.arguments``."""
        if _ends_in_presence(arguments, self.count):
            return Views(tuple(arguments[:-1]), arguments[-1])
        if len(arguments) == 1:
            arguments = (*arguments, None)
        if len(arguments) != self.count:
            given_count = sum(each is not None for each in arguments)
            raise ValueError(f"this pair takes {self.count} views, not {given_count}")
        given = arguments[:1] if self.count == 2 and arguments[1] is None else arguments
        names = _names(len(given))
        for name, view in zip(names, given, strict=True):
            if view is None:
                raise ValueError(f"{name} is None; mark the rows that lack a view with NaN")

        views = [as_rows(name, view) for name, view in zip(names, by_index(given, names), strict=True)]
        present = presence(views, self.count)
        if present is not None:
            views = [_filled(view, has) for view, has in zip(views, present.T, strict=True)]
        values = tuple(self[number].rows(view, names[number]) for number, view in enumerate(views))
        _require_equal_lengths(values)
        return Views(values, present)


def presence(arguments: Sequence[Any], count: int) -> Tensor | None:
    """Return which of its ``count`` views each row has, [rows, views], or ``None`` if all have all."""
    if _ends_in_presence(arguments, count):
        return arguments[-1]
    given = [view for view in arguments if view is not None]
    views = [as_rows("a view", view) for view in by_index(given, _names(len(given)))]
    if len(views) < 2 or not all(checks.reads_values(view) for view in views if isinstance(view, Tensor)):
        return None
    lacking = [blank_rows(view) for view in views]
    if not any(rows.any() for rows in lacking):
        return None
    _require_equal_lengths(views)
    return ~torch.stack(lacking, 1)


def as_rows(name: str, view: Any) -> Rows:
    """Return a user's view as a tensor or a sparse table, whatever its shape and values."""
    return SparseTable.of(view, torch.get_default_dtype()) if is_sparse(view) else checks.tensor(name, view)


def blank_rows(view: Rows) -> Tensor:
    """Return which rows are NaN all through, which says that they lack this view."""
    if isinstance(view, SparseTable) or view.ndim < 2:
        return torch.zeros(view.shape[:1], dtype=torch.bool, device="cpu")
    return view.isnan().flatten(1).all(1).cpu()


def paired(present: Tensor | None) -> Tensor | None:
    """Return which rows have at least two views, and so something to match; ``None`` if all have."""
    return None if present is None else present.sum(1) >= 2


def batch_rows(view: Any) -> int:
    """Count the rows in a batch, each of which a critic will compare with all the others."""
    rows = np.shape(view)[0]
    if rows < 2:
        raise ValueError(
            f"a batch needs at least 2 rows, so that each has a negative, not {rows}; "
            "raise batch_size, or give a DataLoader drop_last=True"
        )
    if rows > MOST_BATCH_ROWS:
        raise ValueError(
            f"a batch of {rows:,} rows is over the critic's limit of {MOST_BATCH_ROWS:,}; use smaller ones"
        )
    return rows


def _names(count: int) -> list[str]:
    return [f"view_{number + 1}" for number in range(count)]


def _ends_in_presence(arguments: Sequence[Any], count: int) -> bool:
    last = arguments[-1]
    if len(arguments) != count + 1 or not isinstance(last, Tensor):
        return False
    return last.dtype == torch.bool and last.shape[1:] == (count,)


def _require_equal_lengths(views: Sequence[Rows]) -> None:
    lengths = [len(view) for view in views]
    if len(set(lengths)) > 1:
        raise ValueError(f"the views must be of equal length, row for row, not {lengths}")


def _filled(view: Rows, present: Tensor) -> Rows:
    """Rows that lack the view borrow another's, which keeps batch statistics sound. They get no weight."""
    if isinstance(view, SparseTable) or present.all():
        return view
    donors = present.nonzero()[:, 0]
    if not len(donors):
        return torch.zeros_like(view)
    rows = torch.arange(len(view), device="cpu")
    return view[rows.where(present, donors[rows % len(donors)])]
