r"""Graph Information Bottleneck (Wu, Ren, Li and Leskovec, 2020), with our own network and defaults.

With D = (A, X), the bottleneck minimises :math:`-I(Y; Z_X^L) + \beta I(D; Z_X^L)`. Each layer draws
neighbours :math:`Z_A^l`, passes messages along them, and may draw a Gaussian code :math:`Z_X^l`. If
:math:`S_X` is not empty and :math:`S_A` holds every layer above it, then given the candidate sets

.. math:: I(D; Z_X^L) \le \sum_{l \in S_A} AIB^l + \sum_{l \in S_X} XIB^l,

where AIB is the KL of a layer's neighbours from their prior (the sites ``aib_l``) and XIB that of its
code (``xib_l``). Cross-entropy at the site ``y`` stands for the first term.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from itertools import islice
from typing import Any, Self

import pandas as pd
import pyro
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_ib.core.findings import Finding
from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.core.sites import Fixed, SiteTrace
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import Discount, Graph, Summary, WeightedGraph
from pyro_ib.graphs.evidence import graph_means
from pyro_ib.graphs.hetero import HeteroLayout
from pyro_ib.graphs.node_encoder import NodeEncoder
from pyro_ib.graphs.plan import Sampling, WeightedPlan, chosen_layers, chosen_sampling
from pyro_ib.graphs.preparation import WeightedPreparation
from pyro_ib.graphs.propagation import SIDE_WEIGHT, Propagation
from pyro_ib.guides.gib import Gate, GIBGuide
from pyro_ib.methods.gib_calibration import calibrate_decoder, with_validation_nodes
from pyro_ib.methods.gib_paper import PaperGIB
from pyro_ib.methods.graph_baselines import compared_with_plain_networks
from pyro_ib.methods.graph_pair import AtMeans, GraphPair
from pyro_ib.methods.shift_guard import Averages, Discounted, ShiftGuard
from pyro_ib.models.gib import GIBModel, Steps, departure_decay
from pyro_ib.models.likelihoods import GaussianLikelihood, chosen_likelihood
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

DRAWS, ALPHA = 32, 0.9
SIMILAR, COMPONENTS, HUB_DEGREE = 5, 10, 200
ENCODER_DECAY = 2e-3
REHEARSED_BATCHES = 32
"""The most batches of a loader that a rehearsal holds in memory."""
QUICK = 3.0
"""The factor on the learning rate of the few weights that have far to go."""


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
        in_features: The width of ``data.x``, or 0 for a graph without features. For a ``HeteroData``, a dict
            of each node type's width, as ``data.num_node_features`` is.
        num_classes: The number of classes or labels; ``None`` for regression.
        neighbors: How a node draws. ``"bernoulli"`` has a Bernoulli variable for each candidate, and
            ``"categorical"`` makes ``draws`` draws among them.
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
        alpha: For Bernoulli neighbours, the prior probability that a candidate is drawn.
        temperature: A positive number makes the draws soft, and the rate is then no bound. By default they
            are discrete.
        components: The number of Gaussians in the code's mixture prior.
        aib_layers: The layers, numbered from 1, whose neighbour draws are paid for; by default all.
        xib_layers: The layers that end in a code, which is paid for; by default the last but one, or the only
            one.
        dropout: The probability of dropping each feature in training. By default it is
            0.7 F / (F + 16 + n / 20), for F features and n labelled nodes.
        hub_degree: With several hops, no path to a further hop goes through a node with more neighbours than
            this.
        hidden: The width of the hidden layer by which the decoder departs from a mixture of the steps. With 0
            it reads that mixture alone, and can only smooth.
        gate_hidden: The width of the gate's hidden layer, which reads the states of an edge's two ends.
            With 0 the gate is linear in their similarities.
        shift_guard: Whether predictions discount the gate on a graph whose features are noisier, or whose
            linked nodes are less similar, than those of the graph that was fitted.
        labelled_type: For a ``HeteroData``, the type of node that has the labels.
        edge_types: For a ``HeteroData``, its ``edge_types``. The gate reads the type of each edge.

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

    model: GIBModel
    guide: GIBGuide

    def __init__(
        self,
        in_features: int | Mapping[str, int],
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
        similar: int = SIMILAR,
        draws: int = DRAWS,
        alpha: float = ALPHA,
        temperature: float | None = None,
        components: int = COMPONENTS,
        aib_layers: Iterable[int] | None = None,
        xib_layers: Iterable[int] | None = None,
        dropout: float | None = None,
        hub_degree: int = HUB_DEGREE,
        hidden: int = 32,
        gate_hidden: int = 0,
        shift_guard: bool = True,
        labelled_type: str | None = None,
        edge_types: Sequence[Sequence[str]] | None = None,
    ) -> None:
        aib_layers, xib_layers = chosen_layers(depth, aib_layers, xib_layers)
        arguments = dict(locals())
        sampling = chosen_sampling(neighbors, draws, alpha, temperature, Sampling(DRAWS, ALPHA, None))
        categorical = sampling.draws is not None
        checks.unused("with one hop", hub_degree=hops == 1 and hub_degree != HUB_DEGREE)
        checks.unused("without features", similar=not in_features and similar not in (0, SIMILAR))
        checks.unused("without a code", components=not xib_layers and components != COMPONENTS)
        width = checks.count("heads", heads) * checks.count("latent", latent)
        edge_features = checks.count("edge_features", edge_features, least=0)
        if dropout is not None:
            dropout = checks.number("dropout", dropout, below=1)

        layout = None
        if isinstance(in_features, Mapping):
            layout = HeteroLayout.chosen(in_features, labelled_type, edge_types, edge_features)
            in_features, edge_features = layout.columns, layout.edge_columns
        elif labelled_type is not None or edge_types is not None:
            raise ValueError(
                "labelled_type and edge_types need a dict of in_features, as data.num_node_features is"
            )

        # A standard deviation for each node would let the few numbers of a code give up on the hard nodes.
        likelihood = chosen_likelihood(width, num_classes, multilabel, outputs, varying=False)
        prepare = WeightedPreparation(
            in_features,
            likelihood.targets,
            hops,
            hub_degree,
            with_self=categorical,
            similar=similar if in_features else 0,
            edge_features=edge_features,
            layout=layout,
        )
        plan = WeightedPlan(prepare, sampling, depth, aib_layers, xib_layers)
        encoder = NodeEncoder(in_features or reading.POSITION_WIDTH, edge_features, width, dropout)
        propagation = Propagation(heads, checks.count("steps", steps), own_candidate=categorical)
        gate_hidden = checks.count("gate_hidden", gate_hidden, least=0)
        gate = Gate(heads, hops + bool(prepare.similar), edge_features, width, gate_hidden, sampling.alpha)
        hidden = checks.count("hidden", hidden, least=0)
        model = GIBModel(plan, encoder, propagation, likelihood, components, hidden)
        guide = GIBGuide(plan, encoder, propagation, gate, one_rate=max_rate is not None)
        super().__init__(model, guide, _recipe(plan, max_rate), max_rate=max_rate)
        self.shift_guard = ShiftGuard() if shift_guard else None
        self.record_arguments(arguments)

    @staticmethod
    @wraps(PaperGIB, assigned=("__doc__",), updated=())
    def paper(*args: Any, **kwargs: Any) -> PaperGIB:
        return PaperGIB(*args, **kwargs)

    def link_probabilities(self, data: Any, pairs: Any) -> Tensor:
        """Return, for any pairs of nodes, the probability that the gate would keep an edge between them.

        That is how useful such an edge would be for predicting the labels. It is neither the probability that
        the link exists nor a ranking of missing links. The rest of the graph is taken as it is, so no pair's
        result depends on the others.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            pairs: Node numbers, [2, pairs], with the sources in the first row and the targets in the second.

        Returns:
            Probabilities, [pairs].
        """
        plan = self.model.plan
        if plan.prepare.layout is not None:
            raise ValueError(
                "link_probabilities takes one type of edge; add the pairs and use edge_probabilities"
            )
        listed = reading.node_pairs("pairs", pairs, reading.node_count(data))
        with self.evaluating():
            graph = plan.prepare.differentiable(data, self.like, listed)
            _, guide = self._at_means(graph)
            by_layer = []
            for number in plan.layers:
                scores = guide[plan.neighbor_sites(number)[0]]["infer"]["scores"]
                as_similar = SIDE_WEIGHT * scores.candidates.similar
                of_unit_weight = replace(scores, similar_share=as_similar / (as_similar + 1))
                by_layer.append(of_unit_weight.probabilities().mean(0))
            return graph.by_edge(torch.stack(by_layer).mean(0))[len(graph.places) - listed.shape[1] :]

    def doubted_edges(self, data: Any, count: int | None = 20) -> pd.DataFrame:
        """List the edges that are trusted least, which are the first to inspect for mistakes.

        Args:
            data: A ``torch_geometric`` ``Data`` or ``Batch``. It need not be the graph that was trained on.
            count: How many edges to list; ``None`` for all. Self-loops are left out.

        Returns:
            A table of ``source``, ``target`` and ``probability``, least likely first, indexed by each edge's
            place in ``data.edge_index``. For a ``HeteroData`` it also has the ``type`` of each edge, and its
            ends are numbered within their own types.
        """
        table = super().doubted_edges(data, count)
        layout = self.model.plan.prepare.layout
        if layout is None:
            return table
        types, ends = layout.listed_edges(data)
        source, target = ends[:, table.index]
        return table.assign(source=source, target=target, type=[types[edge] for edge in table.index])

    # Running the model and the guide.

    def _predictive_guide(self, graph: Graph) -> Callable[[Graph], None]:
        assert isinstance(graph, WeightedGraph)
        discount = self._discount(graph)
        if discount is None:
            return self.guide
        return Discounted(discount, graph, self.model.plan.sampling)(self.guide)

    def _discount(self, graph: WeightedGraph) -> Discount | None:
        if graph.summary is not None:
            return graph.summary.discount
        part_of_fitted_graph = graph.origin is not None
        if self.shift_guard is None or part_of_fitted_graph:
            return None
        return self.shift_guard(Averages.of(graph, self.guide))

    def _summarised(self, whole: Graph) -> Graph:
        assert isinstance(whole, WeightedGraph)
        graph = whole.to(self.device)
        encoder, propagation = self.guide.shared
        codes = encoder(graph, propagation.edge_weights(graph.hops[0]))
        return replace(whole, summary=Summary(graph_means(codes, graph), self._discount(graph)))

    def _steps(self, graph: Graph) -> Steps:
        """Return what the decoder combines, with every draw at its mean."""
        assert isinstance(graph, WeightedGraph)
        guide = self._predictive_guide(graph)
        with AtMeans(), SiteTrace() as run:
            guide(graph)
        with Fixed({name: site["value"] for name, site in run.sites().items()}):
            return self.model.sample_steps(graph, pyro.plate("nodes", graph.nodes, dim=-1))

    def _embedding(self, graph: Graph) -> Tensor:
        return self.model.combined(self._steps(graph))

    # The hooks of ``fit``.

    def screened(self, data: Any, training: bool) -> Any:
        data = self._data(data)
        if training and not isinstance(data, Graph):
            nodes, likelihood = reading.node_count(data), self.model.likelihood
            mask = reading.training_mask(data, nodes)
            if (y := reading.masked_targets(data, mask)) is not None:
                if hasattr(data, "labelled_nodes"):  # The other types' nodes are no unlabelled rows.
                    mask = mask & (torch.arange(nodes, device=mask.device) < data.labelled_nodes)
                with pyro.validation_enabled(True):
                    y = likelihood.targets(y, nodes)
                likelihood.screen(y if isinstance(likelihood, GaussianLikelihood) else y[mask.to(y.device)])
        return data

    def rehearsal(self, data: Any) -> Any:
        if isinstance(data, DataLoader):
            split = [self.rehearsal(batch) for batch in islice(data, REHEARSED_BATCHES)]
            batches = [batch for batch in split if batch is not None]
            return DataLoader(batches, batch_size=None, shuffle=True) if batches else None  # type: ignore[arg-type]
        data = self._data(data)
        if isinstance(data, Graph):
            return None
        return with_validation_nodes(data, self.model.plan.prepare(data, self._like_on_cpu).y)

    def parameter_groups(self, graph: WeightedGraph) -> list[ParameterGroup]:
        guide, model = self.guide, self.model
        quick = [*guide.gate.parameters(), *guide.log_scales.values(), *model.priors.parameters()]
        # The likelihood's map is among these.
        maps = [each for name, each in self.named_parameters() if name.endswith("linear.weight")]
        groups: list[ParameterGroup] = [
            {"params": quick, "weight_decay": 0.0, "pace": QUICK},
            {"params": maps, "weight_decay": ENCODER_DECAY},
        ]
        if model.departure is not None:
            decay = departure_decay(len(guide.shared[0].linear.weight), int(self.labelled(graph.whole)))
            groups.append({"params": list(model.departure.parameters()), "weight_decay": decay})
        grouped = {each for group in groups for each in group["params"]}
        return [
            *groups,
            {"params": [each for each in self.parameters() if each not in grouped], "weight_decay": 0.0},
        ]

    def adapt(self, graph: WeightedGraph) -> None:
        whole = graph.whole.to(self.device)
        encoder, propagation = self.guide.shared
        hop, layout = whole.hops[0], self.model.plan.prepare.layout
        propagation.adapt(hop)
        if hop.edge_attr is not None and (hop.weight > 0).any():
            self.guide.gate.edge_scaler.adapt(hop.edge_attr[hop.weight > 0])

        blocks = [(slice(None), slice(0, len(encoder.linear.weight)))]
        if layout is not None:
            blocks = layout.blocks(reading.as_rows(whole.x))
        encoder.adapt(whole, propagation.edge_weights(hop), blocks, int(self.labelled(whole)))
        self.guide.feature_evidence.adapt(encoder.scaler.scaled(whole.x))
        if whole.y is not None:
            self.model.likelihood.adapt(whole.y)
        with self.evaluating():
            self.finish(whole)

    def carry_over(self, rehearsed: Self) -> None:
        self.model.propagation.shifts.copy_(rehearsed.model.propagation.shifts)
        self.model.temperatures.copy_(rehearsed.model.temperatures)
        if self.model.departure is not None and rehearsed.model.departure is not None:
            self.model.departure.log_gain.copy_(rehearsed.model.departure.log_gain)

    def calibrate(self, batches: Iterable[Inputs]) -> None:
        """Fit the shift guard's reference, and then the decoder's calibration, to the validation graphs."""
        graphs: list[WeightedGraph] = [inputs[0] for inputs in batches]
        self._fit_shift_guard({id(graph.whole): graph.whole for graph in graphs}.values())
        labelled = [(self._steps(graph), graph.y) for graph in graphs if graph.y is not None]
        calibrate_decoder(self.model, labelled)

    def finish(self, graph: WeightedGraph) -> None:
        self._fit_shift_guard([graph.whole])

    def _fit_shift_guard(self, graphs: Iterable[WeightedGraph]) -> None:
        if self.shift_guard is not None:
            self.shift_guard.fit([Averages.of(graph.to(self.device), self.guide) for graph in graphs])

    # The hooks of ``diagnose``.

    def comparisons(self, training: Inputs, held_out: Inputs) -> Iterator[Finding]:
        encoder, _ = self.guide.shared
        predicted = self.predict(held_out)
        return compared_with_plain_networks(
            encoder, self.model.likelihood, training[0], held_out[0], predicted
        )


def _recipe(plan: WeightedPlan, max_rate: float | None) -> Recipe:
    if max_rate is not None:
        return Recipe(learning_rate=0.02, epochs=300, monitor="log_loss", validate_every=30)
    return Recipe(
        beta=plan.for_rates(aib=0.01, xib=0.005),
        learning_rate=0.01,
        epochs=100,
        cosine=False,
        average=0.2,
        patience=1.0,
        monitor="log_loss",
        validate_every=10,
    )
