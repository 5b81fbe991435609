"""Likelihoods p(y | z): modules that map codes to a distribution over targets, and check the targets."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import pyro
import torch
from numpy.typing import ArrayLike
from pyro import distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint, is_dependent

from pyro_ib.core.sites import base
from pyro_ib.distributions.codes import pyro_distribution
from pyro_ib.nn.scaling import Standardize
from pyro_ib.nn.widths import blank_output
from pyro_ib.utils import checks, target_checks

INITIAL_RAW_SCALE = math.log(math.expm1(0.3))
"""A Gaussian likelihood starts with 0.3 of the targets' standard deviation."""
LONE_TARGETS, REACH = 2, 3
"""So many targets may lie far from the rest, and count as only so many times further out than the next."""
FEWEST_TARGETS = 20
"""Fewer targets off their median do not show what is far."""


class Likelihood(nn.Module, ABC):
    """Maps codes [..., rows, latent] to a distribution over targets, any of which may be missing.

    A subclass defines ``entries`` and ``targets``.
    """

    dims: tuple[str, ...] = ()
    """The names of a target's own axes, if it has any."""
    classes = 0
    """The number of classes, if a target is one of them."""
    default_beta = 0.01
    """The β of a VIB with this likelihood."""

    @abstractmethod
    def entries(self, z: Tensor) -> dist.TorchDistribution:
        """Return the distribution of each entry of the target."""

    @abstractmethod
    def targets(self, y: ArrayLike, rows: int) -> Tensor:
        """Check a user's targets, and return them in the form that the other methods take."""

    def checked(self, y: ArrayLike | None, rows: int) -> Tensor | None:
        """Return ``targets`` on the likelihood's device, or ``None`` if there are none."""
        if y is None:
            return None
        own = next(itertools.chain(self.parameters(), self.buffers()))
        return self.targets(y, rows).to(own.device)

    def forward(
        self, z: Tensor, known: Tensor | None = None, temperatures: Tensor | None = None
    ) -> dist.TorchDistribution:
        """Return p(y | z), whose event is a row's whole target. Only the ``known`` entries are scored."""
        distribution = self.entries(z)
        if temperatures is not None:
            distribution = self.tempered(distribution, temperatures)
        if known is not None:
            distribution = distribution.mask(known)
        return distribution.to_event(len(self.dims) - distribution.event_dim)

    def observe(self, z: Tensor, y: Tensor | None, temperatures: Tensor | None = None) -> Tensor:
        """Hold the site ``y``, whose cost is a mean over the labelled rows. Without targets it is drawn."""
        if y is None:
            return pyro.sample("y", self(z, None, temperatures), infer={"dims": self.dims})
        known = self.known(y)
        infer = {"per": _any_in_row(known).sum(), "dims": self.dims}
        return pyro.sample("y", self(z, known, temperatures), obs=self.filled(y, known), infer=infer)

    def log_prob(self, z: Tensor, y: Tensor, temperatures: Tensor | None = None) -> Tensor:
        """Return the log-likelihood of what is known of each row's target."""
        known = self.known(y)
        return self(z, known, temperatures).log_prob(self.filled(y, known))

    def tempered(self, distribution: dist.TorchDistribution, temperatures: Tensor) -> dist.TorchDistribution:
        """Return ``entries`` made sharper or flatter by two numbers, which change nothing at 0."""
        return type(distribution)(logits=distribution.logits * temperatures[0].exp(), validate_args=False)

    def known(self, y: Tensor) -> Tensor:
        """Return which entries of ``y`` are present."""
        return ~y.isnan()

    def labelled(self, y: Tensor) -> Tensor:
        """Return which rows have any target, [rows]."""
        return _any_in_row(self.known(y))

    def filled(self, y: Tensor, known: Tensor) -> Tensor:
        """Put a valid value in each missing entry. Even under a mask, an invalid one has a NaN gradient."""
        return y.where(known, 0)

    def screen(self, y: Tensor) -> None:
        """Raise or warn if the training targets would mislead."""
        if self.classes:
            target_checks.require_classes(y, self.classes)

    def winsorised(self, y: Tensor) -> Tensor:
        """Return the targets of a fit, with any that would decide the fit alone brought nearer."""
        return y

    def adapt(self, y: Tensor) -> None:
        """Read the targets' unit off the training data."""


