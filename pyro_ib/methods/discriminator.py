"""What every discriminator under a rate budget does, whatever its encoder and its head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.recipe import Recipe
from pyro_ib.guides.vdb import VDBGuide
from pyro_ib.inference.beta import Constant, DualAscent
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.information.bounds import Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.methods.coded import CodedRows
from pyro_ib.models.critics import critic_finding
from pyro_ib.models.vdb import VDBModel
from pyro_ib.nn.mix import sources
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, spaced


class Discriminator(CodedRows):
    """``model`` and ``guide`` take ``(x, y=None)``, with y = 1 for a real row and 0 for a generated one."""

    model: VDBModel
    guide: VDBGuide

    def __init__(
        self,
        arguments: Mapping[str, Any],
        shape: Sequence[int],
        encoder: nn.Module,
        latent: int,
        head: nn.Module,
        **ascent: float,
    ) -> None:
        max_rate, step_size = arguments["max_rate"], arguments["step_size"]
        checks.unused("without a max_rate", step_size=max_rate is None and step_size is not None)
        penalty = checks.number("gradient_penalty", arguments["gradient_penalty"])
        dual = (Constant(0.0) if max_rate is None else DualAscent(max_rate, step_size, **ascent)).float()
        recipe = Recipe(dual, 2e-3, epochs=(5, 2000), steps=2000, batch_size=256, particles=4)
        model = VDBModel(latent, head, penalty, self._logits)
        super().__init__(
            model, VDBGuide(encoder, shape), recipe, max_rate=max_rate, vectorize=True, full_batch=False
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

    def loss(self, real: Any, generated: Any) -> Tensor:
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
        return self._terms(real, generated).loss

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

    def bounds(  # type: ignore[override]
        self, x: Any, y: Any = None, draws: int = 64, *, seed: int = 0
    ) -> Bounds:
        """Measure how much the code keeps of a row, I(X;Z), and of whether it is real, I(Z;Y).

        Both are under an equal mix of real and generated rows. The bound on the second is also a lower
        bound on the Jensen-Shannon divergence between the two.

        Args:
            x: Real and generated rows together.
            y: 1 for a real row and 0 for a generated one. Without it, only the rate is measured.
            draws: The number of codes drawn for each row.
            seed: The seed of those draws.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> pair, x = ib.VDB(4), torch.randn(64, 4)
            >>> history = ib.fit(pair, (x, x[:, 0] > 0), epochs=2, progress=False)
            >>> pair.bounds(x, x[:, 0] > 0).rate.value > 0
            True
        """
        inputs = self.inputs_for(x, y)
        if inputs[1] is None:
            return super().bounds(inputs, draws=draws, seed=seed)
        _require_both(inputs[1])
        found: Any = Measured(self, inputs, checks.count("draws", draws), seed)
        (rate, rate_error), (fit, error) = (
            _mixed(part, found.y) for part in (found.rate, found.fits.mean(0))
        )
        bounds = Bounds(
            Figure("I(X;Z)", rate, "upper bound", rate_error),
            Figure("I(Z;Y)", math.log(2) + fit, "lower bound", error, math.log(2)),
        )
        if found.code is None:
            return bounds
        real, generated = ((found.y == side).nonzero()[:, 0] for side in (1, 0))
        even = torch.cat([spaced(each, min(len(real), len(generated))) for each in (real, generated)])
        return bracketed(bounds, found.code[0][even], found.code[1][even], seed)

    def _terms(self, real: Any, generated: Any) -> Terms:
        x, y = self._joined(real, generated)
        elbo = BetaELBO(self.dual, max_plate_nesting=1)
        with pyro.validation_enabled(False):
            terms = elbo.terms(self.model, self.guide, x, y)
        if torch.is_grad_enabled():
            elbo._advance(terms)
        return terms

    def _joined(self, real: Any, generated: Any) -> Inputs:
        real, generated = self._rows(real, "real"), self._rows(generated, "generated")
        y = torch.cat([real.new_ones(len(real)), real.new_zeros(len(generated))])
        return torch.cat([real, generated]).detach(), y

    def _rows(self, value: Any, name: str) -> Tensor:
        """Check rows in a user's loop. Their values are read only where that costs no wait for a device."""
        rows = checks.tensor(name, value)
        with pyro.validation_enabled(rows.is_cpu and pyro.infer.is_validation_enabled()):
            return checks.features(rows, self.guide.shape, self.dtype, name).to(self.device)

    def _logits(self, x: Tensor) -> Tensor:
        """Return the log-odds that each row is real, at the mean of its code."""
        with pyro.validation_enabled(False):
            return self.model.head(self.guide.posterior(x).mean, x)

    def prepare(self, data: Any) -> Inputs:
        """Return data as the arguments of model and guide, having checked it.

        Args:
            data: Rows ``x``, or ``(x, y)`` with y = 1 for a real row and 0 for a generated one.
        """
        parts = data if isinstance(data, tuple | list) else (data,)
        if len(parts) not in (1, 2):
            raise ValueError(f"a discriminator takes its data as (x, y), not {len(parts)} arrays")
        x, y = self.guide.rows(parts[0]), [*parts, None][1]
        return x, None if y is None else sources(y, len(x)).to(x.dtype)

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor | None) -> None:
        """Refuse data that lacks one kind of row. ``fit`` calls this before it trains.

        Args:
            recipe: The run's settings.
            x: A sample of the training rows.
            y: Their labels.
        """
        _require_both(y)

    def findings(self, x: Tensor, y: Tensor | None) -> Iterator[Finding]:
        """Tell ``diagnose`` whether the discriminator can tell the two kinds of row apart.

        Args:
            x: Real and generated rows.
            y: Their labels. Without them there is no finding.
        """
        if y is not None:
            advice = "Against a generator that is the goal. Otherwise raise max_rate, and check the labels."
            yield critic_finding(2 * self.bounds(x, y).relevance.value, self.beta, advice)  # type: ignore[union-attr]


def _require_both(y: Tensor | None) -> None:
    if y is None or len(y.unique()) < 2:
        raise ValueError("a discriminator needs (x, y) with real rows, y = 1, and generated rows, y = 0")


def _mixed(values: Tensor, y: Tensor) -> tuple[float, float]:
    (real, first), (generated, second) = (mean_and_error(values[y == kind]) for kind in (1, 0))
    return (real + generated) / 2, math.hypot(first, second) / 2
