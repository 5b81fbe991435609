r"""Graph Information Bottleneck (Wu, Ren, Li and Leskovec, 2020), with our own network and defaults.

With D = (A, X), the bottleneck minimises :math:`-I(Y; Z_X^L) + \beta I(D; Z_X^L)`. Each layer draws
neighbours :math:`Z_A^l`, passes messages along them, and may draw a Gaussian code :math:`Z_X^l`. If
:math:`S_X` is not empty and :math:`S_A` holds every layer above it, then given the candidate sets

.. math:: I(D; Z_X^L) \le \sum_{l \in S_A} AIB^l + \sum_{l \in S_X} XIB^l,

where AIB is the KL of a layer's neighbours from their prior (the sites ``aib_l``) and XIB that of its
code (``xib_l``). Cross-entropy at the site ``y`` stands for the first term.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_ib.core.recipe import Recipe, by_decay
from pyro_ib.core.sites import Fixed
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import Graph
from pyro_ib.graphs.nearest import leading_directions, unit_rows
from pyro_ib.graphs.plan import Plan, Sampling, chosen_layers, chosen_sampling
from pyro_ib.graphs.preparation import WeightedPreparation
from pyro_ib.guides.gib import TrustGuide
from pyro_ib.methods.gib_paper import PaperGIB
from pyro_ib.methods.graph_pair import AtMeans, GraphPair
from pyro_ib.models.gib import TrustModel
from pyro_ib.models.likelihoods import GaussianLikelihood, chosen_likelihood
from pyro_ib.nn.likeness import Sums
from pyro_ib.nn.spreading import NodeEncoder, Spreading
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

DRAWS, ALPHA = 32, 0.9


class GIB(GraphPair):
    """The Graph Information Bottleneck, which predicts the nodes of a graph whose edges may be partly wrong.

    Each node draws at random which of its *candidates* to listen to. Those are its neighbours and a few nodes
    with similar features. The messages are noisy codes of the nodes' features. Training charges for both in
    nats per node: the rate ``aib`` is the KL of the neighbour draws from their prior, and the rate ``xib`` is
    that of the codes. After a fit, ``edge_probabilities`` says which edges it trusts.

    ``model`` and ``guide`` take one ``torch_geometric`` ``Data`` or ``Batch``. ``fit`` trains on the labels
    in its ``train_mask``, and calibrates the probabilities on those in its ``val_mask``. This class has our
    own network and defaults, and ``GIB.paper`` builds the authors'.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        num_classes: The number of classes or labels; ``None`` for regression.
        neighbors: How a node draws. ``"bernoulli"`` tosses a coin for each candidate, and ``"categorical"``
            makes ``draws`` draws among them.
        edge_features: The width of ``data.edge_attr``, if it is to be read. ``edge_weight`` always is.
        multilabel: Whether a node can have any number of the classes; ``y`` is then [nodes, classes].
        outputs: The number of regression targets.
        max_rate: A budget for ``aib`` and ``xib`` together, in nats per node. They are then one rate,
            ``total``, and ``fit`` finds the β that holds it to the budget.
        depth: The number of layers. Each draws neighbours, judged by the state that the one before left.
        heads: How many separate sets of neighbours each layer draws.
        hops: The greatest distance along the graph at which a node is a candidate (T in the paper).
        latent: The width of each head's code.
        steps: How many times a layer passes messages along the neighbours that it drew.
        similar: How many of the nearest nodes by features each node has as extra candidates.
        draws: For categorical neighbours, the number of draws for each node, hop and head (k in the paper).
        alpha: For Bernoulli neighbours, the prior chance that a candidate is drawn.
        temperature: A positive number makes the draws soft, and the rate is then no bound. By default they
            are discrete.
        components: The number of Gaussians in the code's mixture prior.
        aib_layers: The layers, numbered from 1, whose neighbour draws are paid for; by default all.
        xib_layers: The layers that end in a code, which is paid for; by default the last but one, or the only
            one.
        dropout: The chance of dropping each feature in training.
        hub_degree: With several hops, no path to a further hop goes through a node with more neighbours than
            this.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> import pyro_ib as ib
        >>> data = KarateClub()[0]  # 34 nodes in 4 classes, of which one node each is labelled
        >>> del data.x  # The club's members have no features but their numbers.
        >>> pair = ib.GIB(in_features=0, num_classes=4)
        >>> history = ib.fit(pair, data, epochs=5, progress=False)
        >>> pair.predict(data).shape, pair.edge_probabilities(data).shape
        (torch.Size([34, 4]), torch.Size([156]))
        >>> list(pair.doubted_edges(data, count=3).columns)
        ['source', 'target', 'probability']
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int | None = None,
        neighbors: str = "bernoulli",
        *,
        edge_features: int = 0,
        multilabel: bool = False,
        outputs: int = 1,
        max_rate: float | None = None,
        depth: int = 2,
        heads: int = 1,
        hops: int = 1,
        latent: int = 16,
        steps: int = 5,
        similar: int = 5,
        draws: int = DRAWS,
        alpha: float = ALPHA,
        temperature: float | None = None,
        components: int = 10,
        aib_layers: Iterable[int] | None = None,
        xib_layers: Iterable[int] | None = None,
        dropout: float = 0.7,
        hub_degree: int = 200,
    ) -> None:
        aib_layers, xib_layers = chosen_layers(depth, aib_layers, xib_layers)
        arguments = dict(locals())
        sampling = chosen_sampling(neighbors, draws, alpha, temperature, Sampling(DRAWS, ALPHA, None))
        checks.unused("with one hop", hub_degree=hops == 1 and hub_degree != 200)
        checks.unused("without features", similar=not in_features and similar not in (0, 5))
        checks.unused("without a code", components=not xib_layers and components != 10)
        coins, width = sampling.draws is None, checks.count("heads", heads) * checks.count("latent", latent)
        # A deviation for each node would let the few numbers of a code give up on the hard nodes.
        likelihood = chosen_likelihood(width, num_classes, multilabel, outputs, varying=False)
        edge_features, similar = (
            checks.count("edge_features", edge_features, least=0),
            similar if in_features else 0,
        )
        prepare = WeightedPreparation(
            in_features, likelihood.targets, hops, hub_degree, not coins, similar, edge_features
        )
        plan = Plan(prepare, sampling, depth, aib_layers, xib_layers)
        inputs, dropout = in_features or reading.POSITION_WIDTH, checks.number("dropout", dropout, below=1)
        encoder = NodeEncoder(inputs, edge_features, width, dropout)
        spreading = Spreading(heads, checks.count("steps", steps), coins)
        if max_rate is None:
            beta = plan.for_rates(aib=0.01, xib=0.005)
            recipe = Recipe(
                beta,
                0.01,
                100,
                cosine=False,
                average=0.2,
                patience=1.0,
                monitor="log_loss",
                validate_every=10,
            )
        else:
            recipe = Recipe(None, 0.02, 300, monitor="log_loss", validate_every=30)
        super().__init__(
            TrustModel(plan, encoder, spreading, components, likelihood),
            TrustGuide(plan, encoder, spreading, one_rate=max_rate is not None),
            recipe,
            max_rate=max_rate,
        )
        self.record_arguments(arguments)

    @staticmethod
    @wraps(PaperGIB, assigned=("__doc__",), updated=())
    def paper(*args: Any, **kwargs: Any) -> PaperGIB:
        return PaperGIB(*args, **kwargs)

    def link_probabilities(self, data: Any, pairs: Any) -> Tensor:
        """Score pairs of nodes by the chance that a link between them would be kept, to rank missing links.

        The rest of the graph is taken as it is, so no pair's score depends on the others. It says how well a
        link would fit, and is no calibrated chance that the link exists.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            pairs: Node numbers, [2, pairs], with the sources in the first row and the targets in the second.

        Returns:
            Probabilities, [pairs].
        """
        plan, listed = self.model.plan, reading.node_pairs("pairs", pairs, reading.node_count(data))
        with self.evaluating():
            graph = plan.prepare.differentiable(data, self.like, listed)
            sites = self._at_means(graph)[1]
            layers = [
                sites[plan.neighbor_sites(n + 1)[0]]["infer"]["as_edge"].mean(0) for n in range(plan.depth)
            ]
            return graph.by_edge(torch.stack(layers).mean(0))[len(graph.places) - listed.shape[1] :]

    def screened(self, data: Any, training: bool) -> Any:
        data = self._data(data)
        if training and not isinstance(data, Graph):
            nodes, likelihood = reading.node_count(data), self.model.likelihood
            mask = reading.training_mask(data, nodes)
            if (y := reading.masked_targets(data, mask)) is not None:
                with pyro.validation_enabled(True):
                    y = likelihood.targets(y, nodes)
                likelihood.screen(y if isinstance(likelihood, GaussianLikelihood) else y[mask.to(y.device)])
        return data

    def adapt(self, graph: Graph) -> None:
        whole: Any = graph.whole
        encoder, spreading = self.guide.shared
        hop = whole.hops[0]
        if (linked := hop.weight > 0).any():
            spreading.unit.copy_(hop.weight[linked].median())
            if hop.edge_attr is not None:
                spread, mean = torch.std_mean(hop.edge_attr[linked], 0, correction=0)
                self.guide.attr_unit.copy_(torch.stack([mean, spread.where(spread > 0, 1)]))
        encoder.adapt(whole, spreading.weights(hop))
        self.guide.topics.adapt(whole.x, leading_directions(unit_rows(reading.as_rows(whole.x))))
        self.model.likelihood.adapt(whole.y)

    def parameter_groups(self, graph: Graph) -> list[dict[str, Any]]:
        # The few weights of the gate, of the noise and of the prior have far to go.
        quick = [
            *self.guide.gate.parameters(),
            *self.guide.log_scales.values(),
            *self.model.priors.parameters(),
        ]
        maps = [each for name, each in self.named_parameters() if name.endswith("linear.weight")]
        groups = by_decay(self, [(quick, 0.0), (maps, 2e-3)], 0.0)
        groups[0]["pace"] = 3.0
        return groups

    def calibrate(self, batches: Iterable[Inputs]) -> None:
        """Fit how far codes spread, and the likelihood's sharpness, each under a Normal prior around 0.

        Training labels are a poor judge of both, since a node's own features help to memorise its label.
        """
        model, parts, agreements, last = self.model, [], [], None
        for (graph,) in batches:
            if graph.whole is not last:
                # The epoch is judged on averaged weights, so doubt starts from what those make of this graph.
                agreements.append(self.guide.summary((last := graph.whole).to(self.device))[1])
                self.guide.usual.values[2] = Sums(*map(torch.cat, zip(*agreements, strict=True))).overall()
            known = reading.has_target(graph.y)
            parts.append((self._states(graph)[:, known], graph.y[known]))
        states, y = torch.cat([each[0] for each in parts], 1), torch.cat([each[1] for each in parts])
        shifts, temperatures = (
            each.clone().requires_grad_() for each in (model.spreading.shifts, model.temperatures)
        )
        search = torch.optim.LBFGS([shifts, temperatures], max_iter=12, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            fit = model.likelihood.log_prob(model.spreading.mixed(states, shifts), y, temperatures).sum()
            total = ((shifts.square().sum() + 0.1 * temperatures.square().sum()) / 2 - fit) / len(y)
            shifts.grad, temperatures.grad = torch.autograd.grad(total, [shifts, temperatures])
            return total.detach()

        search.step(loss)
        if shifts.isfinite().all() and temperatures.isfinite().all():
            model.spreading.shifts.copy_(shifts)
            model.temperatures.copy_(temperatures)

    def _embedding(self, graph: Graph) -> Tensor:
        return self.model.spreading.mixed(self._states(graph))

    def _states(self, graph: Graph) -> Tensor:
        with AtMeans():
            sites = pyro.poutine.trace(self.guide).get_trace(graph).nodes
        with Fixed({name: site["value"] for name, site in sites.items() if site["type"] == "sample"}):
            return self.model.states(graph, pyro.plate("nodes", graph.nodes, dim=-1))

    def _summarised(self, whole: Any) -> Graph:
        return replace(whole, summary=self.guide.summary(whole.to(self.device)))
