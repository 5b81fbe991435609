"""What every discriminator under a rate budget does, whatever its encoder and its head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS, Draws
from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.guides.encoders import posterior_from
from pyro_ib.guides.vdb import NearPriorEncoder, VDBGuide
from pyro_ib.inference.beta import Constant, DualAscent
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.information.bounds import Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.methods.critic_checks import critic_finding
from pyro_ib.models.vdb import VDBModel
from pyro_ib.nn.mix import equal_mix, real_or_generated
from pyro_ib.nn.widths import blank_output
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, moved, rows_in, select, spaced
from pyro_ib.utils.modules import evaluated
from pyro_ib.utils.precision import as_float64
from pyro_ib.utils.sparse import is_sparse

LATENT = 8


class Discriminator(Pair):
    """The base of ``VDB``, of ``VGAN`` and of VAIRL's reward. Its objective is in ``models/vdb.py``.

    ``model`` and ``guide`` take ``(x, y=None)``, with y = 1 for a real row and 0 for a generated one.

    Attributes:
        dual: The policy that moves β.
    """

    model: VDBModel
    guide: VDBGuide

    def __init__(
        self,
        guide: VDBGuide,
        latent: int,
        head: nn.Module,
        max_rate: float | None,
        gradient_penalty: float,
        step_size: float | None,
    ) -> None:
        checks.unused("without a max_rate", step_size=max_rate is None and step_size is not None)
        penalty = checks.number("gradient_penalty", gradient_penalty)
        dual = (Constant(0.0) if max_rate is None else DualAscent(max_rate, step_size)).float()
        super().__init__(
            VDBModel(latent, head, penalty, self._logit_at_mean),
            guide,
            Recipe(dual, 2e-3, epochs=(5, 2000), steps=2000, batch_size=256, particles=4),
            max_rate=max_rate,
            vectorize=True,
            full_batch=False,
        )
        self.dual = dual

    @property
    def beta(self) -> dict[str, float]:
        """The current β, which ``loss`` and ``fit`` both move and ``save`` keeps."""
        return {"z": self.dual.value.item()}

    @beta.setter
    def beta(self, betas: Mapping[str, float]) -> None:
        if betas:
            self.dual.value.fill_(betas["z"])

    def loss(self, real: ArrayLike, generated: ArrayLike) -> Tensor:
        """Return the loss that trains the discriminator in a loop of your own.

        With gradients on, this also takes β's step. No gradient reaches whatever made the rows.

        Args:
            real: A batch of real rows.
            generated: A batch of generated rows, of any length.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair = ib.VDB(4)
            >>> loss = pair.loss(torch.randn(16, 4) + 1, torch.randn(8, 4))
            >>> loss.backward()
            >>> loss.shape
            torch.Size([])
        """
        return loss_terms(self, real, generated).loss

    def generator_loss(self, generated: ArrayLike) -> Tensor:
        """Return the loss that trains a generator to pass for real: the mean of −log D at the code's mean.

        No gradient reaches the discriminator.

        Args:
            generated: A batch of rows, still attached to the network that made them.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> generator = torch.nn.Linear(2, 4)
            >>> ib.VDB(4).generator_loss(generator(torch.randn(8, 2))).backward()
            >>> generator.weight.grad.shape
            torch.Size([4, 2])
        """
        rows = _loop_rows(self, generated, "generated")
        with _frozen(self.model, self.guide):
            return nn.functional.softplus(-self._logit_at_mean(rows)).mean()

    def reward(self, x: Any) -> Tensor:
        """Return a reward for each row, [rows], which is positive, and higher for rows that look real.

        It is −log(1 − D) at the code's mean, and has no gradient.

        Args:
            x: The rows to pay for.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> ib.VDB(4).reward(torch.randn(8, 4)).shape
            torch.Size([8])
        """
        rows = self.prepare(x)[0] if is_sparse(x) else _loop_rows(self, x, "x")
        batches = (
            select(rows, slice(start, start + BATCH_ROWS)) for start in range(0, len(rows), BATCH_ROWS)
        )
        with torch.no_grad(), _frozen(self.model, self.guide):
            logits = torch.cat([self._logit_at_mean(moved(batch, self.device)) for batch in batches])
        return nn.functional.softplus(logits)

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return the probabilities that each row is generated and that it is real, [rows, 2].

        Args:
            x: The rows to judge.
            draws: The number of codes drawn for each row, over which the probabilities are averaged.
            seed: The seed of those draws.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair, x = ib.VDB(4), torch.randn(64, 4)
            >>> history = ib.fit(pair, (x, x[:, 0] > 0), epochs=2, progress=False)
            >>> pair.predict(x).shape
            torch.Size([64, 2])
        """
        real = super().predict(x, draws, seed=seed)
        return torch.stack([1 - real, real], -1)

    def as_module(self, draws: int = 64, *, seed: int = 0) -> nn.Module:
        """Return the logarithm of ``predict``, [rows, 2], as a module through which gradients reach the rows.

        Args:
            draws: The number of codes drawn for each row.
            seed: The seed of those draws, which are the same at every call.
        """
        return Verdict(self, checks.count("draws", draws), seed)

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = 64,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Measure how much the code keeps of a row, I(X;Z), and of whether it is real, I(Z;Y).

        Both are under an equal mix of real and generated rows. The bound on the second is also a lower
        bound on the Jensen-Shannon divergence between the two.

        Args:
            x: Real and generated rows together.
            y: 1 for a real row and 0 for a generated one. Without it, only the rate is measured.
            draws: The number of codes drawn for each row.
            entropy: It has no effect, since an equal mix has the entropy log 2.
            seed: The seed of the draws.
            groups: A label for each row. Standard errors then count groups, and not rows.
            ordered: Whether the rows are in time order, so that standard errors count blocks of them. By
                default, it is whether they depend on their neighbours.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair, x = ib.VDB(4), torch.randn(64, 4)
            >>> history = ib.fit(pair, (x, x[:, 0] > 0), epochs=2, progress=False)
            >>> pair.bounds(x, x[:, 0] > 0).rate.value > 0
            True
        """
        checks.unused("on a discriminator, whose H(Y) is log 2", entropy=entropy is not None)
        inputs = self.inputs_for(x, y)
        if inputs[1] is None:
            return super().bounds(inputs, draws=draws, seed=seed, groups=groups, ordered=ordered)
        _require_both_kinds(inputs[1])
        measured = Measured(self, inputs, checks.count("draws", draws), seed, groups=groups, ordered=ordered)
        assert measured.rate is not None
        is_real = measured.y == 1
        rate, rate_error = _equally_mixed(measured.rate, is_real, measured.units)
        log_likelihood, error = _equally_mixed(measured.fits.mean(0), is_real, measured.units)
        bounds = Bounds(
            Figure("I(X;Z)", rate, "upper bound", rate_error),
            Figure("I(Z;Y)", math.log(2) + log_likelihood, "lower bound", error, math.log(2)),
        )
        if measured.in_sample:
            bounds = bounds.as_in_sample()
        if measured.code is None:
            return bounds
        real, generated = is_real.nonzero()[:, 0], (~is_real).nonzero()[:, 0]
        each = min(len(real), len(generated))
        mix = torch.cat([spaced(real, each), spaced(generated, each)])
        loc, scale = measured.code
        return bracketed(bounds, loc[mix], scale[mix], seed, units=measured.units[mix])

    def _logit_at_mean(self, x: Tensor) -> Tensor:
        """Return the log-odds that each row is real, at the mean of its code."""
        with pyro.validation_enabled(False):
            return self.model.head(self.guide.posterior(x).mean, x)

    # Hooks of ``Pair``.

    def prepare(self, data: Any) -> Inputs:
        """Check rows ``x``, or ``(x, y)`` with y = 1 for a real row and 0 for a generated one."""
        parts = tuple(data) if isinstance(data, tuple | list) else (data,)
        if len(parts) not in (1, 2):
            raise ValueError(f"a discriminator takes its data as (x, y), not {len(parts)} arrays")
        x, y = parts if len(parts) == 2 else (parts[0], None)
        rows = checks.sparse_features(x, self.guide.shape, self.dtype) if is_sparse(x) else self.guide.rows(x)
        device = rows.device if isinstance(rows, Tensor) else "cpu"
        return rows, real_or_generated(y, len(rows), torch.empty(0, dtype=self.dtype, device=device))

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        _require_both_kinds(sample[1])

    def adapt(self, *sample: Any, **unused: Any) -> None:
        if self.arguments["encoder"] is None:
            self.guide.standardize.adapt(sample[0])

    def findings(self, *inputs: Any, **unused: Any) -> Iterator[Finding]:
        if inputs[1] is None:
            return
        relevance = self.bounds(inputs).relevance
        assert relevance is not None
        advice = "Against a generator that is the goal. Otherwise raise max_rate, and check the labels."
        yield critic_finding(2 * relevance.value, self.beta, advice)


class Verdict(nn.Module):
    """The log-probabilities that each row is generated and that it is real, over ``predict``'s draws."""

    def __init__(self, pair: Discriminator, draws: int, seed: int) -> None:
        super().__init__()
        self.pair = pair
        self.draws = draws
        self.seed = seed
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        inputs = self.pair.checked(x)
        passes = Draws(self.pair, inputs, self.draws, self.seed, batch_size=rows_in(inputs), shared=True)
        with self.pair.evaluating(self.seed, gradients=torch.is_grad_enabled()):
            logits = torch.cat([_logits(run).values for run in passes])
        log_probabilities = nn.functional.logsigmoid(torch.stack([-logits, logits], -1))
        return log_probabilities.logsumexp(0) - math.log(self.draws)


