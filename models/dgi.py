"""The model side of Deep Graph Infomax."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions import kernels
from pyro_ib.distributions.codes import code_law
from pyro_ib.graphs.patches import PatchPreparation
from pyro_ib.models.critics import jensen_shannon
from pyro_ib.nn.infomax_kernels import AgainstSummary


class DGIModel(Program):
    """Observes that each clean patch belongs to its graph's summary, and that each corrupted one does not.

    Unless the patches are ``stochastic``, their sites are masked and the prior only gives them a shape.
    """

    like: Tensor

    def __init__(
        self,
        prepare: PatchPreparation,
        latent: int,
        prior: nn.Module,
        stochastic: bool,
        readout: Callable[[Tensor, Tensor], Tensor] | None,
        discriminator: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> None:
        super().__init__()
        self.prepare, self.prior, self.stochastic, self.readout = prepare, prior, stochastic, readout
        self.discriminator = Bilinear(latent) if discriminator is None else discriminator
        self.register_buffer("like", torch.zeros((), device=torch.get_default_device()), persistent=False)

    def forward(self, data: Any) -> Tensor:
        graph = self.prepare(data, self.like)
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        with nodes, pyro.poutine.mask(mask=self.stochastic), pyro.poutine.scale(scale=0.5):
            clean, corrupted = (
                pyro.sample(name, code_law(self.prior(), "prior")) for name in ("z", "z_corrupted")
            )
        joint, shuffled = self.logits(clean, corrupted, graph)
        jensen_shannon(joint, shuffled[..., None], nodes)
        return clean

    def logits(self, clean: Tensor, corrupted: Tensor, graph: Any) -> list[Tensor]:
        """Score both kinds of patch, [..., nodes, latent], against the summary of the node's own graph."""
        critic, alone = self.discriminator, graph.graphs == 1 and clean.ndim == corrupted.ndim == 2
        quick = alone and all(kernels.pays(each, each.numel()) for each in (clean, corrupted))
        if quick and self.readout is None and isinstance(critic, Bilinear):
            return [each + critic.bias for each in AgainstSummary.apply(clean, corrupted, critic.weight)]
        if self.readout is not None:
            summaries = _for_each_particle(lambda each: self.readout(each, graph.batch), clean)  # type: ignore[misc]
        else:
            summaries = graph.members.times(
                1 / graph.members.row_sizes().to(clean)[graph.members.row], clean
            ).sigmoid()
        if isinstance(critic, Bilinear):
            return [critic(patches, summaries, graph.batch) for patches in (clean, corrupted)]
        own = summaries.index_select(-2, graph.batch)
        scores = (_for_each_particle(critic, patches, own) for patches in (clean, corrupted))
        return [each.reshape(clean.shape[:-1]) for each in scores]


def _for_each_particle(function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Call a user's function, which knows nothing of leading axes."""
    if parts[0].ndim == 2:
        return function(*parts)
    return torch.stack([_for_each_particle(function, *each) for each in zip(*parts, strict=True)])


class Bilinear(nn.Module):
    """The logit hᵀBs + c."""

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(latent, latent, device=torch.get_default_device()))
        self.bias = nn.Parameter(self.weight.new_empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Glorot's range for a 1 × latent × latent tensor, as in the authors' code.
        bound = math.sqrt(6 / (self.weight.numel() + len(self.weight)))
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, patches: Tensor, summaries: Tensor, batch: Tensor) -> Tensor:
        keys = summaries @ self.weight.T
        if keys.shape[-2] == 1:
            return (patches @ keys.mT).squeeze(-1) + self.bias
        return (patches * keys.index_select(-2, batch)).sum(-1) + self.bias
