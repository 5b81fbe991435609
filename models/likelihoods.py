"""Likelihoods p(y | z): linear decoders that return a distribution, and know their own targets."""

import math
from abc import ABC, abstractmethod
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.information.bounds import frequency_surprise
from pyro_ib.nn.scaling import Standardize


class Likelihood(nn.Module, ABC):
    """Maps codes [..., rows, latent] to a law over targets, any of which may be missing."""

    dims: tuple[str, ...] = ()
    """The name of a target's own axis, if it has one."""

    def forward(self, z: Tensor, known: Tensor | None = None) -> dist.TorchDistribution:
        law = self.entries(z)
        return (law if known is None else law.mask(known)).to_event(len(self.dims))

    def observe(self, z: Tensor, y: Tensor | None) -> Tensor:
        """Hold the site ``y``, whose cost is counted per labelled row."""
        if y is None:
            return pyro.sample("y", self(z))
        known = self.known(y)
        # Even a masked entry must be a valid value, or its gradient is NaN.
        return pyro.sample("y", self(z, known), obs=y.where(known, 0), infer={"per": self.labelled(y).sum()})

    def labelled(self, y: Tensor) -> Tensor:
        """Return which rows have any target, [rows]."""
        return self.known(y).reshape(len(y), -1).any(-1)

    def known(self, y: Tensor) -> Tensor:
        """Return which entries of ``y`` are present."""
        return ~y.isnan()

    def mean(self, z: Tensor) -> Tensor:
        """Return class probabilities or expected values."""
        return self.entries(z).mean

    def adapt(self, y: Tensor) -> None:
        """Read the targets' unit off the training data."""

    def entropy(self, y: Tensor) -> tuple[Tensor, bool]:
        """Return -log p(y) for complete rows, under a law fitted to them, and whether its mean errs low.

        Frequencies understate a discrete entropy on average, so a lower bound built on them stays one.
        """
        return frequency_surprise(y), True

    @abstractmethod
    def entries(self, z: Tensor) -> dist.TorchDistribution:
        """Return the law of each entry of the target."""

    @abstractmethod
    def targets(self, y: Any, rows: int) -> Tensor:
        """Check a user's targets, and return them in the form that the other methods take."""


class CategoricalLikelihood(Likelihood):
    """One class a row."""

    def __init__(self, latent: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(latent, classes)

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return dist.Categorical(logits=self.linear(z), validate_args=False)

    def known(self, y: Tensor) -> Tensor:
        return y >= 0

    def mean(self, z: Tensor) -> Tensor:
        return self.linear(z).softmax(-1)

    def targets(self, y: Any, rows: int) -> Tensor:
        return checks.labels(y, rows, self.linear.out_features)


class MultiLabelLikelihood(Likelihood):
    """A coin for each label."""

    dims = ("label",)

    def __init__(self, latent: int, labels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(latent, labels)

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=self.linear(z), validate_args=False)

    def targets(self, y: Any, rows: int) -> Tensor:
        flags = _matrix(y, rows, self.linear.out_features, self.linear.weight.dtype)
        flags = flags.where(flags != -1, math.nan)
        if checks.reads_values(flags):
            bad = self.known(flags) & (flags != 0) & (flags != 1)
            checks.refuse(bad, flags, "y", "multi-label targets must be 0 or 1, or -1 or NaN where unknown")
        return flags


class _MeanAndScale(nn.Linear):
    """A linear map whose second half, the raw deviations, starts the same for every code.

    A random start gives some rows a tiny deviation, and their huge gradient stalls Adam for long.
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight[self.out_features // 2 :])
        nn.init.constant_(self.bias[self.out_features // 2 :], math.log(math.expm1(0.3)))


class GaussianLikelihood(Likelihood):
    """Real targets, each with a mean and a deviation that depend on the code."""

    def __init__(self, latent: int, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.dims = ("output",) if outputs > 1 else ()
        self.linear = _MeanAndScale(latent, 2 * outputs)
        self.unit = Standardize([outputs])

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        loc, raw_scale = self.linear(z).chunk(2, -1)
        loc = self.unit.loc + self.unit.scale * loc
        scale = self.unit.scale * (nn.functional.softplus(raw_scale) + 1e-3)
        return dist.Normal(loc.squeeze(-1), scale.squeeze(-1), validate_args=False)

    def adapt(self, y: Tensor) -> None:
        self.unit.adapt(y.reshape(len(y), -1))

    def entropy(self, y: Tensor) -> tuple[Tensor, bool]:
        """Use the Gaussian with the targets' covariance, whose entropy errs high for any other law."""
        centred = (y.double() - y.double().mean(0)).reshape(len(y), -1)
        covariance = centred.T @ centred / len(y)
        distance = (centred @ torch.linalg.pinv(covariance) * centred).sum(-1)
        return 0.5 * (distance + torch.logdet(2 * math.pi * covariance)), False

    def targets(self, y: Any, rows: int) -> Tensor:
        dtype = self.linear.weight.dtype
        if self.dims:
            values = _matrix(y, rows, self.outputs, dtype)
        else:
            values = checks.one_per_row(checks.tensor("y", y), rows).to(dtype)
        if checks.reads_values(values):
            checks.refuse(values.isinf(), values, "y", "targets must be finite, or NaN where unknown")
        return values


def _matrix(y: Any, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    values = checks.tensor("y", y)
    if values.shape != (rows, columns):
        raise ValueError(f"y must have shape [{rows}, {columns}], not {list(values.shape)}")
    return values.to(dtype)