class CategoricalLikelihood(Likelihood):
    r"""One class a row: :math:`y \sim \mathrm{Categorical}(\mathrm{softmax}(Wz + b))`. -1 is missing."""

    def __init__(self, latent: int, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.linear = nn.Linear(latent, classes)

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return dist.Categorical(logits=self.linear(z), validate_args=False)

    def targets(self, y: ArrayLike, rows: int) -> Tensor:
        return checks.labels(y, rows, self.classes)

    def known(self, y: Tensor) -> Tensor:
        return y >= 0


class MultiLabelLikelihood(Likelihood):
    r"""Any number of labels a row: :math:`y_k \sim \mathrm{Bernoulli}(\mathrm{sigmoid}(w_k z + b_k))`."""

    dims = ("label",)

    def __init__(self, latent: int, labels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(latent, labels)

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=self.linear(z), validate_args=False)

    def targets(self, y: ArrayLike, rows: int) -> Tensor:
        flags = _matrix(y, rows, self.linear.out_features, self.linear.weight.dtype)
        flags = flags.where(flags != -1, math.nan)
        if checks.reads_values(flags):
            bad = self.known(flags) & (flags != 0) & (flags != 1)
            checks.refuse(bad, flags, "y", "multi-label targets must be 0 or 1, or -1 or NaN where unknown")
        return flags

    def screen(self, y: Tensor) -> None:
        if y.isnan().any() and not (y == 0).any():
            raise ValueError(
                "y has no 0, only 1 and marks for unknown (-1 or NaN); write an absent label as 0"
            )


class GaussianLikelihood(Likelihood):
    r"""Real targets: :math:`y_k \sim N(m_k + u_k \mu_k(z), (u_k \sigma_k(z))^2)`.

    :math:`m` and :math:`u` are the centre and the scale of the training targets. :math:`\mu` is linear in the
    code, and :math:`\sigma` is the softplus of a linear map, plus 0.001.

    Args:
        varying: Whether :math:`\sigma` depends on the code. Otherwise it is one learnt number for each
            output.
    """

    default_beta = 0.1
    """It gains without limit by memorising its targets, so it needs a larger β than classes do."""

    def __init__(self, latent: int, outputs: int, varying: bool = True) -> None:
        super().__init__()
        self.outputs = outputs
        self.dims = ("output",) if outputs > 1 else ()
        self.linear = _MeanAndScale(latent, 2 * outputs) if varying else _MeanAndOneScale(latent, outputs)
        self.unit = Standardize([outputs])

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        standard_loc, raw_scale = self.linear(z).chunk(2, -1)
        loc = self.unit.centre + self.unit.scale * standard_loc
        scale = self.unit.scale * (nn.functional.softplus(raw_scale) + 1e-3)
        return dist.Normal(loc.squeeze(-1), scale.squeeze(-1).to(loc.dtype), validate_args=False)

    def targets(self, y: ArrayLike, rows: int) -> Tensor:
        y = checks.tensor("y", y)
        dtype = self.unit.precision(y)
        values = _matrix(y, rows, self.outputs, dtype) if self.dims else checks.one_per_row(y, rows).to(dtype)
        if checks.reads_values(values):
            checks.refuse(values.isinf(), values, "y", "targets must be finite, or NaN where unknown")
        return values

    def tempered(self, distribution: dist.TorchDistribution, temperatures: Tensor) -> dist.TorchDistribution:
        centre = self.unit.centre.squeeze(-1)
        gain, widening = temperatures.exp()
        loc = centre + gain * (distribution.loc - centre)
        return dist.Normal(loc, widening * distribution.scale, validate_args=False)

    def screen(self, y: Tensor) -> None:
        target_checks.refuse_wild_targets(y)

    def winsorised(self, y: Tensor) -> Tensor:
        """Limit each output to ``REACH`` times the distance from its median of its third furthest value."""
        if len(y) < FEWEST_TARGETS:
            return y
        median = y.nanmedian(0).values
        distances = (y - median).abs().nan_to_num(0)
        limit = REACH * distances.topk(LONE_TARGETS + 1, dim=0).values[-1]
        varies = (distances > 0).sum(0) >= FEWEST_TARGETS
        return y.where(~varies, y.clamp(median - limit, median + limit))

    def adapt(self, y: Tensor) -> None:
        self.unit.adapt(y.reshape(len(y), -1))


class OwnLikelihood(Likelihood):
    """A user's module from codes to a distribution. A row's target is known, or missing, as a whole.

    The module is called once on two codes of zeros, to learn the shape and the kind of its target.
    """

    like: Tensor
    """A scalar of the module's device and floating type."""

    def __init__(self, latent: int, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder
        like = next(decoder.parameters(), torch.empty(0))
        self.register_buffer("like", like.new_zeros(()), persistent=False)

        output = blank_output(
            decoder, [latent], "likelihood", remedy="; give latent=, the width that it takes"
        )
        example = _one_event_a_code(output, batch_dims=1)
        self.shape = tuple(example.event_shape)
        if len(self.shape) == 1:
            self.dims = ("output",)
        else:
            self.dims = tuple(f"y_dim_{axis}" for axis in range(len(self.shape)))
        if isinstance(example, torch.distributions.Categorical):
            self.classes = example.param_shape[-1]
        self.support = _fixed_support(example)
        self.has_sampler = _has_sampler(base(example))

    def entries(self, z: Tensor) -> dist.TorchDistribution:
        return _one_event_a_code(self.decoder(z), batch_dims=z.ndim - 1)

    def targets(self, y: ArrayLike, rows: int) -> Tensor:
        if self.classes:
            return checks.labels(y, rows, self.classes)
        values = checks.tensor("y", y).to(self.like.dtype)
        if values.shape[:1] != (rows,) or values.numel() != rows * math.prod(self.shape):
            raise ValueError(
                f"y must have shape {[rows, *self.shape]}, as the likelihood has, not {list(values.shape)}"
            )
        values = values.reshape(rows, *self.shape)
        if self.support is not None and checks.reads_values(values):
            bad = ~self.support.check(values) & ~values.isnan()
            reason = f"the likelihood's support is {self.support}; NaN marks the unknown"
            checks.refuse(bad, values, "y", reason)
        return values

    def observe(self, z: Tensor, y: Tensor | None, temperatures: Tensor | None = None) -> Tensor:
        if y is None and not self.has_sampler:
            return pyro.sample("y", _NeverDrawn(self(z), True), infer={"dims": self.dims})
        return super().observe(z, y, temperatures)

    def known(self, y: Tensor) -> Tensor:
        return y >= 0 if self.classes else ~_any_in_row(y.isnan())

    def filled(self, y: Tensor, known: Tensor) -> Tensor:
        """Put the first known target in each missing row, since 0 may lie outside the support."""
        first = y.index_select(0, known.int().argmax()[None])
        valid = first.clamp(min=0) if self.classes else first.nan_to_num(1)
        return y.where(known.view(-1, *[1] * len(self.shape)), valid)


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
        likelihood = OwnLikelihood(latent, own)
        if multilabel or outputs != 1 or num_classes not in (None, likelihood.classes):
            raise ValueError(
                "your likelihood sets the kind of target, so leave num_classes, multilabel and outputs out"
            )
        return likelihood
    if num_classes is None:
        if multilabel:
            raise ValueError("multilabel=True needs num_classes, the number of labels")
        return GaussianLikelihood(latent, checks.count("outputs", outputs), varying)
    if outputs != 1:
        raise ValueError("outputs is for regression, so it needs num_classes=None")
    if multilabel:
        return MultiLabelLikelihood(latent, checks.count("num_classes", num_classes))
    return CategoricalLikelihood(latent, checks.count("num_classes", num_classes, least=2))


class _MeanAndScale(nn.Linear):
    """A linear map whose second half, the raw standard deviations, starts the same for every code.

    A random start gives some rows a tiny standard deviation, and their huge gradient stalls Adam for long.
    """

    def reset_parameters(self) -> None:
        super().reset_parameters()
        half = self.out_features // 2
        nn.init.zeros_(self.weight[half:])
        nn.init.constant_(self.bias[half:], INITIAL_RAW_SCALE)


class _MeanAndOneScale(nn.Linear):
    """A linear map to the means, followed by one raw standard deviation for all codes."""

    def __init__(self, latent: int, outputs: int) -> None:
        super().__init__(latent, outputs)
        self.raw_scale = nn.Parameter(torch.full([outputs], INITIAL_RAW_SCALE))

    def forward(self, z: Tensor) -> Tensor:
        return torch.cat(torch.broadcast_tensors(super().forward(z), self.raw_scale), -1)


class _NeverDrawn(dist.MaskedDistribution):
    """A distribution that has only a density and a mean. Its draws are NaN, the mark of a missing target."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.mean.new_full(self.shape(torch.Size(sample_shape)), math.nan)


def _has_sampler(distribution: Distribution) -> bool:
    kind = type(distribution)
    return kind.sample is not Distribution.sample or kind.rsample is not Distribution.rsample


def _any_in_row(flags: Tensor) -> Tensor:
    return flags if flags.ndim == 1 else flags.flatten(1).any(-1)


def _one_event_a_code(output: object, batch_dims: int) -> dist.TorchDistribution:
    """Return a user's distribution with every axis after those of the codes as part of its event."""
    distribution = pyro_distribution(output, "likelihood")
    return distribution.to_event(max(0, len(distribution.batch_shape) - batch_dims))


def _fixed_support(distribution: dist.TorchDistribution) -> Constraint | None:
    """Return the support of each entry, if it is the same whatever the distribution's parameters."""
    support = getattr(type(base(distribution)), "support", None)
    if isinstance(support, Constraint) and not is_dependent(support) and not support.event_dim:
        return support
    return None


def _matrix(y: ArrayLike, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    values = checks.tensor("y", y)
    if values.shape != (rows, columns):
        raise ValueError(f"y must have shape [{rows}, {columns}], not {list(values.shape)}")
    return values.to(dtype)
