r"""Deep Variational Information Bottleneck (Alemi, Fischer, Dillon and Murphy, 2017).

The bottleneck minimises :math:`-I(Z;Y) + \beta I(X;Z)`. For any decoder p and prior r,

.. math:: I(Z;Y) \ge H(Y) + E \log p(y \mid z), \qquad I(X;Z) \le E_x KL(q(z \mid x) \| r(z)),

so up to the constant H(Y) the objective is at most :math:`-E \log p(y \mid z) + \beta E_x KL`:
the site ``y`` gives the distortion and the site ``z`` the rate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.recipe import Recipe
from pyro_ib.distributions.codes import code_law
from pyro_ib.guides.encoders import GaussianEncoder, as_law, default_body, probe_inputs
from pyro_ib.guides.vib import ForgetfulGuide, VIBGuide
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.coded import SupervisedRows
from pyro_ib.models.likelihoods import GaussianLikelihood, chosen_likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.models.vib import ForgetfulModel, VIBModel, sees_target
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in

HIDDEN = (256, 256)
FORGETTING = 100.0


class VIB(SupervisedRows):
    """The Deep Variational Information Bottleneck, which predicts classes or numbers through a noisy code.

    An encoder maps each row ``x`` to a Gaussian code, and a decoder predicts ``y`` from a draw of it.
    Training charges β for each nat that the code keeps of ``x``, which is called its *rate*, so the code
    keeps what predicts ``y`` and drops the rest. Start here if you have labelled rows or images.

    ``model`` and ``guide`` take ``(x, y=None)``. An unlabelled row has class -1, or NaN targets.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder. For
            an encoder of yours that takes only dicts, the number of features that it returns.
        num_classes: The number of classes or labels; ``None`` for regression.
        max_rate: A budget for the rate, in nats per row. ``fit`` then finds the β that holds the rate to it.
        latent: The width of the code. By default it is that of your prior or encoder, or else 32, or 2 to 4
            with ``num_groups``.
        hidden: The widths of the default encoder's dense layers.
        dropout: The chance of dropping each input of those layers in training.
        encoder: Your own module in place of the default encoder. It returns features, which get a Gaussian
            head, or ``(mean, deviation)``, or any distribution. It may take integers or dicts. Its weights
            are never reset, so it may be pretrained.
        prior: A module that returns the code's prior r(z), such as ``MixturePrior``, or that takes ``y`` and
            returns r(z | y). By default the prior is the standard Normal.
        likelihood: Your own module from codes, [..., latent], to the distribution of ``y``, for targets such
            as counts.
        multilabel: Whether a row can have any number of the classes; ``y`` is then [rows, classes].
        outputs: The number of regression targets. ``y`` is [rows] for one, else [rows, outputs].
        standardize: Whether the first ``fit`` centres and scales the features. By default it does, unless
            ``encoder`` is given.
        num_groups: The number of groups, such as sites or batches, that the code is to forget. The data is
            then ``(x, y, group)``, with groups numbered from 0. ``predict`` and ``encode`` need no group.
        forgetting: With ``num_groups``, how many times dearer the code's dependence on the group is than
            anything else that it keeps.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.VIB(in_features=5, num_classes=2, latent=3)
        >>> history = ib.fit(pair, (x[:150], y[:150]), beta=0.01, epochs=5, progress=False)
        >>> pair.predict(x[150:]).shape, pair.encode(x[150:]).shape
        (torch.Size([50, 2]), torch.Size([50, 3]))
        >>> bounds = pair.bounds(x[150:], y[150:])
        >>> bounds.rate.quantity, bounds.rate.kind, bounds.rate.unit
        ('I(X;Z)', 'upper bound', 'nats per row')
    """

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
        num_groups: int | None = None,
        forgetting: float = FORGETTING,
    ) -> None:
        arguments, shape = dict(locals()), checks.shape("in_features", in_features)
        standardize = encoder is None if standardize is None else standardize
        if encoder is not None:
            checks.unused("beside your own encoder", hidden=hidden != HIDDEN, dropout=bool(dropout))
        body = default_body(shape, hidden, dropout) if encoder is None else encoder
        output, tokens = probe_inputs(body, shape)
        example = torch.zeros(2, num_classes or outputs) if multilabel or outputs != 1 else torch.zeros(2)
        example = example if multilabel or not num_classes else example.long()
        # Every spare dimension is a place for the group to stay.
        width = min(num_classes or outputs + 1, 4) if num_groups else 32
        latent = _latent_width(latent, prior, output, example, width)
        if isinstance(output, Tensor):
            body = GaussianEncoder(body, output[0].numel(), latent)
        decoder = chosen_likelihood(latent, num_classes, multilabel, outputs, likelihood)
        # A Gaussian likelihood gains without limit by memorising its targets, so it needs the larger β.
        beta = None if max_rate is not None else 0.1 if isinstance(decoder, GaussianLikelihood) else 0.01
        parts = body, shape, tokens and not standardize, encoder is not None and not standardize
        recipe = Recipe(beta, 2e-3, epochs=(20, 100), particles=4, average=0.05)
        if num_groups is None:
            checks.unused("without num_groups", forgetting=forgetting != FORGETTING)
            model, guide = (
                VIBModel(NormalPrior(latent) if prior is None else prior, decoder, latent),
                VIBGuide(*parts),
            )
        elif prior is not None or max_rate is not None:
            raise ValueError(
                "num_groups sets the prior and adds a second rate, so leave prior and max_rate out"
            )
        else:
            groups = checks.count("num_groups", num_groups, least=2)
            weight = checks.number("forgetting", forgetting, positive=True)
            model, guide = ForgetfulModel(decoder, latent, groups), ForgetfulGuide(*parts, groups, weight)
            recipe = replace(
                recipe, learning_rate=5e-3, epochs=(20, 200), steps=1200, batch_size=512, particles=1
            )
        super().__init__(model, guide, recipe, max_rate=max_rate, vectorize=True, full_batch=False)
        self.record_arguments(arguments, latent=latent, standardize=standardize)

    def prepare(self, data: Any) -> Inputs:
        """Check ``x``, ``(x, y)`` or, with ``num_groups``, ``(x, y, group)``."""
        if not self.arguments.get("num_groups"):
            return super().prepare(data)
        x, y, group = [*(data if isinstance(data, tuple | list) else [data]), None, None][:3]
        x, y = super().prepare((x, y))
        return x, y, None if group is None else self.guide.groups(group, rows_in(x))

    def check_fit(self, recipe: Recipe, *sample: Any) -> None:
        if sample[2:] and sample[2] is None:
            raise ValueError("a pair with num_groups is fitted to (x, y, group), with a group for each row")

    def adapt(self, x: Any, y: Tensor, *group: Tensor) -> None:
        if self.arguments["standardize"]:
            self.guide.standardize.adapt(x)
        self.model.likelihood.adapt(y)
        if group:
            self.model.prior.adapt(*group)

    def bounds(
        self, x: Any, y: Any = None, draws: int = 64, *, entropy: float | None = None, seed: int = 0
    ) -> Bounds:
        """Measure how much the code keeps of its input, and how much it says about the target.

        The first is the *rate*, an upper bound on I(X;Z), or on I(X;Z | Y) if the prior is given the label.
        The second is the *relevance*, a lower bound on I(Z;Y). They hold for new data only if these rows were
        not trained on.

        Args:
            x: The rows, [rows, features]. With ``num_groups`` it may be ``(x, y, group)``, and the rate is
                then what is kept within a group.
            y: The rows' targets. Without them only the rate is measured.
            draws: How many draws of each row's code to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it. Otherwise it is estimated from
                the targets. Under a Gaussian likelihood the relevance is then an estimate, which is a lower
                bound only when Y is Gaussian.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A ``Bounds`` with ``rate`` and ``relevance``, in nats per row. A Gaussian code also gets a
            ``bracket``, which bounds what it keeps from both sides.
        """
        inputs = self.inputs_for(x, y)
        group = inputs[2] if inputs[2:] else None
        names = None if group is None else ("I(X;Z|S)", "I(Z,S;Y)", "I(X;Z|S)")
        return Measured(self, inputs, checks.count("draws", draws), seed).bounds(entropy, names, group)

    def measure(self, data: Any) -> Bounds:
        return self.bounds(*self.checked(data)[:2])

    def at_prediction(self, inputs: Inputs) -> Inputs:
        return inputs[:2]

    def findings(self, x: Any, y: Any, group: Any = None) -> Iterator[Finding]:
        if group is not None:
            from pyro_ib.diagnostics.probes import (  # scikit-learn is slow to import.
                group_probe,
                leak_finding,
            )

            yield leak_finding(group_probe(self.encode(x), group))


def _latent_width(
    latent: int | None, prior: nn.Module | None, encoder_output: Any, y: Tensor, default: int
) -> int:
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
    return next(iter(widths.values()), default)
