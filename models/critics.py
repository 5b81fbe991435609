"""Critics, which tell pairs that belong together from shuffled ones, and the sites that train them.

A critic's loss stands in for minus a mutual information. Each function here observes the critic's right
answers, and logs a lower bound on that information among the site's ``figures``, which play no part in the
loss. Sites marked ``hidden`` are no targets to predict or to export.
"""

import math

import pyro
import torch
from pyro import poutine
from pyro.distributions import Bernoulli, Categorical
from torch import Tensor, nn

NWJ, INFONCE = "nwj_lower_bound", "infonce_lower_bound"
GUESSING_LOSS = 2 * math.log(2)
"""The loss of a Jensen-Shannon critic that cannot tell the two kinds of pair apart."""
LARGEST_LOGIT = 50
"""Its exponential is still finite in float32."""


def jensen_shannon(joint: Tensor, shuffled: Tensor, items: pyro.plate) -> None:
    r"""Observe 1 for the pairs that belong together, and 0 for the shuffled ones.

    With the logits :math:`T`, the two sites add this distortion:

    .. math:: E_\text{joint}[-\log \sigma(T)] + E_\text{shuffled}[-\log(1 - \sigma(T))].

    At its minimum, T is the log density ratio, and the Nguyen-Wainwright-Jordan bound
    :math:`E_\text{joint}[T] + 1 - E_\text{shuffled}[e^T]` is tight.

    Args:
        joint: The logits of the pairs that belong together, [..., items].
        shuffled: Those of the others, [..., items, negatives].
        items: The plate of the items.
    """
    negatives = shuffled.shape[-1]
    with torch.no_grad():
        bound = joint.mean() + 1 - shuffled.clamp(max=LARGEST_LOGIT).exp().mean()
    with items:
        pyro.sample(
            "joint",
            Bernoulli(logits=joint, validate_args=False),
            obs=joint.new_ones(items.size),
            infer={"figures": {NWJ: bound}, "hidden": True},
        )
        with poutine.scale(scale=1 / negatives):
            pyro.sample(
                "shuffled",
                Bernoulli(logits=shuffled, validate_args=False).to_event(1),
                obs=joint.new_zeros(items.size, negatives),
                infer={"hidden": True},
            )


def info_nce(scores: Tensor, items: pyro.plate) -> None:
    r"""Observe that each of N items picks its own partner out of all N.

    The site adds the distortion :math:`E_i[-\log \mathrm{softmax}_j(T_{ij})_i]`, and log N minus that is
    the InfoNCE bound.

    Args:
        scores: The score T of every pair, [..., items, items], with partners on the diagonal.
        items: The plate of the items.
    """
    choice = Categorical(logits=scores, validate_args=False)
    bound = math.log(items.size) + choice.logits.detach().diagonal(0, -2, -1).mean()
    partners = torch.arange(items.size, device=scores.device)
    with items:
        pyro.sample("joint", choice, obs=partners, infer={"figures": {INFONCE: bound}, "hidden": True})


def off_diagonal(scores: Tensor) -> Tensor:
    """Return [..., n, n] without its diagonal, as [..., n, n - 1], with no index to gather by."""
    size = scores.shape[-1]
    # After the first entry, every (n + 1)th lies on the diagonal.
    diagonal_last = scores.flatten(-2)[..., 1:].unflatten(-1, (size - 1, size + 1))
    return diagonal_last[..., :-1].reshape(*scores.shape[:-1], size - 1)


class CosineCritic(nn.Module):
    r"""Scores every pair of codes in a batch: :math:`T_{ij} = s (\cos(z_{1i}, z_{2j}) - 1/4) + 10 c`.

    The ``sharpness`` s is fixed. The offset c is learnt, or else 0; it counts tenfold, so that it settles
    before the codes bend to make up for it. The encoders do the work of a deeper critic. Its limited range
    leaves little to gain by telling single rows apart, so the codes go to what groups of rows share.
    """

    def __init__(self, sharpness: float, offset: bool) -> None:
        super().__init__()
        self.sharpness = sharpness
        self.offset = nn.Parameter(torch.zeros(())) if offset else 0.0

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        cosines = nn.functional.normalize(first, dim=-1) @ nn.functional.normalize(second, dim=-1).mT
        return self.sharpness * (cosines - 0.25) + 10 * self.offset


class BilinearCritic(nn.Module):
    r"""Scores each patch h against the summary s of its own graph: :math:`T = h^\top B s + c`."""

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
        """Map [..., nodes, latent], [..., graphs, latent] and each node's graph to [..., nodes]."""
        keys = summaries @ self.weight.T
        if keys.shape[-2] == 1:  # One graph needs no copy of its key for each node.
            return (patches @ keys.mT).squeeze(-1) + self.bias
        return (patches * keys.index_select(-2, batch)).sum(-1) + self.bias
