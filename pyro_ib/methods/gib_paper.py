"""The network and training recipe that the GIB authors' code uses on Cora."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from pyro_ib import checks
from pyro_ib.graphs.candidates import Preparation, class_labels
from pyro_ib.graphs.plan import Plan, chosen_layers, chosen_sampling
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.guides.gib import AttentionScorer, GIBGuide, SplitCoder
from pyro_ib.inference.beta import Anneal
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib import GIBModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import Branches
from pyro_ib.recipe import Recipe, by_decay


class PaperGIB(GraphPair):
    """Attention layers with a branch for each hop, soft draws, and rates in the authors' units.

    Args:
        neighbors: ``"categorical"`` or ``"bernoulli"``.
        heads: The heads of each branch, in every layer but the last, which has one.
        latent: The width of each head.
        draws: k, the categorical draws for each node, hop and head.
        temperature: Of the soft draws; by default 1 for categorical draws and 0.1 for coins.
        hard: Whether draws are discrete, which the authors' are not.

    The other arguments are those of ``GIB``.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        neighbors: str = "categorical",
        *,
        depth: int = 2,
        heads: int = 8,
        hops: int = 2,
        latent: int = 8,
        draws: int = 3,
        alpha: float = 0.5,
        temperature: float | None = None,
        hard: bool = False,
        components: int = 100,
        aib_layers: Iterable[int] | None = None,
        xib_layers: Iterable[int] | None = None,
        dropout: float = 0.6,
        hub_degree: int = 200,
    ) -> None:
        aib_layers, xib_layers = chosen_layers(depth, aib_layers, xib_layers)
        if temperature is None and not hard:
            temperature = 1.0 if neighbors == "categorical" else 0.1
        arguments = dict(locals())
        if hard and temperature is not None:
            raise ValueError("hard draws have no temperature; give one or the other")
        sampling = chosen_sampling(neighbors, draws, alpha, temperature, (3, 0.5))
        prepare = Preparation(
            in_features, class_labels(num_classes), hops, hub_degree, 0, hops == 1, with_evidence=False
        )
        plan = Plan(prepare, sampling, depth, aib_layers, xib_layers, branches=hops, authors_units=True)
        heads, latent = checks.count("heads", heads), checks.count("latent", latent)
        dropout, coins = checks.number("dropout", dropout, below=1), sampling.draws is None

        layers, scorers, coders, width = [], [], {}, in_features or POSITION_WIDTH
        for number in range(1, depth + 1):
            coded = number in plan.xib
            last = number == depth and not coded
            count, size = (1, num_classes) if last else (heads, 2 * latent if coded else latent)
            layers.append(Branches(width, size, count, hops, dropout, coins, number == 1, last))
            scorers.append(AttentionScorer(hops, count, size, not coins))
            width = hops * heads * latent
            if coded:
                coders[str(number)] = SplitCoder(hops, heads)
        sites = [name for number in plan.xib for name in plan.code_sites(number)]
        priors = {name: MixturePrior(latent, components, spread=0.1) for name in sites}
        readout = nn.Linear(width, num_classes) if depth in plan.xib else nn.Identity()
        aib, xib = (Anneal(0.0, beta, during=(0.25, 0.5), shape="cubic") for beta in (1e-2, 1e-3))
        super().__init__(
            GIBModel(plan, [each.heads for each in layers], priors, heads, layers[plan.encoded :], readout),
            GIBGuide(plan, layers, scorers, coders),
            Recipe(
                plan.for_rates(aib=aib, xib=xib),
                5e-3,
                2000,
                cosine=False,
                patience=1.0,
                monitor="error",
                wait_for_beta=False,
            ),
        )
        self._built_from(arguments)

    def parameter_groups(self, graph: Any) -> list[dict[str, Any]]:
        # While β is 0 the prior has no gradient, and decay alone would merge its components.
        return by_decay(self, [(list(self.model.priors.parameters()), 0.0)], 5e-4)
