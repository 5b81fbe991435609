"""``CEB``: a VIB classifier with a learnt prior for each class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pyro_ib.methods.vib import HIDDEN, VIB
from pyro_ib.models.priors import ClassPrior
from pyro_ib.utils import checks

BETA = 0.1


class CEB(VIB):
    """The Conditional Entropy Bottleneck, a classifier that pays only for what it keeps beyond the class.

    ``VIB`` charges for everything that its code keeps, the class included, so a large β empties the code.
    Here each class has a learnt prior of its own. The class is then free to keep, and β only presses out the
    rest, which makes its value less delicate.

    ``model`` and ``guide`` take ``(x, y=None)``, and every row of ``y`` needs a class. Without ``y`` the
    prior is the mixture of the classes' priors, so the rate is then a bound on all of I(X;Z).

    Args:
        in_features: The number of columns, or ``(channels, height, width)`` for a convolutional encoder.
        num_classes: The number of classes, at least 2.
        classes: The classes' names, in the order of ``predict``'s columns. If ``y`` holds strings, they are
            by default its labels, sorted.
        max_rate: A budget for what is kept beyond the class, I(X;Z | Y), in nats per row. ``fit`` then finds
            the β that holds the rate to it.
        latent: The width of the code.
        hidden: The widths of the default encoder's dense layers.
        dropout: The probability of dropping each input of those layers in training.
        encoder: Your own module in place of the default encoder, as for ``VIB``.
        encoder_features: The number of features that your encoder returns, as for ``VIB``.
        standardize: Whether the first ``fit`` centres and scales the features. By default it does, unless
            ``encoder`` is given.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(200, 5)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.CEB(in_features=5, num_classes=2, latent=3)
        >>> history = ib.fit(pair, (x[:150], y[:150]), epochs=5, progress=False)
        >>> pair.predict(x[150:]).shape
        torch.Size([50, 2])
        >>> pair.bounds(x[150:], y[150:]).rate.quantity
        'I(X;Z|Y)'
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        num_classes: int,
        *,
        classes: Sequence[str] | None = None,
        max_rate: float | None = None,
        latent: int = 32,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        encoder_features: int | None = None,
        standardize: bool | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        prior = ClassPrior(checks.count("latent", latent), checks.count("num_classes", num_classes, least=2))
        super().__init__(**arguments, prior=prior)
        if max_rate is None:
            self.recipe = replace(self.recipe, beta=BETA)
        self.record_arguments(arguments, standardize=self.arguments["standardize"], classes=self.classes)

    def adapt(self, x: Any, y: Tensor, group: Tensor | None = None) -> None:
        super().adapt(x, y)
        self.model.prior.adapt(y)
