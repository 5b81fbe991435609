"""The decoder side of Tishby's bottleneck."""

import pyro
import torch
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.nn.mix import weighted


class DiscreteModel(Program):
    r""":math:`t \sim r(t)` for each value of x, then every value of y is observed with weight p(x, y)."""

    joint: Tensor

    def __init__(self, joint: Tensor, clusters: int) -> None:
        super().__init__()
        self.register_buffer("joint", joint, persistent=False)
        self.prior = nn.Parameter(joint.new_zeros(clusters))
        self.decoder = nn.Parameter(joint.new_zeros(clusters, joint.shape[1]))

    def forward(self) -> Tensor:
        values, labels = self.joint.shape
        with pyro.plate("x_values", values, dim=-2):
            with weighted(self.joint.sum(1, keepdim=True)):
                t = pyro.sample("t", Categorical(logits=self.prior, validate_args=False))
            with pyro.plate("y_values", labels, dim=-1), weighted(self.joint):
                every_y = torch.arange(labels, device=t.device).expand(values, -1)
                law = Categorical(logits=self.decoder[t], validate_args=False)
                pyro.sample("y", law, obs=every_y, infer={"per": 1, "hidden": True})
        return t
