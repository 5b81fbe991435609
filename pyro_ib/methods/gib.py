r"""Graph Information Bottleneck (Wu, Ren, Li and Leskovec, 2020), with our own network and defaults.

With D = (A, X), the bottleneck minimises :math:`-I(Y; Z_X^L) + \beta I(D; Z_X^L)`. Each layer draws
neighbours :math:`Z_A^l`, passes messages along them, and may draw a Gaussian code :math:`Z_X^l`. If
:math:`S_X` is not empty and :math:`S_A` holds every layer above it, then given the candidate sets

.. math:: I(D; Z_X^L) \le \sum_{l \in S_A} AIB^l + \sum_{l \in S_X} XIB^l,

where AIB is the KL of a layer's neighbours from their prior (the sites ``aib_l``) and XIB that of its
code (``xib_l``). Cross-entropy at the site ``y`` stands for the first term.
"""

from collections.abc import Iterable, Sequence
from functools import wraps
from typing import Any, cast

from torch import nn

from pyro_ib import checks
from pyro_ib.graphs.candidates import Preparation
from pyro_ib.graphs.mixing import choose_restart
from pyro_ib.graphs.plan import Plan, chosen_layers, chosen_sampling
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.guides.gib import EvidenceScorer, GIBGuide, NoisyCoder
from pyro_ib.methods.gib_paper import PaperGIB
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib import GIBModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import Diffusion
from pyro_ib.recipe import Recipe, by_decay


class GIB(GraphPair):
    """Node classification through drawn neighbours and a Gaussian code, each paid for in nats per node.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        neighbors: ``"bernoulli"``, a coin for each candidate, or ``"categorical"``.
        max_rate: A budget for AIB + XIB in nats per node. They are then one rate, ``total``, with one β.
        depth: The number of layers.
        heads: The sets of neighbours that each layer draws.
        hops: T, the greatest distance of a candidate.
        latent: The width of each head's state and code.
        steps: How many times a layer passes messages along the neighbours that it drew.
        similar: The nearest nodes by features that each node has as extra candidates.
        draws: k, the categorical draws for each node, hop and head.
        alpha: The prior chance of each coin.
        temperature: Makes the draws soft. By default they are discrete.
        components: m, the size of the code's mixture prior.
        aib_layers: S_A, the layers, numbered from 1, whose draws are paid for; by default all.
        xib_layers: S_X, the layers that end in a code; by default the last but one.
        dropout: The chance of dropping each feature in training.
        hub_degree: No path to a further hop goes through a node with more neighbours than this.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        neighbors: str = "bernoulli",
        *,
        max_rate: float | None = None,
        depth: int = 2,
        heads: int = 1,
        hops: int = 1,
        latent: int = 32,
        steps: int = 4,
        similar: int = 5,
        draws: int = 32,
        alpha: float = 0.8,
        temperature: float | None = None,
        components: int = 16,
        aib_layers: Iterable[int] | None = None,
        xib_layers: Iterable[int] | None = None,
        dropout: float = 0.5,
        hub_degree: int = 200,
    ) -> None:
        aib_layers, xib_layers = chosen_layers(depth, aib_layers, xib_layers)
        arguments = dict(locals())
        sampling = chosen_sampling(neighbors, draws, alpha, temperature, (32, 0.8))
        categorical = sampling.draws is not None
        prepare = Preparation(
            in_features, num_classes, hops, hub_degree, similar, categorical, with_evidence=True
        )
        plan = Plan(prepare, sampling, depth, aib_layers, xib_layers)
        for name in ("heads", "latent", "steps"):
            checks.count(name, arguments[name])
        dropout = checks.number("dropout", dropout, below=1)

        layers, width = [], in_features or POSITION_WIDTH
        for number in range(1, depth + 1):
            last = number == depth and number not in plan.xib
            size, dropped = num_classes if last else latent, dropout if number == 1 else 0.0
            layers.append(Diffusion(width, size, heads, steps, dropped, not categorical, last))
            width = layers[-1].width
        coders = {str(number): NoisyCoder(heads * latent) for number in plan.xib}
        priors = {f"xib_{number}": MixturePrior(heads * latent, components) for number in plan.xib}
        readout = nn.Linear(width, num_classes) if depth in plan.xib else nn.Identity()
        guide = GIBGuide(plan, layers, [EvidenceScorer(heads, categorical) for _ in layers], coders)
        guide.one_rate = max_rate is not None
        if guide.one_rate:
            recipe = Recipe(None, 0.02, 300, monitor="error", validate_every=50)
        else:
            beta = plan.for_rates(aib=1e-3, xib=0.03)
            recipe = Recipe(
                beta, 0.01, 150, cosine=False, average=0.2, patience=0.5, monitor="score", validate_every=5
            )
        model = GIBModel(plan, [heads] * depth, priors, 1, layers[plan.encoded :], readout)
        super().__init__(model, guide, recipe, max_rate=max_rate)
        self._built_from(arguments)

    @staticmethod
    @wraps(PaperGIB, assigned=("__doc__",), updated=())
    def paper(*args: Any, **kwargs: Any) -> PaperGIB:
        return PaperGIB(*args, **kwargs)

    def adapt(self, graph: Any) -> None:
        layers = cast(Sequence[Diffusion], self.guide._all_layers)
        layers[0].linear.adapt(graph.x)
        with self._evaluating():
            sites = self._at_means(graph)[1]
            draws = [sites[name]["value"].mean(0, True) for name in self.model.plan.neighbor_sites(1)]
            choose_restart(layers, graph.x, graph.y, graph.hops, draws)

    def parameter_groups(self, graph: Any) -> list[dict[str, Any]]:
        labelled = max(1, int(self.labelled(graph)))
        # Decay acts as a prior on the weights, so it gives way as labels grow in number.
        first, *later = (layer.linear.weight for layer in self.guide._all_layers)
        later += [each for each in self.guide.coders.parameters() if each.ndim > 1]
        decays = [([first], 6e-3 * min(1, 140 / labelled)), (later, 1e-3)]
        groups = by_decay(self, [*decays, (list(self.guide.scorers.parameters()), 0.0)], 0.0)
        # To meet a budget, the few weights of the neighbour posterior may have far to go.
        groups[2]["pace"] = 5.0 if self.guide.one_rate else 1.0
        return groups
