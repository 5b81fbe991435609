r"""Conditional Entropy Bottleneck (Fischer, 2020).

A code of x keeps :math:`I(X;Z) = I(Z;Y) + I(X;Z \mid Y)`. Deep VIB pays for both terms, and so for what it is
meant to learn. CEB pays for the second alone, by a prior that sees the label:

.. math:: I(X;Z \mid Y) \le E \, KL(q(z \mid x) \,\|\, r(z \mid y)).

With perfect bounds, CEB at β is VIB at β / (1 + β), so no β makes an empty code the best one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pyro_ib.methods.vib import HIDDEN, VIB
from pyro_ib.models.priors import ClassPrior
from pyro_ib.utils import checks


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
        max_rate: A budget for what is kept beyond the class, I(X;Z | Y), in nats per row. ``fit`` then finds
            the β that holds the rate to it.
        latent: The width of the code.
        hidden: The widths of the default encoder's dense layers.
        dropout: The chance of dropping each input of those layers in training.
        encoder: Your own module in place of the default encoder, as for ``VIB``.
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
        max_rate: float | None = None,
        latent: int = 32,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        standardize: bool | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        prior = ClassPrior(checks.count("latent", latent), checks.count("num_classes", num_classes, least=2))
        super().__init__(**arguments, prior=prior)
        self.recipe = replace(self.recipe, beta=None if max_rate is not None else 0.1)
        self.record_arguments(arguments, standardize=self.arguments["standardize"])

    def adapt(self, x: Any, y: Tensor, *group: Tensor) -> None:
        super().adapt(x, y)
        self.model.prior.adapt(y)
