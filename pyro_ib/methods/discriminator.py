"""What every discriminator under a rate budget does, whatever its encoder and its head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import Bernoulli, TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import shared_draws
from pyro_ib.guides.vdb import VDBGuide
from pyro_ib.inference.beta import Constant, DualAscent
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.information.bounds import Bounds, Figure, divergence, mean_and_error
from pyro_ib.methods.budget import Budgeted
from pyro_ib.models.vdb import VDBModel
from pyro_ib.nn.mix import sources
from pyro_ib.pair import CHAINS, Inputs, Recipe, Variable

BATCH_ROWS = 512


class Discriminator(Budgeted):
    """``model`` and ``guide`` take ``(x, y=None)``, with y = 1 for a real row and 0 for a generated one."""

    model: VDBModel
    guide: VDBGuide

    def _assemble(self, shape: Sequence[int], encoder: nn.Module, latent: int, head: nn.Module) -> None:
        max_rate, step_size = self._arguments["max_rate"], self._arguments["step_size"]
        penalty = checks.number("gradient_penalty", self._arguments["gradient_penalty"])
        self.guide = VDBGuide(encoder, shape)
        self.model = VDBModel(latent, head, penalty, self._logits)
        self.dual = (Constant(0.0) if max_rate is None else DualAscent(max_rate, step_size)).float()
        self._as_built = self._fingerprint()

    @property
    def beta(self) -> dict[str, float]:
        """The current β, which ``loss`` and ``fit`` both move and ``save`` keeps."""
        return {"z": self.dual.value.item()}

    @beta.setter
    def beta(self, betas: Mapping[str, float]) -> None:
        if betas:
            self.dual.value.fill_(betas["z"])

    def loss(self, real: Any, generated: Any) -> Tensor:
        """Return the discriminator's loss. With gradients on, this also takes β's step.

        No gradient reaches whatever made the rows.
        """
        return self._terms(real, generated).loss

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return the probabilities of generated and of real, [rows, 2], averaged over draws of the code."""
        draws = checks.count("draws", draws)
        with self._evaluating(seed):
            real = torch.cat(
                [
                    self.model.head(shared_draws(law, draws, seed), rows).sigmoid().mean(0)
                    for rows, law in self._posteriors(x)
                ]
            )
        return torch.stack([1 - real, real], -1)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x), with batch shape [rows] and event shape [latent]."""
        rows = self._checked(x)[0]
        with self._evaluating():
            return self.guide.posterior(rows)

    def encode(self, x: Any) -> Tensor:
        """Return the posterior means, [rows, latent]."""
        with self._evaluating():
            return torch.cat([law.mean for _, law in self._posteriors(x)])

    def bounds(self, x: Any, y: Any, draws: int = 64, *, seed: int = 0) -> Bounds:
        """Return bounds on I(X;Z) and I(Z;Y) under an equal mix of real and generated rows.

        The second is also a lower bound on the Jensen-Shannon divergence between the two.
        """
        x, y = self._checked(x, y)
        self._labelled(x, y)
        with self._evaluating(seed):
            parts = [
                (rate, fit.mean(0))
                for _, _, rate, fit in self._draws(x, y, checks.count("draws", draws), BATCH_ROWS)
            ]
        (rate, rate_error), (fit, error) = (
            _mixed(torch.cat(part).cpu(), y.cpu()) for part in zip(*parts, strict=True)
        )
        return Bounds(
            Figure("I(X;Z)", rate, "upper bound", rate_error),
            Figure("I(Z;Y)", math.log(2) + fit, "lower bound", error, math.log(2)),
        )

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
            return checks.features(rows, self.guide.shape, self._dtype, name).to(self._device)

    def _logits(self, x: Tensor) -> Tensor:
        """Return the log-odds that each row is real, at the mean of its code."""
        with pyro.validation_enabled(False):
            return self.model.head(self.guide.posterior(x).mean, x)

    def _posteriors(self, x: Any, size: int = BATCH_ROWS) -> Iterator[tuple[Tensor, TorchDistribution]]:
        for rows in self._checked(x)[0].split(size):
            yield rows.to(self._device), self.guide.posterior(rows)

    def _draws(self, x: Tensor, y: Tensor | None, draws: int, size: int) -> Iterator[tuple[Any, ...]]:
        """Yield each batch's codes, the law of its ``y``, its rates and its log-likelihoods."""
        for index, (rows, posterior) in enumerate(self._posteriors(x, size)):
            z = posterior.sample((draws,))
            law = Bernoulli(logits=self.model.head(z, rows))
            fit = None if y is None else law.log_prob(y[index * size : (index + 1) * size].to(z))
            yield z, law, divergence(posterior, self.model.prior(), z).reshape(-1, len(rows)).mean(0), fit

    def _checked(self, x: Any, y: Any = None) -> Inputs:
        with pyro.validation_enabled(True):
            rows = checks.features(x, self.guide.shape, self._dtype)
            return rows, None if y is None else sources(y, len(rows)).to(rows.dtype)

    def _inputs(self, data: Any) -> Inputs:
        parts = data if isinstance(data, tuple | list) else (data,)
        if len(parts) not in (1, 2):
            raise ValueError(f"a discriminator takes its data as (x, y), not {len(parts)} arrays")
        return self._checked(*parts)

    def _labelled(self, *inputs: Any) -> int:
        if inputs[1] is None or len(inputs[1].unique()) < 2:
            raise ValueError("a discriminator needs (x, y) with real rows, y = 1, and generated rows, y = 0")
        return len(inputs[1])

    def _recipe(self) -> Recipe:
        return Recipe(self.dual, 2e-3, epochs=(5, 2000), steps=2000, batch_size=256, particles=4)

    def _variables(self, inputs: Inputs, draws: int, batch_size: int) -> Iterator[Variable]:
        x, y = inputs
        batches = x.to(self._device).split(batch_size)
        for rows, (z, law, rate, fit) in zip(batches, self._draws(x, y, draws, batch_size), strict=True):
            prior = self.model.prior()
            blind = prior.sample(z.shape[:2])
            for group, codes in (("posterior", z), ("prior", blind)):
                yield Variable(group, "z", ("draw", "row", "latent"), codes, "row")
            guesses = Bernoulli(logits=self.model.head(blind, rows)).sample()
            yield Variable("prior_predictive", "y", ("draw", "row"), guesses, "row")
            yield Variable(CHAINS, "probability", ("draw", "row"), law.probs, "row")
            log_ratio = self.guide.posterior(rows).log_prob(z) - prior.log_prob(z)
            yield Variable(CHAINS, "rate", ("draw", "row"), log_ratio, "row")
            yield Variable("posterior_predictive", "y", ("draw", "row"), law.sample(), "row")
            yield Variable("constant_data", "rate", ("row",), rate, "row")
            if y is not None:
                yield Variable("log_likelihood", "y", ("draw", "row"), fit.double(), "row")
        if y is not None:
            yield Variable("observed_data", "y", ("row",), y, "row")


def _mixed(values: Tensor, y: Tensor) -> tuple[float, float]:
    (real, first), (generated, second) = (mean_and_error(values[y == kind]) for kind in (1, 0))
    return (real + generated) / 2, math.hypot(first, second) / 2
