r"""A subgraph bottleneck for whole graphs, such as molecules: a prediction, and the part that decided it.

The guide tosses a coin for each bond or node of a graph G, and encodes only the subgraph S that is left:

.. math:: -E \log p(y \mid z) + \beta_S \, KL(q(S \mid G) \,\|\, \text{Bernoulli}(\alpha))
          + \beta_z \, E \, KL(q(z \mid G_S) \,\|\, r(z)).

A coin costs nothing at α, so only what the prediction needs is kept for certain (as in Miao, Liu and Li,
2022). The sites ``kept`` and ``z`` give the rates ``subgraph`` and ``code``.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.draws import BATCH_ROWS, Draws
from pyro_ib.core.findings import Finding
from pyro_ib.core.measuring import Measured
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.graphs.collection import Collector, Graphs
from pyro_ib.guides.subgraph import COLD, HOT, SubgraphGuide
from pyro_ib.inference.beta import WarmUp
from pyro_ib.information.bounds import Bounds
from pyro_ib.models.likelihoods import chosen_likelihood
from pyro_ib.models.priors import MixturePrior
from pyro_ib.models.subgraph import SubgraphModel
from pyro_ib.nn.subgraph import Kept, OwnNetwork, SumNetwork
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs
from pyro_ib.utils.screening import tamed

WIDTH, DEPTH, DRAWS = 32, 3, 16
FIRST_ALPHA, WAIT = 0.9, 0.15


class SubgraphIB(Pair):
    """A bottleneck that predicts whole graphs, such as molecules, and shows which part of each one decided.

    A gate tosses a coin for each edge or node, and the prediction is made from a noisy code of the part that
    is left. Training charges for coins that depart from their prior chance ``alpha``, so only what the
    prediction needs is kept for certain. ``edge_probabilities`` and ``node_probabilities`` are then the
    explanation.

    ``model`` and ``guide`` take a ``Data`` or a ``Batch``. Every other call also takes a list, a PyG dataset
    or a loader. Targets are the graphs' ``y``, with -1 or NaN where one is unknown.

    Args:
        in_features: The width of the graphs' ``x``, or 0 for graphs without it.
        num_classes: The number of classes or labels; ``None`` for regression.
        edge_features: The width of ``edge_attr``, if it is to be read. ``edge_weight`` always is.
        coins: What is kept or dropped. Under ``"edges"``, both directions of an edge share a coin, and a node
            stays with any of its edges. Under ``"nodes"``, an edge stays if both its ends do.
        alpha: The prior chance that a coin keeps its part. What does not matter ends near it.
        multilabel: Whether a graph can have any number of the classes.
        outputs: The number of regression targets.
        network: Your own PyG module in place of the default network. It takes ``(x, edge_index)`` and, if it
            names them, ``edge_attr``, ``edge_weight`` and ``batch``, and returns features for each node. Its
            weights are never reset.
        width: The width of the default network, a graph isomorphism network (GIN).
        depth: Its number of layers, which is how many edges far it sees.
        pooling: How nodes are summed up into a graph. ``"max"`` asks whether a pattern is there, ``"sum"``
            how often, and ``"both"`` does both. By default classes get the first and numbers the last.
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
    item, parts = "graph", ("node", "edge")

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
        pooling = pooling or ("both" if num_classes is None else "max")
        if coins not in ("edges", "nodes"):
            raise ValueError(f"coins must be 'edges' or 'nodes', not {coins!r}")
        if pooling not in ("max", "sum", "both"):
            raise ValueError(f"pooling must be 'max', 'sum' or 'both', not {pooling!r}")
        sizes = (
            checks.count("in_features", in_features, 0) or 1,
            checks.count("edge_features", edge_features, 0),
        )
        if network is None:
            body: Any = SumNetwork(*sizes, checks.count("width", width), checks.count("depth", depth))
        else:
            checks.unused("beside your own network", width=width != WIDTH, depth=depth != DEPTH)
            body = OwnNetwork(network, *sizes)
        likelihood = chosen_likelihood(
            checks.count("latent", latent), num_classes, multilabel, outputs, varying=False
        )
        collect, alpha = (
            Collector(in_features, edge_features, likelihood.targets),
            checks.number("alpha", alpha, positive=True, below=1),
        )
        beta = {"subgraph": WarmUp(5e-3, 0.3), "code": WarmUp(1e-3, 0.3)}
        super().__init__(
            SubgraphModel(collect, coins == "nodes", alpha, MixturePrior(latent, components), likelihood),
            SubgraphGuide(collect, body, coins == "nodes", pooling, latent),
            Recipe(beta, 5e-3, epochs=(5, 150), steps=1200, batch_size=64, patience=1.0),
            vectorize=True,
            full_batch=False,
        )
        self.record_arguments(arguments, pooling=pooling)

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

    def encode(self, x: Any) -> Tensor:
        """Return each graph's code as a point, to plot or to use as features.

        Args:
            x: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            The code's means, [graphs, latent], averaged over 16 draws of the subgraph.
        """
        return self.expectation(lambda run: run.expected("", run.guide["z"]), x, DRAWS, 0)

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

    def bounds(  # type: ignore[override]
        self, data: Any, draws: int = DRAWS, *, entropy: float | None = None, seed: int = 0
    ) -> Bounds:
        """Measure how much the subgraph and the code keep of a graph, and how much they say about its target.

        The figures hold for new graphs only if these were not trained on.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.
            draws: How many draws to average over.
            entropy: The entropy H(Y) of the target in nats, if you know it. Otherwise it is estimated from
                the targets. Under a Gaussian likelihood the relevance is then an estimate, which is a lower
                bound only when Y is Gaussian.
            seed: Decides the random draws. The global random stream is left alone.

        Returns:
            A ``Bounds`` in nats per graph. Its ``rate`` is an upper bound on what is kept, given the number
            of coins. If the graphs have targets, its ``relevance`` is a lower bound on I(Z;Y).
        """
        found = Measured(self, self.checked(data), checks.count("draws", draws), seed)
        return found.bounds(entropy, ("I(G;S,Z) given the number of coins", "I(Z;Y)", "I(G,S;Z)"))

    def edge_probabilities(self, data: Any) -> Tensor:
        """Return the chance that each edge is kept, which says how much the prediction needs it.

        What does not matter ends near ``alpha``, so rank the edges by their chances and do not cut at 0.5.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            Probabilities, [edges], graph after graph, each in the order of its ``edge_index``.
        """
        return self._chances(data).edges

    def node_probabilities(self, data: Any) -> Tensor:
        """Return the chance that each node is kept, which says how much the prediction needs it.

        Args:
            data: The graphs. A ``Data``, a ``Batch``, a list of ``Data``, a PyG dataset or a loader.

        Returns:
            Probabilities, [nodes], graph after graph. Under ``coins="edges"`` a node has that of its
            likeliest edge.
        """
        return self._chances(data).nodes

    def as_explainer(self, **options: Any) -> Any:
        """Wrap the pair as a PyG ``Explainer``, for PyG's metrics and drawings of explanations.

        Its model is the network that reads subgraphs, so PyG's fidelity metrics ask what that network makes
        of the explanation and of the rest. A multi-label pair has no explainer.

        Args:
            **options: Passed on to ``Explainer``, such as ``threshold_config``.

        Returns:
            An ``Explainer`` whose ``Explanation`` has ``edge_probabilities`` as its ``edge_mask``.
        """
        from pyro_ib.methods.subgraph_explainer import explainer  # PyG is slow to import.

        return explainer(self, **options)

    def _chances(self, data: Any) -> Kept:
        (graphs,), found = self.inputs_for(data), []
        with self.evaluating():
            for start in range(0, len(graphs), BATCH_ROWS):
                batch = graphs.take(slice(start, start + BATCH_ROWS)).to(self.device)
                found.append(self.guide.kept(batch, self.guide.coins(batch).probs[0]))
        return Kept(*map(torch.cat, zip(*found, strict=True)))

    def prepare(self, data: Any) -> Inputs:
        """Check graphs, and lay them end to end."""
        return self._collected(self.guide.collect, data)

    def inputs_for(self, x: Any, y: Any = None) -> Inputs:
        """A call that needs no target does not read one, so new graphs may hold anything as ``y``."""
        with pyro.validation_enabled(True):
            return self._collected(replace(self.guide.collect, targets=None), x)

    def _collected(self, collect: Collector, data: Any) -> Inputs:
        data = data[0] if isinstance(data, tuple) and len(data) == 1 else data
        return (collect(data, torch.empty(0, dtype=self.dtype, device="cpu")),)

    def screened(self, data: Any, training: bool) -> Inputs:
        (graphs,) = self.checked(data)
        if training and graphs.y is not None:
            self.model.likelihood.screen(graphs.y)
        parts = {"x": graphs.nodes, "edge_attr": graphs.edges, "edge_weight": graphs.edges}
        found: Any = {
            k: tamed(getattr(graphs, k), f"all graphs' {k}", owners=v.row) for k, v in parts.items()
        }
        return (replace(graphs, **found),)

    def labelled(self, *inputs: Any) -> Tensor | int:
        return 0 if inputs[0].y is None else self.model.likelihood.labelled(inputs[0].y).sum()

    def adapt(self, graphs: Graphs) -> None:
        self.guide.network.adapt(graphs)
        self.model.likelihood.adapt(graphs.y)  # type: ignore[arg-type]

    def anneal(self, progress: float) -> None:
        """Move the training schedule on. ``fit`` calls it before each step, and so should a loop of your own.

        It holds the gate still for the first 15% of the run, makes the soft draws harder, and lowers the
        coins' prior to ``alpha``.

        Args:
            progress: The share of the run that is done, from 0 to 1.
        """
        self.guide.temperature = HOT * (COLD / HOT) ** progress
        # Before the network can read a graph, the gate may learn to drop the very part that decides.
        self.guide.waiting = progress < WAIT
        alpha = self.model.alpha
        self.model.training_alpha = alpha + max(FIRST_ALPHA - alpha, 0) * max(1 - 2 * progress, 0)

    def findings(self, graphs: Graphs) -> Iterator[Finding]:
        spread = self.guide.coins(graphs).probs.std(correction=0).item()
        message = f"The chances of being kept have a deviation of {spread:.3f}."
        advice = "They rank nothing. If all are near 1, raise beta; if near alpha, lower it or train on."
        yield Finding("subgraph", spread, message, advice if spread < 0.01 else None)

    def variables(self, run: Pass) -> Iterator[Variable]:
        (graphs,), first = run.inputs, run.rows.start or 0
        for group, sites in (("posterior", run.guide), ("prior", run.prior)):
            draws = sites["kept"]["value"].reshape(run.count, -1)
            nodes, edges = map(torch.stack, zip(*(self.guide.kept(graphs, d) for d in draws), strict=True))
            yield Variable(group, "kept", ("draw", "edge"), edges.to(torch.int8))
            yield Variable(group, "node_kept", ("draw", "node"), nodes.to(torch.int8))
            if group == "posterior":
                yield Variable(CHAINS, "edge_kept", ("draw", "edge"), edges)
        source, target = graphs.nodes.places[graphs.edge_index]
        for name, values in {"graph": graphs.edges.row + first, "source": source, "target": target}.items():
            yield Variable("constant_data", f"edge_{name}", ("edge",), values)
        yield Variable("constant_data", "node_graph", ("node",), graphs.nodes.row + first)
