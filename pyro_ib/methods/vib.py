"""``VIB``: Deep VIB's model and guide, built from the default parts or from a user's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.program import Program
from pyro_ib.core.recipe import Recipe
from pyro_ib.distributions.codes import code_distribution
from pyro_ib.guides.ceb import CEBGuide
from pyro_ib.guides.encoders import GaussianEncoder, RowGuide, Rows, posterior_from
from pyro_ib.guides.vib import ForgetfulGuide, VIBGuide
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.rows import REGRESSION_VALIDATION, RowPair, arrays_in
from pyro_ib.models.ceb import CEBModel
from pyro_ib.models.likelihoods import chosen_likelihood
from pyro_ib.models.priors import NormalPrior
from pyro_ib.models.vib import ForgetfulModel, VIBModel
from pyro_ib.nn.networks import convnet, mlp
from pyro_ib.nn.widths import encoder_output, required_arguments
from pyro_ib.utils import checks, labels
from pyro_ib.utils.inputs import Inputs, rows_in

HIDDEN = (256, 256)
LATENT = 32
FORGETTING = 100.0
FORGETTING_LATENT = 4
"""The widest default code that is to forget a group, which could hide in any spare dimension."""
RECIPE = Recipe(learning_rate=2e-3, epochs=(20, 100), particles=4, average=0.05)
FORGETTING_RECIPE = Recipe(learning_rate=5e-3, epochs=(20, 200), steps=1200, batch_size=512, average=0.05)


class VIB(RowPair):
    """The Deep Variational Information Bottleneck, which predicts classes or numbers through a noisy code.

    An encoder maps each row ``x`` to a Gaussian code, and a decoder predicts ``y`` from a draw of it.
    Training charges β for each nat that the code keeps of ``x``, which is called its *rate*, so the code
    keeps what predicts ``y`` and drops the rest. Start here if you have labelled rows or images.

    ``model`` and ``guide`` take ``(x, y=None)``. An unlabelled row has class -1, or NaN targets.

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder. For
            an encoder of yours that takes only dicts, the number of features that it returns.
        num_classes: The number of classes or labels; ``None`` for regression.
        classes: The classes' names, in the order of ``predict``'s columns. If ``y`` holds strings, they are
            by default its labels, sorted.
        max_rate: A budget for the rate, in nats per row. ``fit`` then finds the β that holds the rate to it.
        latent: The width of the code. By default it is that of your prior or encoder, or else 32, or 2 to 4
            with ``num_groups``.
        hidden: The widths of the default encoder's dense layers.
        dropout: The probability of dropping each input of those layers in training.
        encoder: Your own module in place of the default encoder. It returns features, which get a Gaussian
            head, or ``(mean, standard deviation)``, or any distribution. It may take integers or dicts. Its
            weights are never reset, so it may be pretrained.
        encoder_features: The number of features that your encoder returns. By default the encoder is called
            once, on two rows of zeros, to find that out.
        prior: A module that returns the code's prior r(z), such as ``MixturePrior``, or r(z | y) if its
            ``forward`` needs an argument. By default the prior is the standard Normal.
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
        classes: Sequence[str] | None = None,
        max_rate: float | None = None,
        latent: int | None = None,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        encoder_features: int | None = None,
        prior: nn.Module | None = None,
        likelihood: nn.Module | None = None,
        multilabel: bool = False,
        outputs: int = 1,
        standardize: bool | None = None,
        num_groups: int | None = None,
        forgetting: float = FORGETTING,
    ) -> None:
        arguments = dict(locals())
        shape = checks.shape("in_features", in_features)
        if standardize is None:
            standardize = encoder is None
        if num_groups is None:
            checks.unused("without num_groups", forgetting=forgetting != FORGETTING)
        elif prior is not None or max_rate is not None:
            raise ValueError(
                "num_groups sets the prior and adds a second rate, so leave prior and max_rate out"
            )

        if encoder is None:
            checks.unused("without your own encoder", encoder_features=encoder_features is not None)
            body = _default_body(shape, hidden, dropout)
        else:
            checks.unused("beside your own encoder", hidden=hidden != HIDDEN, dropout=bool(dropout))
            body = encoder
        features, encoder_latent = _encoder_widths(body, shape, None if encoder is None else encoder_features)

        prior_latent = _prior_width(prior, latent, _blank_targets(num_classes, multilabel, outputs))
        default_latent = min(num_classes or outputs + 1, FORGETTING_LATENT) if num_groups else LATENT
        latent = _agreed_width(latent, prior_latent, encoder_latent) or default_latent

        network = body if features is None else GaussianEncoder(body, features, latent)
        decoder = chosen_likelihood(latent, num_classes, multilabel, outputs, likelihood)
        unscaled = encoder is not None and not standardize
        accepts = {"integers": unscaled and _reads_tokens(body, shape), "dicts": unscaled}

        model: Program
        guide: RowGuide
        if num_groups is not None:
            num_groups = checks.count("num_groups", num_groups, least=2)
            forgetting = checks.number("forgetting", forgetting, positive=True)
            model = ForgetfulModel(decoder, latent, num_groups)
            guide = ForgetfulGuide(network, shape, num_groups, forgetting, **accepts)
        elif prior is not None and required_arguments(prior):
            model = CEBModel(prior, decoder, latent)
            guide = CEBGuide(network, shape, **accepts)
        else:
            model = VIBModel(NormalPrior(latent) if prior is None else prior, decoder)
            guide = VIBGuide(network, shape, **accepts)

        recipe = RECIPE if num_groups is None else FORGETTING_RECIPE
        if max_rate is None:
            recipe = replace(recipe, beta=decoder.default_beta)
        if not decoder.classes and not multilabel:
            recipe = replace(recipe, validation=REGRESSION_VALIDATION)
        if classes is not None:
            classes = labels.checked_names(classes, decoder.classes)
        super().__init__(model, guide, recipe, max_rate=max_rate, vectorize=True, full_batch=False)
        self.record_arguments(arguments, latent=latent, standardize=standardize, classes=classes)

    @property
    def _forgets(self) -> bool:
        return isinstance(self.model, ForgetfulModel)

    def prepare(self, data: Any) -> Inputs:
        """Check ``x``, ``(x, y)`` or, with ``num_groups``, ``(x, y, group)``."""
        if self._forgets:
            x, y, group = arrays_in(data, ("x", "y", "group"), "a VIB with num_groups")
            x, y = super().prepare((x, y))
            if group is not None:
                group = checks.groups(group, rows_in(x), self.arguments["num_groups"])
            return x, y, group
        x, y = super().prepare(data)
        if isinstance(self.model, CEBModel) and y is not None:
            self.model.require_labels(y)
        return x, y

    def check_fit(self, recipe: Recipe, x: Rows, y: Tensor | None, group: Tensor | None = None) -> None:
        if self._forgets and group is None:
            raise ValueError("a pair with num_groups is fitted to (x, y, group), with a group for each row")

    def adapt(self, x: Any, y: Tensor, group: Tensor | None = None) -> None:
        if self.arguments["standardize"]:
            self.guide.standardize.adapt(x)
        self.model.likelihood.adapt(y)
        if group is not None:
            self.model.prior.adapt(group)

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
        """Measure how much the code keeps of its input, and how much it says about the target.

        The first is the *rate*, an upper bound on I(X;Z), or on I(X;Z | Y) if the prior is given the label.
        The second is the *relevance*, a lower bound on I(Z;Y). On rows that the pair was fitted to, it is
        marked in-sample.

        Args:
            x: The rows, [rows, features]. With ``num_groups`` it may be ``(x, y, group)``, and the rate is
                then what is kept within a group.
            y: The rows' targets. Without them only the rate is measured.
            draws: How many draws of each row's code to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it. Otherwise classes use their
                frequencies, and any other target gets the contrastive bound, which needs no entropy.
            seed: Decides the random draws. The global random stream is left alone.
            groups: A label for each row, such as its patient. Standard errors then count groups.
            ordered: Whether the rows are in time order, so that standard errors count blocks of them. By
                default it is whether they depend on their neighbours.

        Returns:
            A ``Bounds`` with ``rate`` and ``relevance``, in nats per row. A Gaussian code also gets a
            ``bracket``, which bounds what it keeps from both sides.
        """
        inputs = self.inputs_for(x, y)
        group = inputs[2] if self._forgets else None
        names = None if group is None else ("I(X;Z|S)", "I(Z,S;Y)", "I(X;Z|S)")
        measured = Measured(self, inputs, checks.count("draws", draws), seed, groups=groups, ordered=ordered)
        return measured.bounds(entropy, names, group)

    def measure(self, data: Any, groups: Tensor | None = None) -> Bounds:
        return self.bounds(*self.at_prediction(self.checked(data)), groups=groups)

    def at_prediction(self, inputs: Inputs) -> Inputs:
        return inputs[:2]

    def findings(self, x: Rows, y: Tensor | None, group: Tensor | None = None) -> Iterator[Finding]:
        if group is None:
            return
        from pyro_ib.diagnostics import probes  # scikit-learn is slow to import.

        if (group.bincount() >= probes.FOLDS).sum() >= 2:
            yield probes.leak_finding(probes.group_probe(self.encode(x), group))

    def _decoded(self, x: Rows, draws: int) -> Tensor:
        z = super()._decoded(x, draws)
        return z + self.model.shift() if self._forgets else z


