"""The network and training recipe that the GIB authors' code uses on Cora."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from pyro_ib.core.recipe import Recipe, by_decay
from pyro_ib.graphs.candidates import Preparation, class_labels
from pyro_ib.graphs.plan import Plan, chosen_layers, chosen_sampling
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.guides.gib_paper import AttentionScorer, GIBGuide, SplitCoder
from pyro_ib.inference.beta import Anneal
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib_paper import GIBModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import Branches
from pyro_ib.utils import checks


class PaperGIB(GraphPair):
    """Build a Graph Information Bottleneck with the network and recipe that its authors use on Cora.

    Use it to compare with the paper, and ``GIB`` otherwise. It has attention layers with a branch for each
    hop, and soft draws of the neighbours. Its rates are trained in the authors' units, so that their values
    of β carry over. It takes classes alone, and reads no edge weights or edge features.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        num_classes: The number of classes.
        neighbors: How a node draws its neighbours. ``"categorical"`` makes ``draws`` draws among its
            candidates, and ``"bernoulli"`` tosses a coin for each.
        depth: The number of layers.
        heads: The attention heads of each branch. A last layer that ends in no code has one.
        hops: The greatest distance along the graph at which a node is a candidate (T in the paper).
        latent: The width of each head.
        draws: For categorical neighbours, the number of draws for each node, hop and head (k in the paper).
        alpha: For Bernoulli neighbours, the prior chance that a candidate is drawn.
        temperature: How soft the draws are; by default 1 for categorical draws and 0.1 for coins.
        hard: Whether the draws are discrete, which the authors' are not. They then take no temperature.
        components: The number of Gaussians in each code's mixture prior.
        aib_layers: The layers, numbered from 1, whose neighbour draws are paid for; by default all.
        xib_layers: The layers that end in a code, which is paid for; by default the last but one, or the only
            one.
        dropout: The dropout rate of each layer in training.
        hub_degree: No path to a further hop goes through a node with more neighbours than this.

    Returns:
        A pair with the methods of ``GIB``, but for ``link_probabilities`` and ``as_module``.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> import pyro_ib as ib
        >>> data = KarateClub()[0]  # 34 nodes in 4 classes, of which one node each is labelled
        >>> pair = ib.GIB.paper(data.num_features, num_classes=4)
        >>> history = ib.fit(pair, data, epochs=3, progress=False)
        >>> pair.predict(data).shape
        torch.Size([34, 4])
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
        self.record_arguments(arguments)

    def parameter_groups(self, graph: Any) -> list[dict[str, Any]]:
        # While β is 0 the prior has no gradient, and decay alone would merge its components.
        return by_decay(self, [(list(self.model.priors.parameters()), 0.0)], 5e-4)
