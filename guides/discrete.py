"""The encoder side of Tishby's bottleneck."""

import pyro
import torch
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.nn.mix import weighted


class DiscreteGuide(Program):
    r""":math:`t \sim q(t \mid x)`, a table. The site is enumerated, so the loss has no noise."""

    weights: Tensor
    groups: Tensor

    def __init__(self, weights: Tensor, groups: Tensor, clusters: int) -> None:
        super().__init__()
        self.register_buffer("weights", weights[:, None], persistent=False)
        self.register_buffer("groups", groups, persistent=False)
        self.logits = nn.Parameter(weights.new_empty(len(weights), clusters))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start with each x leaning to its group's cluster. Clusters merge more readily than they split."""
        with torch.no_grad():
            self.logits.normal_(0, 0.1).add_(3 * nn.functional.one_hot(self.groups, self.logits.shape[1]))

    def forward(self) -> Tensor:
        with pyro.plate("x_values", len(self.logits), dim=-2), weighted(self.weights):
            law = Categorical(logits=self.logits[:, None], validate_args=False)
            return pyro.sample("t", law, infer={"enumerate": "parallel", "per": 1})
