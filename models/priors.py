"""Priors: modules that return a distribution over the code, given nothing or given a class."""

import math

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.distributions.mixture import GaussianMixture
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable
from pyro_ib.utils.rng import fixed_noise


class NormalPrior(Buildable):
    """The standard Normal as a prior over the code, which is the default of ``VIB``.

    Calling the module returns the distribution, on the module's device, with event shape [latent]. It has
    nothing to learn, and the KL of a Gaussian code from it is exact.

    Args:
        latent: The width of the code.

    Example:
        >>> import pyro_ib as ib
        >>> prior = ib.NormalPrior(3)
        >>> prior().stddev
        tensor([1., 1., 1.])
        >>> pair = ib.VIB(5, 2, prior=prior)
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, latent: int) -> None:
        super().__init__(locals())
        self.register_buffer("loc", torch.zeros(checks.count("latent", latent)), persistent=False)
        self.register_buffer("scale", torch.ones(latent), persistent=False)

    def forward(self) -> TorchDistribution:
        return diagonal_normal(self.loc, self.scale)


class MixturePrior(Buildable):
    """A learnt mixture of diagonal Gaussians, as a prior for a code that forms clusters.

    The nearer a prior is to the codes' own distribution, the tighter the rate is as a bound on what they
    keep. Calling the module returns the distribution, with event shape [latent]. Its KL has no closed form,
    so the rate is estimated at the drawn code, and one draw's estimate can be negative.

    Args:
        latent: The width of the code.
        components: The number of Gaussians.
        spread: Each component's standard deviation before training, and that of their means around 0.

    Example:
        >>> import pyro_ib as ib
        >>> prior = ib.MixturePrior(3, components=4)
        >>> prior().sample((10,)).shape
        torch.Size([10, 3])
        >>> pair = ib.VIB(5, 2, prior=prior)
    """

    def __init__(self, latent: int, components: int = 10, *, spread: float = 1.0) -> None:
        super().__init__(locals())
        shape = (checks.count("components", components), checks.count("latent", latent))
        spread = checks.number("spread", spread, positive=True)
        # The means need only differ. A fixed stream keeps a seeded fit from depending on the global one.
        noise = fixed_noise(*shape)
        self.logits = nn.Parameter(torch.zeros(components))
        self.loc = nn.Parameter(spread * noise)
        self.log_scale = nn.Parameter(torch.full(shape, math.log(spread)))

    def forward(self) -> TorchDistribution:
        return GaussianMixture(self.logits, self.loc, self.log_scale.exp())


class ClassPrior(nn.Module):
    r"""A learnt diagonal Gaussian for each class :math:`c`, or group: :math:`r(z \mid c)`.

    Attributes:
        shares: Each class's share :math:`\pi_c` of the training rows.
    """

    shares: Tensor

    def __init__(self, latent: int, classes: int) -> None:
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(classes, latent))
        self.log_scale = nn.Parameter(torch.zeros(classes, latent))
        self.register_buffer("shares", torch.full([classes], 1 / classes))

    def forward(self, classes: Tensor) -> TorchDistribution:
        return diagonal_normal(self.loc[classes], self.log_scale.exp()[classes])

    def marginal(self) -> TorchDistribution:
        r"""Return :math:`r(z) = \sum_c \pi_c \, r(z \mid c)`, for rows whose class is not given."""
        return GaussianMixture(self.shares.log(), self.loc, self.log_scale.exp())

    def adapt(self, classes: Tensor) -> None:
        """Count the shares in the training rows. Half a row is added to each, so that none is 0."""
        counts = classes.bincount(minlength=len(self.shares)) + 0.5
        self.shares.copy_(counts / counts.sum())
