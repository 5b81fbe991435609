r"""The model of the information bottleneck of a known table p(x, y) (Tishby, Pereira and Bialek, 1999).

.. math:: L = -\sum_{x, y} p(x, y) \sum_t q(t \mid x) \log p(y \mid t)
              + \beta \sum_x p(x) \, KL(q(t \mid x) \| r(t)).

The site ``y`` gives the first term, and the site ``t`` the second. With the best decoder and prior, the loss
is :math:`H(Y) - I(T;Y) + \beta I(X;T)`.
"""

import pyro
import torch
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.nn.mix import weighted


class DiscreteModel(Program):
    r""":math:`t \sim r(t)` for each value of x, and then every value of y is observed with weight p(x, y).

    The prior r(t) and the decoder p(y | t) are both learnt tables of logits. ``"per": 1`` makes a site's
    cost the weighted sum over its plates, where it would otherwise be the mean; the guide says the same of
    ``t``. ``"hidden"`` keeps ``y``, which is no data, out of predictions and exports.
    """

    joint: Tensor

    def __init__(self, joint: Tensor, clusters: int) -> None:
        super().__init__()
        self.register_buffer("joint", joint, persistent=False)
        self.prior = nn.Parameter(joint.new_zeros(clusters))
        self.decoder = nn.Parameter(joint.new_zeros(clusters, joint.shape[1]))

    def forward(self) -> Tensor:
        x_values, y_values = self.joint.shape
        p_x = self.joint.sum(1, keepdim=True)
        every_y = torch.arange(y_values, device=self.joint.device).expand(x_values, -1)
        with pyro.plate("x_values", x_values, dim=-2):
            with weighted(p_x):
                t = pyro.sample("t", Categorical(logits=self.prior, validate_args=False))
            with pyro.plate("y_values", y_values, dim=-1), weighted(self.joint):
                likelihood = Categorical(logits=self.decoder[t], validate_args=False)
                pyro.sample("y", likelihood, obs=every_y, infer={"per": 1, "hidden": True})
        return t
