r"""The guide of the information bottleneck of a known table: :math:`t \sim q(t \mid x)`, a learnt table."""

import pyro
import torch
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.nn.mix import weighted


class DiscreteGuide(Program):
    """Puts each value of x into a cluster t, with weight p(x). t is enumerated, so the loss has no noise.

    Args:
        p_x: The probability of each value of x.
        first_clusters: The cluster that each value leans to before training.
        clusters: The number of values of t.
    """

    p_x: Tensor
    first_clusters: Tensor

    def __init__(self, p_x: Tensor, first_clusters: Tensor, clusters: int) -> None:
        super().__init__()
        self.register_buffer("p_x", p_x[:, None], persistent=False)
        self.register_buffer("first_clusters", first_clusters, persistent=False)
        self.logits = nn.Parameter(p_x.new_empty(len(p_x), clusters))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start from distinct clusters, since clusters merge more readily than they split."""
        leaning = 3 * nn.functional.one_hot(self.first_clusters, self.logits.shape[1])
        self.logits.normal_(0, 0.1).add_(leaning)

    def forward(self) -> Tensor:
        posterior = Categorical(logits=self.logits[:, None], validate_args=False)
        with pyro.plate("x_values", len(self.logits), dim=-2), weighted(self.p_x):
            return pyro.sample("t", posterior, infer={"enumerate": "parallel", "per": 1})
