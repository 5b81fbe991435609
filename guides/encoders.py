"""Encoders q(z | x), which map rows to a distribution over their codes, and the guide that holds one."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import code_distribution, diagonal_normal
from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import moved
from pyro_ib.utils.sparse import RowsLike, SparseTable, is_sparse

Rows = Tensor | Mapping[str, Tensor]
"""A batch: one tensor or, for a user's encoder, a dict of them."""


def gaussian_code(loc: Tensor, raw_scale: Tensor) -> TorchDistribution:
    r"""Return a diagonal Gaussian with :math:`\sigma = \mathrm{softplus}(s - 2) + 10^{-5}`.

    Standard deviations start near 0.13, so that noise does not drown an untrained code. Their floor keeps
    the rate finite at β = 0.
    """
    return diagonal_normal(loc, nn.functional.softplus(raw_scale - 2) + 1e-5)


class GaussianEncoder(nn.Module):
    """A ``body`` that gives ``width`` features a row, then a linear map to a diagonal Gaussian."""

    def __init__(self, body: nn.Module, width: int, latent: int) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(width, 2 * latent)

    def forward(self, rows: Rows) -> TorchDistribution:
        features = call_on(self.body, rows)
        if not isinstance(features, Tensor):  # A body that takes only dicts may return q(z | x) itself.
            return posterior_from(features)
        width = math.prod(features.shape[1:])
        if width != self.head.in_features:
            raise ValueError(
                f"the encoder returns {width} features, not {self.head.in_features}; "
                f"give encoder_features={width}"
            )
        loc, raw_scale = self.head(features.flatten(1)).chunk(2, -1)
        return gaussian_code(loc, raw_scale)


class RowGuide(Program):
    """The base of guides that check a batch of rows, standardise it and pass it to one encoder.

    A subclass's ``forward`` draws the code from ``posterior(x)``.

    Args:
        encoder: Maps rows to their codes' distribution, or to the mean and standard deviation of a Gaussian.
        shape: The shape of one row.
        integers: Whether integer rows, of any length, reach the encoder as they are.
        dicts: Whether a batch may be a dict of arrays, which reaches the encoder as it is.
    """

    def __init__(
        self, encoder: nn.Module, shape: Sequence[int], *, integers: bool = False, dicts: bool = False
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.integers = integers
        self.dicts = dicts
        self.standardize = Standardize(shape)
        self.encoder = encoder

    def posterior(self, x: RowsLike) -> TorchDistribution:
        """Return q(z | x), with batch shape [rows] and event shape [latent]."""
        rows = moved(self.rows(x), self.standardize.loc.device)
        if isinstance(rows, Tensor) and rows.is_floating_point():
            rows = self.standardize(rows)
        if isinstance(self.encoder, GaussianEncoder):
            return self.encoder(rows)
        return posterior_from(call_on(self.encoder, rows))

    def rows(self, x: RowsLike) -> Rows | SparseTable:
        """Check a user's rows. Sparse ones stay sparse until they are moved to a device."""
        if isinstance(x, Mapping):
            if not self.dicts:
                raise ValueError("x is a dict, which needs an encoder of your own and no standardize")
            return checks.equal_rows(checks.argument("x", x, self.standardize.loc.dtype))
        if is_sparse(x):
            return checks.sparse_features(x, self.shape, self.standardize.loc.dtype)
        if self.integers:
            x = checks.tensor("x", x)
            if not x.is_floating_point():
                return checks.equal_rows(x.long())
        return self.standardize.rows(x, self.shape)


def call_on(module: nn.Module, rows: Rows) -> Any:
    """Call a module on a batch. A dict is passed as keywords if it names the module's first argument."""
    if isinstance(rows, Mapping):
        first = next(iter(inspect.signature(module.forward).parameters.values()))
        if first.name in rows or first.kind == first.VAR_KEYWORD:
            return module(**rows)
    return module(rows)


def posterior_from(output: object) -> TorchDistribution:
    """Return what an encoder gave, a distribution or ``(mean, standard deviation)``, as q(z | x)."""
    if isinstance(output, tuple | list) and len(output) == 2:
        return diagonal_normal(*output)
    return code_distribution(output, "encoder")