def _default_body(shape: Sequence[int], hidden: Sequence[int], dropout: float) -> nn.Module:
    """Return dense layers for a table, and convolutions before them for images."""
    widths = checks.layer_widths(shape, hidden)
    dropout = checks.number("dropout", dropout, below=1)
    return mlp(shape[0], widths, dropout) if len(shape) == 1 else convnet(shape, widths, dropout)


def _encoder_widths(
    encoder: nn.Module, shape: Sequence[int], declared: int | None
) -> tuple[int | None, int | None]:
    """Return the number of features that an encoder gives, or else the width of the code that it gives."""
    if declared is not None:
        return checks.count("encoder_features", declared), None
    output = encoder_output(encoder, shape)
    if output is None:  # It takes only dicts, so in_features is the width that it returns.
        return math.prod(shape), None
    if isinstance(output, Tensor):
        return output[0].numel(), None
    return None, posterior_from(output).event_shape[0]


def _reads_tokens(encoder: nn.Module, shape: Sequence[int]) -> bool:
    """Whether an encoder has an embedding layer, and its rows are not images."""
    return len(shape) != 3 and any(
        isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in encoder.modules()
    )


def _blank_targets(num_classes: int | None, multilabel: bool, outputs: int) -> Tensor:
    """Return two rows' targets, all zero."""
    if multilabel or outputs != 1:
        return torch.zeros(2, num_classes or outputs)
    return torch.zeros(2, dtype=torch.long if num_classes else None)


def _prior_width(prior: nn.Module | None, latent: int | None, y: Tensor) -> int | None:
    """Return the width of a prior's code. One that needs targets gets ``y``, unless ``latent`` is given."""
    if prior is None:
        return None
    if not isinstance(prior, nn.Module):
        raise TypeError(f"prior must be a module such as MixturePrior(latent), not {type(prior).__name__}")
    if not required_arguments(prior):
        return code_distribution(prior(), "prior").event_shape[0]
    if latent is not None:
        return None
    like = next(prior.parameters(), y)
    y = y.to(like) if y.is_floating_point() else y.to(like.device)
    return code_distribution(prior(y), "prior").event_shape[0]


def _agreed_width(latent: int | None, of_prior: int | None, of_encoder: int | None) -> int | None:
    """Return the code's width, on which all that state one must agree."""
    if latent is not None:
        latent = checks.count("latent", latent)
    widths = {"latent": latent, "the prior": of_prior, "the encoder": of_encoder}
    stated = {source: width for source, width in widths.items() if width is not None}
    if len(set(stated.values())) > 1:
        listed = ", ".join(f"{source} has {width}" for source, width in stated.items())
        raise ValueError(f"the code's width differs: {listed}")
    return next(iter(stated.values()), None)
