"""Likelihoods p(y | z): linear decoders that return a distribution, and know their own targets."""

import math
from abc import ABC, abstractmethod
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions.constraints import Constraint, is_dependent

from pyro_ib.core.sites import base
from pyro_ib.distributions.codes import pyro_law
from pyro_ib.nn.scaling import Standardize
from pyro_ib.utils import checks, screening
from pyro_ib.utils.modules import evaluated


class Likelihood(nn.Module, ABC):
    """Maps codes [..., rows, latent] to a law over targets, any of which may be missing."""

    dims: tuple[str, ...] = ()
    """The name of a target's own axis, if it has one."""
    classes = 0
    """The number of classes, if a target is one of them."""

    def forward(
        self, z: Tensor, known: Tensor | None = None, temperatures: Tensor | None = None
    ) -> dist.TorchDistribution:
        law = self.entries(z) if temperatures is None else self.tempered(self.entries(z), temperatures)
        return (law if known is None else law.mask(known)).to_event(len(self.dims) - law.event_dim)

    def observe(self, z: Tensor, y: Tensor | None, temperatures: Tensor | None = None) -> Tensor:
        """Hold the site ``y``, whose cost is counted per labelled row."""
        if y is None:
            return pyro.sample("y", self(z, None, temperatures), infer={"dims": self.dims})
        known, infer = self.known(y), {"per": self.labelled(y).sum(), "dims": self.dims}
        return pyro.sample("y", self(z, known, temperatures), obs=self.filled(y, known), infer=infer)

    def log_prob(self, z: Tensor, y: Tensor, temperatures: Tensor | None = None) -> Tensor:
        """Return the log-likelihood of what is known of each row's target."""
        known = self.known(y)
        return self(z, known, temperatures).log_prob(self.filled(y, known))

    def tempered(self, law: Any, temperatures: Tensor) -> dist.TorchDistribution:
        """Return a law made sharper or flatter by two numbers, which change nothing at 0."""
        return type(law)(logits=law.logits * temperatures[0].exp(), validate_args=False)

    def filled(self, y: Tensor, known: Tensor) -> Tensor:
        """Even a masked entry must be a valid value, or its gradient is NaN."""
        return y.where(known, 0)

    def labelled(self, y: Tensor) -> Tensor:
        """Return which rows have any target, [rows]."""
        return self.known(y).reshape(len(y), -1).any(-1)

    def known(self, y: Tensor) -> Tensor:
        """Return which entries of ``y`` are present."""
        return ~y.isnan()

    def screen(self, y: Tensor) -> None:
        """Raise or warn if the training targets would mislead."""
        if self.classes:
            screening.require_classes(y, self.classes)

    def adapt(self, y: Tensor) -> None:
        """Read the targets' unit off the training data."""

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
        self.linear, self.classes = nn.Linear(latent, classes), classes

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return dist.Categorical(logits=self.linear(z), validate_args=False)

    def known(self, y: Tensor) -> Tensor:
        return y >= 0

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

    def screen(self, y: Tensor) -> None:
        if y.isnan().any() and not (y == 0).any():
            raise ValueError(
                "y has no 0, only 1 and marks for unknown (-1 or NaN); write an absent label as 0"
            )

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


class _MeanAndOneScale(nn.Linear):
    """The same with one raw deviation for all codes."""

    def __init__(self, latent: int, outputs: int) -> None:
        super().__init__(latent, outputs)
        self.raw_scale = nn.Parameter(torch.full([outputs], math.log(math.expm1(0.3))))

    def forward(self, z: Tensor) -> Tensor:
        return torch.cat(torch.broadcast_tensors(super().forward(z), self.raw_scale), -1)