def gaussian_guide(body: nn.Module, shape: Sequence[int], latent: int) -> tuple[VDBGuide, int]:
    """Return a guide and its code's width. A body that returns features gets a Gaussian head."""
    latent = checks.count("latent", latent)
    output = blank_output(body, shape)
    if isinstance(output, Tensor):
        return VDBGuide(NearPriorEncoder(body, output[0].numel(), latent), shape), latent
    width = posterior_from(output).event_shape[0]
    checks.unused("beside an encoder that returns a distribution", latent=latent not in (LATENT, width))
    return VDBGuide(body, shape), width


def loss_terms(pair: Discriminator, real: ArrayLike, generated: ArrayLike) -> Terms:
    """Return the parts of ``pair.loss``. With gradients on, β takes its step."""
    elbo = BetaELBO(pair.dual, max_plate_nesting=1)
    x, y = labelled_batch(pair, real, generated)
    with pyro.validation_enabled(False):
        terms = elbo.terms(pair.model, pair.guide, x, y)
    if torch.is_grad_enabled():
        elbo.advance(terms)
    return terms


def labelled_batch(pair: Discriminator, real: ArrayLike, generated: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return both kinds of row as one ``(x, y)``, detached from whatever made them."""
    real = _loop_rows(pair, real, "real")
    generated = _loop_rows(pair, generated, "generated")
    y = torch.cat([pair.like.new_ones(len(real)), pair.like.new_zeros(len(generated))])
    return torch.cat([real, generated]).detach(), y


def _loop_rows(pair: Discriminator, value: Any, name: str) -> Tensor:
    """Check rows in a user's loop. Their values are read only where that costs no wait for a device."""
    rows = checks.tensor(name, value)
    with pyro.validation_enabled(rows.is_cpu and pyro.infer.is_validation_enabled()):
        return moved(pair.guide.standardize.rows(rows, pair.guide.shape, name), pair.device)


@contextmanager
def _frozen(*modules: nn.Module) -> Iterator[None]:
    """Keep gradients from the modules' weights, and their running statistics as they are."""
    learning = [each for module in modules for each in module.parameters() if each.requires_grad]
    for parameter in learning:
        parameter.requires_grad_(False)
    try:
        with evaluated(*modules):
            yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)


def _logits(run: Pass) -> Variable:
    site = run.require_target()
    return run.variable("", site, site["fn"].logits)


def _require_both_kinds(y: Tensor | None) -> None:
    if y is None or len(y.unique()) < 2:
        raise ValueError("a discriminator needs (x, y) with real rows, y = 1, and generated rows, y = 0")


def _equally_mixed(values: Tensor, is_real: Tensor, units: Tensor) -> tuple[float, float]:
    """Return the mean over an equal mix of real and generated rows, and its standard error."""
    values = as_float64(values)
    real, generated = values[is_real].mean(), values[~is_real].mean()
    residuals = values - real.where(is_real, generated)
    _, error = mean_and_error(residuals * equal_mix(is_real.to(values)), units)
    return (real + generated).item() / 2, error
