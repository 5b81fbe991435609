r"""Deep Variational Information Bottleneck (Alemi, Fischer, Dillon and Murphy, 2017).

The bottleneck minimises :math:`-I(Z;Y) + \beta I(X;Z)`. For any decoder p and prior r,

.. math:: I(Z;Y) \ge H(Y) + E \log p(y \mid z), \qquad I(X;Z) \le E_x KL(q(z \mid x) \| r(z)),

so up to the constant H(Y) the objective is at most :math:`-E \log p(y \mid z) + \beta E_x KL`:
the site ``y`` gives the distortion and the site ``z`` the rate.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import code_law, shared_draws
from pyro_ib.guides.encoders import GaussianEncoder, as_law, probe
from pyro_ib.guides.vib import VIBGuide
from pyro_ib.information.bounds import Bounds, Figure, divergence, mean_and_error, relevance
from pyro_ib.methods.budget import Budgeted
from pyro_ib.models.likelihoods import (
    CategoricalLikelihood,
    GaussianLikelihood,
    Likelihood,
    MultiLabelLikelihood,
)
from pyro_ib.models.priors import NormalPrior
from pyro_ib.models.vib import VIBModel
from pyro_ib.nn.networks import convnet, mlp
from pyro_ib.pair import CHAINS, Inputs, Recipe, Variable

BATCH_ROWS = 512


class VIB(Budgeted):
    """A Gaussian code that keeps what predicts ``y`` and pays for all it keeps of ``x``.

    ``model`` and ``guide`` take ``(x, y=None)``. An unlabelled row has class -1, or NaN targets.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
        num_classes: The number of classes or labels; ``None`` for regression.
        max_rate: A budget in nats per row. ``fit`` then finds the β that holds the rate to it.
        latent: The width of the code: by default the prior's or the encoder's, or else 32.
        hidden: The widths of the default encoder's dense layers.
        dropout: The chance of dropping each input of those layers in training.
        encoder: Your own module, which is never reset. It returns features, which get a Gaussian
            head, or ``(mean, deviation)``, or a distribution.
        prior: A module that returns r(z); by default the standard Normal.
        multilabel: Whether a row can have any number of the classes; ``y`` is then [rows, classes].
        outputs: The number of regression targets. ``y`` is [rows] for one, else [rows, outputs].
        standardize: Whether the first ``fit`` scales the features; by default, unless ``encoder`` is given.
    """

    model: VIBModel
    guide: VIBGuide

    def __init__(
        self,
        in_features: int | Sequence[int],
        num_classes: int | None = None,
        *,
        max_rate: float | None = None,
        latent: int | None = None,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        multilabel: bool = False,
        outputs: int = 1,
        standardize: bool | None = None,
    ) -> None:
        super().__init__(locals())
        shape = checks.shape("in_features", in_features)
        self._budget()
        body = _default_body(shape, hidden, dropout) if encoder is None else encoder
        output = probe(body, shape)
        latent = _latent_width(latent, prior, output)
        if isinstance(output, Tensor):
            body = GaussianEncoder(body, output[0].numel(), latent)
        likelihood = _likelihood(latent, num_classes, multilabel, outputs)
        self.guide = VIBGuide(body, shape)
        self.model = VIBModel(NormalPrior(latent) if prior is None else prior, likelihood)
        self._arguments.update(
            latent=latent, standardize=encoder is None if standardize is None else standardize
        )
        self._as_built = self._fingerprint()

    def posterior(self, x: Any) -> TorchDistribution:
        """Return q(z | x), with batch shape [rows] and event shape [latent]."""
        rows = self._checked(x)[0]
        with self._evaluating():
            return self.guide.posterior(rows)

    def encode(self, x: Any) -> Tensor:
        """Return the posterior means, [rows, latent]."""
        rows = self._checked(x)[0]
        with self._evaluating():
            return torch.cat([self.guide.posterior(batch).mean for batch in rows.split(BATCH_ROWS)])

    def predict(self, x: Any, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Return probabilities [rows, classes], or predictive means, averaged over draws of the code."""
        rows, draws = self._checked(x)[0], checks.count("draws", draws)
        with self._evaluating(seed):
            return torch.cat([self._predict(batch, draws, seed) for batch in rows.split(BATCH_ROWS)])

    def bounds(
        self, x: Any, y: Any = None, draws: int = 64, *, entropy: float | None = None, seed: int = 0
    ) -> Bounds:
        """Return an upper bound on I(X;Z) and, given ``y``, a lower bound on I(Z;Y).

        They hold for new data only if these rows were not trained on.

        Args:
            entropy: H(Y) in nats, if you know it. Without it, regression gives an estimate, which
                is a lower bound only when Y is Gaussian.
        """
        rows, targets = self._checked(x, y)
        draws, likelihood = checks.count("draws", draws), self.model.likelihood
        rates, fits = [], []
        with self._evaluating(seed):
            for _, z, rate, batch_targets in self._draws(rows, targets, draws, BATCH_ROWS):
                rates.append(rate)
                if batch_targets is not None:
                    fits.append(self._log_likelihood(z, batch_targets).mean(0))
        value, error = mean_and_error(torch.cat(rates))
        rate_bound = Figure("I(X;Z)", value, "upper bound", error)
        if targets is None:
            return Bounds(rate_bound, None)
        complete = likelihood.known(targets).reshape(len(targets), -1).all(-1).cpu()
        if not complete.any():
            raise ValueError("y has no fully labelled row; leave it out to get the rate alone")
        surprise, errs_low = likelihood.entropy(targets.cpu()[complete])
        return Bounds(rate_bound, relevance(torch.cat(fits).cpu()[complete], surprise, errs_low, entropy))

    def _predict(self, x: Tensor, draws: int, seed: int) -> Tensor:
        return self.model.likelihood.mean(shared_draws(self.guide.posterior(x), draws, seed)).mean(0)

    def _draws(
        self, x: Tensor, y: Tensor | None, draws: int, batch_size: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Yield each batch's row numbers, codes [draws, rows, latent], rates and targets."""
        prior = code_law(self.model.prior(), "prior")
        for rows in torch.arange(len(x)).split(batch_size):
            posterior = self.guide.posterior(x[rows])
            z = posterior.sample((draws,))
            rate = divergence(posterior, prior, z).reshape(-1, len(rows)).mean(0)
            yield rows, z, rate, None if y is None else y[rows].to(z.device)

    def _log_likelihood(self, z: Tensor, y: Tensor) -> Tensor:
        known = self.model.likelihood.known(y)
        return self.model.likelihood(z, known).log_prob(y.where(known, 0))

    def _checked(self, x: Any, y: Any = None) -> Inputs:
        with pyro.validation_enabled(True):
            rows = checks.features(x, self.guide.shape, self._dtype)
            return rows, None if y is None else self.model.likelihood.targets(y, len(rows))

    def _inputs(self, data: Any) -> Inputs:
        if not isinstance(data, tuple | list):
            return self._checked(data)
        if len(data) not in (1, 2):
            raise ValueError(f"VIB takes its data as (x, y), not {len(data)} arrays")
        return self._checked(*data)

    def _labelled(self, *inputs: Any) -> int:
        return 0 if inputs[1] is None else int(self._observed(*inputs))

    def _observed(self, *inputs: Any) -> Tensor:
        return self.model.likelihood.labelled(inputs[1]).sum()

    def _recipe(self) -> Recipe:
        # A Gaussian likelihood gains without limit by memorising its targets, so it needs the larger β.
        beta = 0.1 if isinstance(self.model.likelihood, GaussianLikelihood) else 0.01
        return Recipe(
            beta=self._budget() or beta,
            learning_rate=2e-3,
            epochs=(20, 100),
            steps=3000,
            batch_size=128,
            particles=4,
            average=0.05,
            drops_inputs=any(isinstance(each, nn.Dropout) and each.p > 0 for each in self.modules()),
        )

    def _adapt(self, *inputs: Any) -> None:
        x, y = inputs
        if self._arguments["standardize"]:
            self.guide.standardize.adapt(x)
        self.model.likelihood.adapt(y)

    def _scores(self, *inputs: Any) -> dict[str, Tensor]:
        x, y = inputs
        if not isinstance(self.model.likelihood, CategoricalLikelihood):
            return {}
        right = self._predict(x, 8, 0).argmax(-1) == y
        return {"accuracy": right.sum() / (y >= 0).sum().clamp(min=1)}

    def _variables(self, inputs: Inputs, draws: int, batch_size: int) -> Iterator[Variable]:
        likelihood, prior = self.model.likelihood, code_law(self.model.prior(), "prior")
        code_dims, target_dims = ("draw", "row", "latent"), ("draw", "row", *likelihood.dims)
        for rows, z, rate, y in self._draws(inputs[0], inputs[1], draws, batch_size):
            log_ratio = self.guide.posterior(inputs[0][rows]).log_prob(z) - prior.log_prob(z)
            yield Variable("posterior", "z", code_dims, z, "row")
            blind = prior.expand(z.shape[:2]).sample()
            yield Variable("prior", "z", code_dims, blind, "row")
            yield Variable("prior_predictive", "y", target_dims, likelihood(blind).sample(), "row")
            yield Variable(CHAINS, "rate", ("draw", "row"), log_ratio, "row")
            if isinstance(likelihood, GaussianLikelihood):
                yield Variable(CHAINS, "mean", target_dims, likelihood.mean(z), "row")
            else:
                dims = ("draw", "row", *(likelihood.dims or ["class"]))
                yield Variable(CHAINS, "probability", dims, likelihood.mean(z), "row")
            yield Variable("posterior_predictive", "y", target_dims, likelihood(z).sample(), "row")
            yield Variable("constant_data", "rate", ("row",), rate, "row")
            if y is not None and (labelled := likelihood.labelled(y)).any():
                fit = self._log_likelihood(z, y)[:, labelled].double()
                yield Variable("log_likelihood", "y", ("draw", "row"), fit, "row")
                yield Variable("observed_data", "y", target_dims[1:], y[labelled], "row")
                for group in ("log_likelihood", "observed_data"):
                    yield Variable(group, "row", ("row",), rows[labelled.cpu()], "row")


def _default_body(shape: Sequence[int], hidden: Sequence[int], dropout: float) -> nn.Module:
    widths, dropout = checks.layer_widths(shape, hidden), checks.number("dropout", dropout, below=1)
    return mlp(shape[0], widths, dropout) if len(shape) == 1 else convnet(shape, widths, dropout)


def _latent_width(latent: int | None, prior: nn.Module | None, encoder_output: Any) -> int:
    widths = {} if latent is None else {"latent": checks.count("latent", latent)}
    if prior is not None:
        if not isinstance(prior, nn.Module):
            raise TypeError(
                f"prior must be a module such as MixturePrior(latent), not {type(prior).__name__}"
            )
        widths["the prior"] = code_law(prior(), "prior").event_shape[0]
    if not isinstance(encoder_output, Tensor):
        widths["the encoder"] = as_law(encoder_output).event_shape[0]
    if len(set(widths.values())) > 1:
        raise ValueError("the code's width differs: " + ", ".join(f"{k} has {v}" for k, v in widths.items()))
    return next(iter(widths.values()), 32)


def _likelihood(latent: int, num_classes: int | None, multilabel: bool, outputs: int) -> Likelihood:
    if num_classes is None:
        if multilabel:
            raise ValueError("multilabel=True needs num_classes, the number of labels")
        return GaussianLikelihood(latent, checks.count("outputs", outputs))
    if outputs != 1:
        raise ValueError("outputs is for regression, so it needs num_classes=None")
    if multilabel:
        return MultiLabelLikelihood(latent, checks.count("num_classes", num_classes))
    return CategoricalLikelihood(latent, checks.count("num_classes", num_classes, least=2))