class GaussianLikelihood(Likelihood):
    """Real targets. The mean depends on the code, and so does the deviation if it is ``varying``."""

    def __init__(self, latent: int, outputs: int, varying: bool = True) -> None:
        super().__init__()
        self.outputs = outputs
        self.dims = ("output",) if outputs > 1 else ()
        self.linear = _MeanAndScale(latent, 2 * outputs) if varying else _MeanAndOneScale(latent, outputs)
        self.unit = Standardize([outputs])

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        loc, raw_scale = self.linear(z).chunk(2, -1)
        loc = self.unit.centre + self.unit.scale * loc
        scale = self.unit.scale * (nn.functional.softplus(raw_scale) + 1e-3)
        return dist.Normal(loc.squeeze(-1), scale.squeeze(-1).to(loc.dtype), validate_args=False)

    def tempered(self, law: Any, temperatures: Tensor) -> dist.TorchDistribution:
        centre, (gain, spread) = self.unit.centre.squeeze(-1), temperatures.exp()
        return dist.Normal(centre + gain * (law.loc - centre), spread * law.scale, validate_args=False)

    def screen(self, y: Tensor) -> None:
        screening.tamed(y, "y", remedy=False)

    def adapt(self, y: Tensor) -> None:
        self.unit.adapt(y.reshape(len(y), -1))

    def targets(self, y: Any, rows: int) -> Tensor:
        dtype = self.unit.precision(y := checks.tensor("y", y))
        values = _matrix(y, rows, self.outputs, dtype) if self.dims else checks.one_per_row(y, rows).to(dtype)
        if checks.reads_values(values):
            checks.refuse(values.isinf(), values, "y", "targets must be finite, or NaN where unknown")
        return values


class OwnLikelihood(Likelihood):
    """A user's module from codes to a distribution. A row's target is known, or missing, as a whole."""

    like: Tensor

    def __init__(self, latent: int, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder
        like = next(decoder.parameters(), torch.empty(0))
        self.register_buffer("like", like.new_zeros(()), persistent=False)
        try:
            with evaluated(decoder), torch.no_grad():
                law = self.entries(like.new_zeros(2, latent))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"the likelihood cannot take a code of {latent}; give latent= ({reason})"
            ) from error
        self.shape = tuple(law.event_shape)
        self.dims = ("output",) if len(self.shape) == 1 else tuple(f"y_dim_{i}" for i in range(law.event_dim))
        self.classes = law.param_shape[-1] if isinstance(law, torch.distributions.Categorical) else 0
        support = getattr(type(base(law)), "support", None)
        self.support = support if isinstance(support, Constraint) and not is_dependent(support) else None

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        law = pyro_law(self.decoder(z), "likelihood")
        return law.to_event(max(0, len(law.batch_shape) - (z.ndim - 1)))

    def known(self, y: Tensor) -> Tensor:
        return y >= 0 if self.classes else ~y.isnan().reshape(len(y), -1).any(-1)

    def filled(self, y: Tensor, known: Tensor) -> Tensor:
        first = y.index_select(0, known.int().argmax()[None])
        return y.where(
            known.view(-1, *[1] * len(self.shape)),
            first.clamp(min=0) if self.classes else first.nan_to_num(1),
        )

    def targets(self, y: Any, rows: int) -> Tensor:
        if self.classes:
            return checks.labels(y, rows, self.classes)
        values = checks.tensor("y", y).to(self.like.dtype)
        if values.shape[:1] != (rows,) or values.numel() != rows * math.prod(self.shape):
            raise ValueError(
                f"y must have shape {[rows, *self.shape]}, as the likelihood has, not {list(values.shape)}"
            )
        values = values.reshape(rows, *self.shape)
        if self.support is not None and not self.support.event_dim and checks.reads_values(values):
            bad = ~self.support.check(values) & ~values.isnan()
            checks.refuse(
                bad, values, "y", f"the likelihood's support is {self.support}; NaN marks the unknown"
            )
        return values


def chosen_likelihood(
    latent: int,
    num_classes: int | None,
    multilabel: bool,
    outputs: int,
    own: nn.Module | None = None,
    varying: bool = True,
) -> Likelihood:
    """Return the likelihood that a method's arguments ask for."""
    if own is not None:
        if not isinstance(own, nn.Module):
            raise TypeError(
                f"likelihood must be a module that returns a distribution, not {type(own).__name__}"
            )
        found = OwnLikelihood(latent, own)
        if multilabel or outputs != 1 or num_classes not in (None, found.classes):
            raise ValueError(
                "your likelihood sets the kind of target, so leave num_classes, multilabel and outputs out"
            )
        return found
    if num_classes is None:
        if multilabel:
            raise ValueError("multilabel=True needs num_classes, the number of labels")
        return GaussianLikelihood(latent, checks.count("outputs", outputs), varying)
    if outputs != 1:
        raise ValueError("outputs is for regression, so it needs num_classes=None")
    if multilabel:
        return MultiLabelLikelihood(latent, checks.count("num_classes", num_classes))
    return CategoricalLikelihood(latent, checks.count("num_classes", num_classes, least=2))


def _matrix(y: Any, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    values = checks.tensor("y", y)
    if values.shape != (rows, columns):
        raise ValueError(f"y must have shape [{rows}, {columns}], not {list(values.shape)}")
    return values.to(dtype)
