"""``SubgraphIB``: a prediction for a whole graph, such as a molecule, and what each part of it did.

The objective is in ``models/subgraph.py``, and the posterior in ``guides/subgraph.py``. A part costs nothing
at the prior's probability, so only what the prediction needs is kept for certain (Miao, Liu and Li, 2022).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyro
import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS, Draws
from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.graphs.collecting import Collector
from pyro_ib.graphs.collection import Graphs, Subgraph
from pyro_ib.guides.subgraph import SubgraphGuide
from pyro_ib.inference.beta import WarmUp
from pyro_ib.information.bounds import Bounds
from pyro_ib.information.novelty import NoveltyFeatures
from pyro_ib.methods.subgraph_contributions import (
    code_shares,
    empty_code,
    expected_target,
    start_from_ridge,
    target_shares,
)
from pyro_ib.models.likelihoods import GaussianLikelihood, chosen_likelihood
from pyro_ib.models.priors import MixturePrior
from pyro_ib.models.subgraph import SubgraphModel
from pyro_ib.nn.subgraph import GIN, OwnNetwork
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

if TYPE_CHECKING:
    from torch_geometric.explain import Explainer

WIDTH = 64
DEPTH = 3
DRAWS = 16
CERTAIN = 0.9
"""A node that is kept with a higher probability counts as kept for certain."""
QUANTITIES = ("I(G;S,Z) given the size of G", "I(Z;Y)", "I(G,S;Z)")
"""What the rate, the relevance and the bracket are bounds on."""


class SubgraphIB(Pair):
    """A bottleneck that predicts whole graphs, such as molecules, and shows what each part of them did.

    A gate keeps each edge or node at random, and the prediction is made from a noisy code of the subgraph
    that is left. Training charges for probabilities that depart from the prior's ``alpha``, so only what the
    prediction needs is kept for certain. ``edge_probabilities`` and ``node_probabilities`` say which parts
    are needed, and ``contributions`` how much each node raises or lowers the prediction.

    ``model`` and ``guide`` take a ``Data`` or a ``Batch``. Every other call also takes a list, a PyG dataset
    or a loader. Targets are the graphs' ``y``, with -1 or NaN where one is unknown. Where a number is only a
    bound, the graph's ``censored`` is -1 if the true value lies below it, and 1 if above.

    Args:
        in_features: The width of the graphs' ``x``, or 0 for graphs without it.
        num_classes: The number of classes or labels; ``None`` for regression.
        edge_features: The width of ``edge_attr``, if it is to be read. ``edge_weight`` always is.
        coins: What is kept or dropped. Under ``"edges"``, both directions of an edge share one Bernoulli
            variable, and a node stays with any of its edges. Under ``"nodes"``, an edge stays if both its
            ends do.
        alpha: The prior probability that a part is kept. What does not matter ends near it.
        multilabel: Whether a graph can have any number of the classes.
        outputs: The number of regression targets.
        network: Your own PyG module in place of the default network. It takes ``(x, edge_index)`` and, if it
            names them, ``edge_attr``, ``edge_weight`` and ``batch``, and returns features for each node. If
            it has an ``nn.Embedding``, integer features reach it as integers. Its weights are never reset.
        width: The width of the default network, a graph isomorphism network (GIN).
        depth: Its number of layers, which is how many edges far it sees.
        pooling: How nodes are summed up into a graph. ``"max"`` asks whether a pattern is there, ``"sum"``
            how often, and ``"mean"`` how much of the graph it makes up. Join several by ``+``; ``"both"`` is
            ``"max+sum"``. ``"+linear"`` adds a term in each kept node's own features, which for numbers
            starts as a ridge regression. By default classes get ``"max+sum+mean"``, and numbers
            ``"sum+mean+linear"``, or ``"sum+mean"`` with your own network.
        latent: The width of the code.
        components: The number of Gaussians in the code's mixture prior.

    Example:
        Paths of three nodes, whose class says whether the last one is marked.

        >>> import torch
        >>> from torch_geometric.data import Data
        >>> import pyro_ib as ib
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> graphs = [Data(torch.tensor([[0.0], [0.0], [y]]), path, y=y) for y in [0, 1] * 10]
        >>> pair = ib.SubgraphIB(in_features=1, num_classes=2)
        >>> history = ib.fit(pair, graphs, epochs=3, progress=False)
        >>> pair.predict(graphs[:2]).shape, pair.edge_probabilities(graphs[:2]).shape
        (torch.Size([2, 2]), torch.Size([8]))
    """

    model: SubgraphModel
    guide: SubgraphGuide
    item = "graph"
    parts: tuple[str, ...] = ("node", "edge")

    def __init__(
        self,
        in_features: int,
        num_classes: int | None = None,
        edge_features: int = 0,
        *,
        coins: str = "edges",
        alpha: float = 0.7,
        multilabel: bool = False,
        outputs: int = 1,
        network: nn.Module | None = None,
        width: int = WIDTH,
        depth: int = DEPTH,
        pooling: str | None = None,
        latent: int = 16,
        components: int = 10,
    ) -> None:
        arguments = dict(locals())
        pooling = pooling or _default_pooling(num_classes, own_network=network is not None)
        if coins not in ("edges", "nodes"):
            raise ValueError(f"coins must be 'edges' or 'nodes', not {coins!r}")
        pools = _pools(pooling)
        masks_nodes = coins == "nodes"
        alpha = checks.number("alpha", alpha, positive=True, below=1)
        latent = checks.count("latent", latent)
        edge_features = checks.count("edge_features", edge_features, least=0)
        node_features = checks.count("in_features", in_features, least=0) or 1

        body: GIN | OwnNetwork
        if network is None:
            body = GIN(
                node_features, edge_features, checks.count("width", width), checks.count("depth", depth)
            )
        else:
            checks.unused("beside your own network", width=width != WIDTH, depth=depth != DEPTH)
            body = OwnNetwork(network, node_features, edge_features)
        likelihood = chosen_likelihood(latent, num_classes, multilabel, outputs, varying=False)
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in body.modules())
        collect = Collector(in_features, edge_features, likelihood.targets, embeds, scaled=network is None)

        model = SubgraphModel(collect, masks_nodes, alpha, MixturePrior(latent, components), likelihood)
        guide = SubgraphGuide(collect, body, masks_nodes, pools, latent)
        beta = {"subgraph": WarmUp(5e-3, 0.3), "code": WarmUp(1e-3, 0.3)}
        recipe = Recipe(beta, 5e-3, epochs=(15, 80), steps=2000, batch_size=64, patience=1.0)
        super().__init__(model, guide, recipe, vectorize=True, full_batch=False)
        self.record_arguments(arguments, pooling=pooling)

    # What the pair answers.

    def predict(self, x: Any, draws: int = DRAWS, *, seed: int = 0) -> Tensor:
        """Predict the target of each graph, averaging over draws of its subgraph and its code.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.
            draws: How many draws to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            Class probabilities, [graphs, classes], or the predictive means of a regression.
        """
        return super().predict(x, draws, seed=seed)

    def contributions(self, data: Any, draws: int = DRAWS, *, seed: int = 0) -> Tensor:
        """Split each graph's prediction into a signed share for each of its nodes.

        A graph's shares add up to ``predict`` less ``baseline``, for the same ``draws`` and ``seed``. They
        are in the target's unit, or in probability for classes and labels. A node earns nothing in a draw
        that drops it.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.
            draws: How many draws to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            [nodes] for one number, and otherwise [nodes, targets] or [nodes, classes], graph after graph.
        """
        likelihood = self.model.likelihood

        def read(run: Pass) -> Variable:
            (graphs,) = run.inputs
            states, empty = self.guide.network(graphs), empty_code(self.guide)
            masks = run.guide["kept"]["value"].reshape(run.count, -1)
            codes = run.guide["z"]["value"].reshape(run.count, len(graphs), -1)
            in_codes = (
                code_shares(self.guide, graphs, states, *draw) for draw in zip(masks, codes, strict=True)
            )
            shares = [target_shares(likelihood, empty, each, graphs.nodes) for each in in_codes]
            return Variable("", "contribution", ("draw", "node", "target"), torch.stack(shares))

        source = Draws(self, self.inputs_for(data), checks.count("draws", draws), seed, shared=True)
        (shares,) = source.collect(lambda run: [read(run)], self.device).values()
        return shares.values.mean(0).reshape(-1, *self.baseline().shape)

    def baseline(self) -> Tensor:
        """Return the prediction for a subgraph with no node, from which ``contributions`` are counted.

        Returns:
            A tensor with the shape of one graph's prediction.
        """
        with self.evaluating():
            return expected_target(self.model.likelihood, empty_code(self.guide))[0]

    def as_module(self, draws: int = DRAWS, *, seed: int = 0) -> nn.Module:
        """Return ``predict`` as a module through which gradients reach the features of nodes and edges.

        The masks are 0 or 1, so the gradient is that of the prediction from the subgraphs that were drawn.

        Args:
            draws: How many draws to average over.
            seed: Decides the draws, which are the same at every call.

        Returns:
            A module that shares the pair's weights. It takes graphs as ``predict`` does, or ``(x, edge_index,
            edge_weight=None, edge_attr=None, batch=None)``. It returns the logarithm of ``predict`` for
            classes or labels, and ``predict`` itself for numbers.
        """
        from pyro_ib.methods.subgraph_pyg import GraphPredictor  # PyG is slow to import.

        return GraphPredictor(self, super().as_module(draws, seed=seed))

    def encode(self, x: Any) -> Tensor:
        """Return each graph's code as a point, to plot or to use as features.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            The code's means, [graphs, latent], averaged over 16 draws of the subgraph.
        """
        return self.expectation(Pass.encoded, x, DRAWS, 0)

    def posterior(self, x: Any) -> TorchDistribution:
        """Return the distribution of each graph's code, given one draw of its subgraph.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            A diagonal Normal with batch shape [graphs] and event shape [latent].
        """
        inputs = self.inputs_for(x)
        with self.evaluating():
            return Draws.once(self, inputs, shared=True).guide["z"]["fn"]

    def rates(self, x: Any, draws: int = DRAWS, *, seed: int = 0) -> Tensor:
        """Return what each graph's subgraph and code cost together, as their KL from their priors.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.
            draws: How many draws to average over.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A tensor of shape [graphs], in nats.
        """
        return super().rates(x, draws, seed=seed)

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = DRAWS,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Measure how much the subgraph and the code keep of a graph, and how much they say about its target.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.
            y: A target for each graph, in place of the graphs' own ``y``.
            draws: How many draws to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it.
            seed: Decides the random draws. The global random stream is left alone.
            groups: A label for each graph, such as its scaffold. Standard errors then count the groups.
            ordered: Whether the graphs are in time order, so that standard errors count blocks of them.

        Returns:
            A ``Bounds`` in nats per graph. Its ``rate`` is an upper bound on what is kept, given the number
            of parts. If the graphs have targets, its ``relevance`` is a lower bound on I(Z;Y).
        """
        inputs = self.checked(x) if y is None else self.inputs_for(x, y)
        measured = Measured(self, inputs, checks.count("draws", draws), seed, groups=groups, ordered=ordered)
        return measured.bounds(entropy, QUANTITIES)

    def edge_probabilities(self, data: Any) -> Tensor:
        """Return the probability that each edge is kept, which says how much the prediction needs it.

        What does not matter ends near ``alpha``, so rank the edges and do not cut them at 0.5.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            Probabilities, [edges], graph after graph, each in the order of its ``edge_index``.
        """
        return torch.cat([each.edges for each in self._probabilities(data)])

    def node_probabilities(self, data: Any) -> Tensor:
        """Return the probability that each node is kept, which says how much the prediction needs it.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            Probabilities, [nodes], graph after graph. Under ``coins="edges"`` a node has that of its
            likeliest edge.
        """
        return torch.cat([each.nodes for each in self._probabilities(data)])

    def _probabilities(self, data: Any) -> list[Subgraph]:
        (graphs,) = self.inputs_for(data)
        found = []
        with self.evaluating():
            for start in range(0, len(graphs), BATCH_ROWS):
                batch = graphs.take(slice(start, start + BATCH_ROWS)).to(self.device)
                posterior = self.guide.mask_posterior(batch, self.guide.network(batch))
                found.append(self.guide.subgraph(batch, posterior.probs))
        return found

    def as_explainer(self, **options: Any) -> "Explainer":
        """Wrap the pair as a PyG ``Explainer``, for PyG's metrics and drawings of explanations.

        Its model is the network that reads subgraphs, so PyG's fidelity metrics ask what that network makes
        of the explanation and of the rest. A multi-label pair has no explainer.

        Args:
            **options: Passed on to ``Explainer``, such as ``threshold_config``.

        Returns:
            An ``Explainer`` whose ``Explanation`` has ``edge_probabilities`` as its ``edge_mask``.
        """
        from pyro_ib.methods.subgraph_pyg import explainer  # PyG is slow to import.

        return explainer(self, self.edge_probabilities, self.node_probabilities, **options)

    # From a user's graphs to the argument of the model and the guide.

    def prepare(self, data: Any) -> Inputs:
        """Check graphs, and lay them end to end."""
        graphs = self._collected(self.guide.collect, data)
        if graphs.censored is not None and not isinstance(self.model.likelihood, GaussianLikelihood):
            raise ValueError("the graphs have censored targets, which are for a regression")
        return (graphs,)

    def inputs_for(self, x: Any, y: ArrayLike | None = None) -> Inputs:
        """The graphs' own targets are not read, so new graphs may hold anything as ``y``."""
        with self.running(), pyro.validation_enabled(True):
            graphs = self._collected(replace(self.guide.collect, targets=None), x)
            if y is not None:
                graphs = replace(graphs, y=self.model.likelihood.targets(y, len(graphs)).cpu(), censored=None)
        return (graphs,)

    def _collected(self, collect: Collector, data: Any) -> Graphs:
        if isinstance(data, tuple) and len(data) == 1:
            (data,) = data
        return collect(data, like=torch.empty(0, dtype=self.dtype, device="cpu"))

    # The hooks of ``fit``.

    def screened(self, data: Any, training: bool) -> Inputs:
        (graphs,) = self.checked(data)
        if training and graphs.y is not None:
            self.model.likelihood.screen(graphs.y)
        return (graphs,)

    def labelled(self, *inputs: Any) -> Tensor | int:
        (graphs,) = inputs
        return 0 if graphs.y is None else self.model.likelihood.labelled(graphs.y).sum()

    def adapt(self, graphs: Graphs) -> None:
        likelihood, linear = self.model.likelihood, self.guide.linear
        self.guide.network.adapt(graphs)
        if linear is not None:
            linear.adapt(graphs)
        if graphs.y is None:
            return
        likelihood.adapt(graphs.y)
        if linear is not None and isinstance(likelihood, GaussianLikelihood):
            start_from_ridge(linear, likelihood, graphs, graphs.y)

    def anneal(self, progress: float) -> None:
        """Move the training schedule on. ``fit`` calls it before each step, and so should a loop of your own.

        It holds the gate still for the first 15% of the run, makes the relaxed masks harder, and lowers their
        prior to ``alpha``.

        Args:
            progress: The share of the run that is done, from 0 to 1.
        """
        self.guide.anneal(progress)
        self.model.anneal(progress)

    # The hooks of ``novelty``, ``diagnose`` and ``to_arviz``.

    def novelty_features(self, inputs: Inputs) -> NoveltyFeatures:
        (graphs,) = inputs
        return super().novelty_features(inputs)._replace(rows=graphs.description())

    def findings(self, graphs: Graphs) -> Iterator[Finding]:
        probabilities = self.guide.mask_posterior(graphs, self.guide.network(graphs)).probs
        spread = probabilities.std(correction=0).item()
        certain = (self.guide.subgraph(graphs, probabilities).nodes > CERTAIN).float().mean().item()
        message = (
            f"{certain:.1%} of the nodes are kept with a probability over {CERTAIN}, "
            f"and the probabilities have a standard deviation of {spread:.3f}."
        )
        advice = None
        if certain > 0.9 and self.model.alpha < CERTAIN:
            advice = (
                "The subgraph keeps nearly everything, so the probabilities explain nothing. Read the "
                "contributions, or raise the beta of 'subgraph' if only a part of each graph should matter."
            )
        elif spread < 0.01:
            advice = "They rank nothing. Lower the beta of 'subgraph', or train for longer."
        yield Finding("subgraph", certain, message, advice)

    def variables(self, run: Pass) -> Iterator[Variable]:
        (graphs,) = run.inputs
        for group, sites in (("posterior", run.guide), ("prior", run.prior)):
            masks = sites["kept"]["value"].reshape(run.count, -1)
            subgraphs = [self.guide.subgraph(graphs, mask) for mask in masks]
            nodes = torch.stack([each.nodes for each in subgraphs])
            edges = torch.stack([each.edges for each in subgraphs])
            yield Variable(group, "kept", ("draw", "edge"), edges.to(torch.int8))
            yield Variable(group, "node_kept", ("draw", "node"), nodes.to(torch.int8))
            if group == "posterior":
                yield Variable(CHAINS, "edge_kept", ("draw", "edge"), edges)

        first_graph = run.rows.start or 0
        source, target = graphs.nodes.places[graphs.edge_index]
        yield Variable("constant_data", "edge_graph", ("edge",), graphs.edges.graph + first_graph)
        yield Variable("constant_data", "edge_source", ("edge",), source)
        yield Variable("constant_data", "edge_target", ("edge",), target)
        yield Variable("constant_data", "node_graph", ("node",), graphs.nodes.graph + first_graph)


def _default_pooling(num_classes: int | None, own_network: bool) -> str:
    """A user's network may read its features as codes, of which a linear term would make no sense."""
    if num_classes is not None:
        return "max+sum+mean"
    return "sum+mean" if own_network else "sum+mean+linear"


def _pools(pooling: str) -> frozenset[str]:
    pools = frozenset(["max", "sum"] if pooling == "both" else str(pooling).split("+"))
    of_states = pools - {"linear"}
    if not of_states or not of_states <= {"max", "sum", "mean"}:
        raise ValueError(
            "pooling must be 'max', 'sum', 'mean' or several joined by '+', perhaps with '+linear', "
            f"not {pooling!r}"
        )
    return pools
