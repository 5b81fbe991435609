"""The network and training recipe that the GIB authors' code uses on Cora."""

from collections.abc import Iterable
from functools import partial

from torch import nn

from pyro_ib.core.recipe import ParameterGroup, Recipe, by_decay
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.plan import Plan, Sampling, chosen_layers, chosen_sampling
from pyro_ib.graphs.preparation import Preparation
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.guides.gib_paper import Attention, PaperGuide
from pyro_ib.inference.beta import Anneal
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib_paper import PaperModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import Branches
from pyro_ib.utils import checks

DRAWS, ALPHA = 3, 0.5


class PaperGIB(GraphPair):
    """Build a Graph Information Bottleneck with the network and recipe that its authors use on Cora.

    Use it to compare with the paper, and ``GIB`` otherwise. It has attention layers with a branch for each
    hop, and soft draws of the neighbours. Its rates are trained in the authors' units, so that their values
    of β carry over. It takes classes alone, and reads no edge weights or edge features.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        num_classes: The number of classes.
        neighbors: How a node draws its neighbours. ``"categorical"`` makes ``draws`` draws among its
            candidates, and ``"bernoulli"`` has a Bernoulli variable for each.
        depth: The number of layers.
        heads: The attention heads of each branch. A last layer that ends in no code has one.
        hops: The greatest distance along the graph at which a node is a candidate (T in the paper).
        latent: The width of each head.
        draws: For categorical neighbours, the number of draws for each node, hop and head (k in the paper).
        alpha: For Bernoulli neighbours, the prior probability that a candidate is drawn.
        temperature: How soft the draws are; by default 1 for categorical draws and 0.1 for Bernoulli ones.
        hard: Whether the draws are discrete, which the authors' are not. They then take no temperature.
        components: The number of Gaussians in each code's mixture prior.
        aib_layers: The layers, numbered from 1, whose neighbour draws are paid for; by default all.
        xib_layers: The layers that end in a code, which is paid for; by default the last but one, or the only
            one.
        dropout: The dropout rate of each layer in training.
        hub_degree: No path to a further hop goes through a node with more neighbours than this.

    Returns:
        A pair with the methods of ``GIB``, but for ``link_probabilities``.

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
        draws: int = DRAWS,
        alpha: float = ALPHA,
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
        sampling = chosen_sampling(neighbors, draws, alpha, temperature, Sampling(DRAWS, ALPHA, None))
        labels = partial(checks.labels, classes=checks.count("num_classes", num_classes, least=2))
        prepare = Preparation(in_features, labels, hops, hub_degree, with_self=hops == 1)
        plan = Plan(prepare, sampling, depth, aib_layers, xib_layers, branches=hops)
        heads = checks.count("heads", heads)
        latent = checks.count("latent", latent)
        dropout = checks.number("dropout", dropout, below=1)

        layers, scorers = [], []
        inputs = in_features or POSITION_WIDTH
        for number in plan.layers:
            gives_logits = number == depth and number not in xib_layers
            if gives_logits:
                layer_heads, width = 1, num_classes
            else:  # A code needs a mean and a scale.
                layer_heads, width = heads, 2 * latent if number in xib_layers else latent
            layer = Branches(
                inputs,
                width,
                heads=layer_heads,
                hops=hops,
                dropout=dropout,
                by_count=sampling.draws is None,
                first=number == 1,
                last=gives_logits,
            )
            layers.append(layer)
            scorers.append(Attention(hops, layer_heads, width))
            inputs = hops * heads * latent

        code_sites = [name for number in xib_layers for name in plan.code_sites(number)]
        priors = {name: MixturePrior(latent, components, spread=0.1) for name in code_sites}
        readout = nn.Linear(inputs, num_classes) if depth in xib_layers else nn.Identity()
        rising_to = partial(Anneal, 0.0, during=(0.25, 0.5), shape="cubic")
        recipe = Recipe(
            beta=plan.for_rates(aib=rising_to(1e-2), xib=rising_to(1e-3)),
            learning_rate=5e-3,
            epochs=2000,
            cosine=False,
            patience=1.0,
            monitor="error",
            wait_for_beta=False,
        )
        model = PaperModel(plan, layers, priors, readout)
        super().__init__(model, PaperGuide(plan, layers, scorers), recipe)
        self.record_arguments(arguments)

    def parameter_groups(self, graph: Graph) -> list[ParameterGroup]:
        # While β is 0 the prior has no gradient, and decay alone would merge its components.
        return by_decay(self, [(list(self.model.priors.parameters()), 0.0)], 5e-4)
