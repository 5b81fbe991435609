r"""Deep Variational Information Bottleneck (Alemi, Fischer, Dillon and Murphy, 2017).

The bottleneck minimises :math:`-I(Z;Y) + \beta I(X;Z)`. For any decoder p and prior r,

.. math:: I(Z;Y) \ge H(Y) + E \log p(y \mid z), \qquad I(X;Z) \le E_x KL(q(z \mid x) \| r(z)),

so up to the constant H(Y) the objective is at most :math:`-E \log p(y \mid z) + \beta E_x KL`:
the site ``y`` gives the distortion and the site ``z`` the rate.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import code_law, shared_draws
from pyro_ib.guides.encoders import GaussianEncoder, as_law, default_body, probe_inputs
from pyro_ib.guides.vib import VIBGuide
from pyro_ib.inputs import Inputs, rows_in
from pyro_ib.methods.coded import CodedRows
from pyro_ib.models.likelihoods import GaussianLikelihood, chosen_likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.models.vib import VIBModel, sees_target
from pyro_ib.recipe import Recipe

HIDDEN = (256, 256)
LABEL_KEYS = ("y", "label", "labels")


class VIB(CodedRows):
    """A Gaussian code that keeps what predicts ``y`` and pays for all it keeps of ``x``.

    ``model`` and ``guide`` take ``(x, y=None)``. An unlabelled row has class -1, or NaN targets.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
            For an encoder of yours that takes only dicts, the number of features that it returns.
        num_classes: The number of classes or labels; ``None`` for regression.
        max_rate: A budget in nats per row. ``fit`` then finds the β that holds the rate to it.
        latent: The width of the code: by default the prior's or the encoder's, or else 32.
        hidden: The widths of the default encoder's dense layers.
        dropout: The chance of dropping each input of those layers in training.
        encoder: Your own module, which is never reset. It returns features, which get a Gaussian
            head, or ``(mean, deviation)``, or any distribution. It may take integers or dicts.
        prior: A module that returns r(z), or takes ``y`` and returns r(z | y). By default it is N(0, I).
        likelihood: Your own module from codes, [..., latent], to the distribution of ``y``.
        multilabel: Whether a row can have any number of the classes; ``y`` is then [rows, classes].
        outputs: The number of regression targets. ``y`` is [rows] for one, else [rows, outputs].
        standardize: Whether the first ``fit`` scales the features; by default, unless ``encoder`` is given.
    """

    model: VIBModel

    def __init__(
        self,
        in_features: int | Sequence[int],
        num_classes: int | None = None,
        *,
        max_rate: float | None = None,
        latent: int | None = None,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: nn.Module | None = None,
        multilabel: bool = False,
        outputs: int = 1,
        standardize: bool | None = None,
    ) -> None:
        arguments, shape = dict(locals()), checks.shape("in_features", in_features)
        standardize = encoder is None if standardize is None else standardize
        if encoder is not None:
            checks.unused("beside your own encoder", hidden=hidden != HIDDEN, dropout=bool(dropout))
        body = default_body(shape, hidden, dropout) if encoder is None else encoder
        output, tokens = probe_inputs(body, shape)
        example = torch.zeros(2, num_classes or outputs) if multilabel or outputs != 1 else torch.zeros(2)
        latent = _latent_width(
            latent, prior, output, example if multilabel or not num_classes else example.long()
        )
        if isinstance(output, Tensor):
            body = GaussianEncoder(body, output[0].numel(), latent)
        decoder = chosen_likelihood(latent, num_classes, multilabel, outputs, likelihood)
        # A Gaussian likelihood gains without limit by memorising its targets, so it needs the larger β.
        beta = None if max_rate is not None else 0.1 if isinstance(decoder, GaussianLikelihood) else 0.01
        super().__init__(
            VIBModel(NormalPrior(latent) if prior is None else prior, decoder, latent),
            VIBGuide(body, shape, tokens and not standardize, encoder is not None and not standardize),
            Recipe(beta, 2e-3, epochs=(20, 100), particles=4, average=0.05),
            max_rate=max_rate,
        )
        self._built_from(arguments, latent=latent, standardize=standardize)

    def prepare(self, data: Any) -> Inputs:
        """Check ``x`` or ``(x, y)``. A dict may hold its own targets, as "y", "label" or "labels"."""
        parts = list(data) if isinstance(data, tuple | list) else [data]
        if len(parts) not in (1, 2):
            raise ValueError(f"VIB takes its data as (x, y), not {len(parts)} arrays")
        x, y = [*parts, None][:2]
        if isinstance(x, Mapping) and y is None:
            y = next((x[key] for key in LABEL_KEYS if key in x), None)
            x = {key: part for key, part in x.items() if key not in LABEL_KEYS}
            x = x["x"] if list(x) == ["x"] else x
        rows = self.guide.rows(x)
        return rows, None if y is None else self.model.targets(y, rows_in(rows))

    def labelled(self, *inputs: Any) -> Tensor | int:
        return 0 if inputs[1] is None else self.model.likelihood.labelled(inputs[1]).sum()

    def adapt(self, x: Any, y: Tensor) -> None:
        if self._arguments["standardize"]:
            self.guide.standardize.adapt(x)
        self.model.likelihood.adapt(y)

    def scores(self, x: Any, y: Tensor) -> dict[str, Tensor]:
        if not self.model.likelihood.classes:
            return {}
        chances = self.model.likelihood(shared_draws(self.guide.posterior(x), 8, 0)).probs.mean(0)
        return {"accuracy": (chances.argmax(-1) == y).sum() / (y >= 0).sum().clamp(min=1)}


def _latent_width(latent: int | None, prior: nn.Module | None, encoder_output: Any, y: Tensor) -> int:
    widths = {} if latent is None else {"latent": checks.count("latent", latent)}
    if prior is not None:
        if not isinstance(prior, nn.Module):
            raise TypeError(
                f"prior must be a module such as MixturePrior(latent), not {type(prior).__name__}"
            )
        if not sees_target(prior):
            widths["the prior"] = code_law(prior(), "prior").event_shape[0]
        elif latent is None:
            like = next(prior.parameters(), y)
            y = y.to(like.device, like.dtype if y.is_floating_point() else None)
            widths["the prior"] = code_law(prior(y), "prior").event_shape[0]
    if not isinstance(encoder_output, Tensor):
        widths["the encoder"] = as_law(encoder_output).event_shape[0]
    if len(set(widths.values())) > 1:
        raise ValueError("the code's width differs: " + ", ".join(f"{k} has {v}" for k, v in widths.items()))
    return next(iter(widths.values()), 32)
