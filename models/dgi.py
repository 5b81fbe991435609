r"""The model of Deep Graph Infomax (Veličković, Fedus, Hamilton, Liò, Bengio and Hjelm, 2019).

A node's patch z sums up its surroundings, and a readout turns a graph's patches into a summary s. A critic D
learns to tell the graph's patches from those of a corrupted copy, :math:`\tilde z`. Over the N nodes:

.. math:: L = -\frac{1}{N} \sum_v \log D(z_v, s) - \frac{1}{N} \sum_v \log (1 - D(\tilde z_v, s))
              + \frac{\beta}{2N} \sum_v \left[ KL(q(z_v) \| r) + KL(q(\tilde z_v) \| r) \right].

The sites ``joint`` and ``shuffled`` give the first two terms; the paper's loss is half their sum. The last is
the rate ``patches``. It is there only if the patches are Gaussian. By default they are points, as in the
paper, and their sites are masked.
"""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.distributions.codes import code_distribution
from pyro_ib.graphs.patches import PatchPreparation, PreparedGraph
from pyro_ib.models.critics import BilinearCritic, jensen_shannon


class DGIModel(Program):
    """Observes that each clean patch belongs to its graph's summary, and that each corrupted one does not.

    Args:
        prepare: Checks a user's graph, and puts it on the device.
        latent: The width of a patch.
        prior: Returns r, by default N(0, I), with a standard deviation of 0.05 in the tuned preset. For
            points it only gives the sites a shape.
        stochastic: Whether the patches are Gaussian, and so have a rate.
        readout: A user's summary; by default s is the sigmoid of the mean clean patch of each graph.
        discriminator: A user's logit of D; by default it is bilinear in z and s.
    """

    like: Tensor
    """Follows the module's device and dtype."""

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
        self.prepare = prepare
        self.prior = prior
        self.stochastic = stochastic
        self.readout = readout
        self.discriminator = BilinearCritic(latent) if discriminator is None else discriminator
        self.register_buffer("like", torch.zeros((), device=torch.get_default_device()), persistent=False)

    def forward(self, data: Any) -> Tensor:
        graph = self.prepare(data, self.like)
        prior = code_distribution(self.prior(), "prior")
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        with nodes, poutine.mask(mask=self.stochastic), poutine.scale(scale=0.5):
            z = pyro.sample("z", prior)
            z_corrupted = pyro.sample("z_corrupted", prior)

        summaries = self._summaries(z, graph)
        joint = self._logits(z, summaries, graph)
        shuffled = self._logits(z_corrupted, summaries, graph)
        # The sites "joint" and "shuffled". Each node has one negative.
        jensen_shannon(joint, shuffled[..., None], nodes)
        return z

    def _summaries(self, z: Tensor, graph: PreparedGraph) -> Tensor:
        """Map [..., nodes, latent] to a summary for each graph of the batch, [..., graphs, width]."""
        readout = self.readout
        if readout is None:
            return graph.means(z).sigmoid()
        return _for_each_particle(lambda patches: readout(patches, graph.batch), z)

    def _logits(self, patches: Tensor, summaries: Tensor, graph: PreparedGraph) -> Tensor:
        """Score each patch against the summary of its own graph, [..., nodes]."""
        if isinstance(self.discriminator, BilinearCritic):
            return self.discriminator(patches, summaries, graph.batch)
        own_summaries = summaries.index_select(-2, graph.batch)
        return _for_each_particle(self.discriminator, patches, own_summaries).reshape(patches.shape[:-1])


def _for_each_particle(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Call a user's function, which knows nothing of leading axes."""
    if matrices[0].ndim == 2:
        return function(*matrices)
    return torch.stack([_for_each_particle(function, *each) for each in zip(*matrices, strict=True)])
