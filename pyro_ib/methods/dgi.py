"""``DGI``: Deep Graph Infomax. Its objective is in ``models/dgi.py``."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib.core.findings import Finding
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.core.sites import base, traced
from pyro_ib.distributions.codes import code_distribution
from pyro_ib.graphs.patch_encoders import DEPTH, GCNEncoder, PatchEncoder
from pyro_ib.graphs.patch_sampling import LayerSampler, PatchSampler
from pyro_ib.graphs.patches import Corruption, PatchPreparation, PreparedGraph
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.graphs.smoothing import smoothed, whitened
from pyro_ib.guides.dgi import DGIGuide, GaussianHead
from pyro_ib.information.bounds import Bounds, Figure, divergence, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.information.units import group_numbers
from pyro_ib.methods.critic_checks import critic_finding, critic_gain, warn_at_chance
from pyro_ib.methods.dgi_encoders import FANOUT, chosen_preset, patch_width, takes
from pyro_ib.models.critics import GUESSING_LOSS
from pyro_ib.models.dgi import DGIModel
from pyro_ib.models.priors import NormalPrior
from pyro_ib.nn.spherical import SphericalHead, SphericalPrior
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs
from pyro_ib.utils.precision import as_float64

UNIT = "nats per node"


class DGI(Pair):
    """Node embeddings learnt without labels, by Deep Graph Infomax. The defaults are the paper's.

    An encoder sums up each node's surroundings as a vector, its patch. It learns by making the patches of the
    real graph easy to tell from those of a corrupted one. ``model`` and ``guide`` take one
    ``torch_geometric`` ``Data`` or ``Batch``.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        latent: The width of a patch: 512, or 2048 with the preset ``"tuned"``, or that of your encoder's.
        preset: Another recipe than the paper's for one small graph. ``"tuned"`` gives each node a Gaussian
            posterior that suits sparse features. ``"large_graph"`` is the paper's encoder
            for minibatches of sampled neighbours, and ``"many_graphs"`` its recipe for a set of graphs.
        edge_features: The width of ``data.edge_attr``, if it is to be read. ``edge_weight`` always is.
        dropout: The probability that the library's encoders drop each feature in training.
        gaussian: Whether patches are Gaussian, which gives a rate, a β and a posterior. Those of the
            preset ``"tuned"`` always are.
        prior: A module that returns their prior; by default a Normal around 0.
        encoder: Your own ``module(x, edge_index)``, giving [nodes, latent]. It is never reset.
            It gets ``edge_weight`` and ``edge_attr`` under those names.
        corruption: ``function(x, edge_index)``, giving a changed ``(x, edge_index)`` with as many nodes.
        readout: ``function(patches, batch)``, giving each graph's summary, [graphs, width].
        discriminator: ``module(patches, summaries)``, giving a logit for each node. A node's row of
            ``summaries`` is that of its own graph.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> from torch_geometric.data import Data
        >>> data = Data(x=torch.randn(20, 4), edge_index=torch.randint(20, (2, 60)))
        >>> pair = ib.DGI(4, latent=8)
        >>> history = ib.fit(pair, data, epochs=5, progress=False)
        >>> pair.encode(data).shape
        torch.Size([20, 8])
    """

    model: DGIModel
    guide: DGIGuide
    item = "node"
    predicts = False

    def __init__(
        self,
        in_features: int,
        latent: int | None = None,
        *,
        preset: str | None = None,
        edge_features: int = 0,
        dropout: float = 0.0,
        gaussian: bool = False,
        prior: nn.Module | None = None,
        encoder: nn.Module | None = None,
        corruption: Corruption | None = None,
        readout: Callable[[Tensor, Tensor], Tensor] | None = None,
        discriminator: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        arguments = dict(locals())
        width = checks.count("in_features", in_features, least=0) or POSITION_WIDTH
        chosen = chosen_preset(preset, encoder=encoder, corruption=corruption)
        gaussian = bool(gaussian) or chosen.unit is not None
        if prior is not None and not gaussian:
            raise ValueError("a prior needs gaussian=True: patches that are points have no rate")
        edge_features = checks.count("edge_features", edge_features, least=0)
        prepare = PatchPreparation(
            in_features,
            dense=encoder is not None or corruption is not None,
            edge_features=edge_features,
            weighted=encoder is None or takes(encoder, "edge_weight"),
            pooled=chosen.encoder is not GCNEncoder,
        )

        if encoder is None:
            latent = checks.count("latent", chosen.latent if latent is None else latent)
            encoder = chosen.encoder(width, latent, checks.number("dropout", dropout, below=1), edge_features)
        else:
            checks.unused("beside your own encoder", dropout=bool(dropout))
            latent = patch_width(encoder, width, edge_features, latent)

        if prior is None:
            prior = SphericalPrior(latent, chosen.unit) if chosen.unit else NormalPrior(latent)
        prior_width = code_distribution(prior(), "prior").event_shape[0]
        if prior_width != latent:
            raise ValueError(f"the prior has width {prior_width}, but the patches have {latent}")
        head: nn.Module | None = None
        if gaussian:
            head = SphericalHead(latent, chosen.unit) if chosen.unit else GaussianHead(latent)

        super().__init__(
            DGIModel(prepare, latent, prior, gaussian, readout, discriminator),
            DGIGuide(prepare, encoder, corruption, head, chosen.other_graph_dropout),
            chosen.recipe if gaussian else replace(chosen.recipe, beta=0.0),
        )
        self.record_arguments(arguments, latent=latent)

    def posterior(self, data: Any) -> TorchDistribution:
        """Return each node's posterior over its patch, which is a point unless the patches are Gaussian.

        Args:
            data: A graph or a batch of graphs, which need not be the one trained on.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> from torch_geometric.data import Data
            >>> data = Data(x=torch.randn(20, 4), edge_index=torch.randint(20, (2, 60)))
            >>> ib.DGI(4, 8, gaussian=True).posterior(data).stddev.shape
            torch.Size([20, 8])
        """
        graph = self.prepare(data)[0]
        with self.evaluating():
            return self.guide.posterior(self.guide.patches(graph))

    def encode(
        self,
        data: Any,
        smooth: int = 0,
        *,
        restart: float | None = None,
        whiten: bool = False,
        batch_size: int | None = None,
        fanout: Sequence[int | None] | None = None,
    ) -> Tensor:
        """Return the nodes' embeddings, [nodes, latent]: the patches H, or their posterior means.

        Args:
            data: A graph or a batch of graphs, which need not be the one trained on.
            smooth: If it is k > 0, return H + Â^k H, where Â averages over a node's neighbourhood. That helps
                where linked nodes are alike.
            restart: Smooth by personalised PageRank instead: at each of the ``smooth`` steps, a node takes
                this share from its own patch and the rest from its neighbourhood. Before and after, rows are
                centred on their mean over ``data`` and scaled to length 1.
            whiten: Last of all, shrink the directions in which linked nodes differ, so that a classifier
                with few labels leans on the others. They are multiplied by (S + 0.3 I)^(-1/2), where S is
                the scatter between linked nodes, with a largest eigenvalue of 1. Rows are centred and scaled
                as with ``restart``.
            batch_size: Encode this many nodes at a time, as ``fit`` does, and return the result on the CPU.
            fanout: With ``batch_size``, the neighbours to draw at each step outwards, as in ``fit``.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> from torch_geometric.data import Data
            >>> data = Data(x=torch.randn(20, 4), edge_index=torch.randint(20, (2, 60)))
            >>> ib.DGI(4, 8).encode(data, smooth=10, restart=0.2, whiten=True).shape
            torch.Size([20, 8])
        """
        smooth = checks.count("smooth", smooth, least=0)
        if restart is not None:
            restart = checks.number("restart", restart, below=1)
            if not smooth:
                raise ValueError("restart needs steps to restart from; give smooth too, such as smooth=10")
        if batch_size is None:
            checks.unused("without a batch_size", fanout=fanout is not None)
            graph = self.prepare(data)[0]
            patches = self.posterior(graph).mean
        else:
            sampler = self._sampler(data, fanout)
            graph = sampler.graph
            patches = torch.empty(graph.nodes, self.arguments["latent"], dtype=self.dtype, device="cpu")
            with self.evaluating():
                for nodes in sampler.ranges(batch_size):
                    patches[nodes] = self.guide.patches(sampler.batch(nodes).to(self.device)).cpu()
        patches = smoothed(patches, graph.links, smooth, restart) if smooth else patches
        return whitened(patches, graph.links) if whiten else patches

    def bounds(
        self,
        x: Any,
        y: ArrayLike | None = None,
        draws: int = 16,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Return an upper bound on what a node's Gaussian patch keeps of its surroundings.

        Args:
            x: A graph or a batch of graphs.
            y: It must be left out, since DGI has no target.
            draws: The draws that estimate the rate, if its KL from the prior has no closed form.
            entropy: It has no effect without a target.
            seed: Decides those draws.
            groups: A label for each node. Standard errors then count groups; by default they count the nodes
                of one graph, or the graphs of a batch.
            ordered: It has no effect, since nodes have no order.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> from torch_geometric.data import Data
            >>> pair = ib.DGI(4, 8, gaussian=True)
            >>> pair.bounds(Data(torch.randn(20, 4), torch.randint(20, (2, 60)))).rate.unit
            'nats per node'
        """
        if y is not None:
            raise ValueError("DGI has no target, so bounds takes the graph alone; give draws by name")
        checks.unused("without a target", entropy=entropy is not None)
        checks.unused("on the nodes of a graph", ordered=ordered is not None)
        if not self.model.stochastic:
            raise ValueError("patches that are points have no finite rate; build the pair with gaussian=True")
        draws = checks.count("draws", draws)
        posterior = self.posterior(x)
        units = _units(self.prepare(x)[0], groups)
        with self.evaluating(seed):
            prior = code_distribution(self.model.prior(), "prior")
            rates = torch.stack([divergence(posterior, prior, posterior.sample()) for _ in range(draws)])
        value, error = mean_and_error(rates.mean(0), units)
        rate = Figure("I(patch;Z)", value, "upper bound", error, unit=UNIT)
        return bracketed(Bounds(rate, None), posterior.mean, posterior.stddev, seed, units=units)

    # Hooks of ``Pair``. A sample or a batch is one ``PreparedGraph``.

    def prepare(self, data: Any) -> Inputs:
        """Check a graph and normalise its links, and return it as the arguments of model and guide."""
        graph = data[0] if isinstance(data, tuple) else data
        return (self.guide.prepare(graph, self.guide.like),)

    def sampler(
        self, data: Any, fanout: Sequence[int | None] | None, held_out: bool = False
    ) -> PatchSampler | None:
        return None if held_out else self._sampler(data, fanout)

    def _sampler(self, data: Any, fanout: Sequence[int | None] | None) -> PatchSampler:
        graph = self.guide.prepare(data, self.guide.like.cpu())
        if self.guide.prepare.pooled:
            return LayerSampler(graph, FANOUT if fanout is None else fanout, DEPTH)
        if fanout is None:
            fanout = () if isinstance(self.guide.encoder, PatchEncoder) else (10,)
        return PatchSampler(graph, fanout)

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        if not self.model.stochastic and recipe.beta != 0:
            raise ValueError(
                "beta weighs a rate, and patches that are points have none; build with gaussian=True"
            )
        if self.guide.other_graph_dropout is not None and sample[0].graphs < 2:
            raise ValueError(
                "the preset 'many_graphs' takes its negatives from another graph; "
                "give a Batch, or a DataLoader whose batch_size is at least 2"
            )

    def labelled(self, *inputs: Any) -> int:
        return inputs[0].nodes

    def adapt(self, *sample: Any, **unused: Any) -> None:
        graph: PreparedGraph = sample[0]
        if isinstance(self.guide.encoder, PatchEncoder):
            self.guide.encoder.adapt(graph.x, graph.edge_means)
        if isinstance(self.guide.head, GaussianHead):
            with self.evaluating():
                self.guide.head.adapt(self.guide.patches(graph))

    def review(self, row: Mapping[str, float], /, *sample: Any, **unused: Any) -> None:
        warn_at_chance(GUESSING_LOSS - row["distortion"], self.beta, "the training graph")

    def measure(self, data: Any, groups: ArrayLike | None = None) -> Bounds:
        bounds = self.bounds(data, groups=groups)
        (graph,) = self.prepare(data)
        with self.evaluating():
            model_sites, _ = traced(self.model, self.guide, graph)
        joint = as_float64(model_sites["joint"]["fn"].logits)
        shuffled = as_float64(base(model_sites["shuffled"]["fn"]).logits[:, 0])
        value, error = mean_and_error(joint + 1 - shuffled.exp(), _units(graph, groups))
        relevance = Figure("KL(clean ‖ corrupted patches) by NWJ", value, "lower bound", error, unit=UNIT)
        return replace(bounds, relevance=relevance)

    def findings(self, *inputs: Any, **unused: Any) -> Iterator[Finding]:
        model_sites, _ = traced(self.model, self.guide, *inputs)
        yield critic_finding(critic_gain(model_sites), self.beta)

    def variables(self, run: Pass) -> Iterator[Variable]:
        yield Variable("constant_data", "graph", ("node",), run.inputs[0].batch)
        exact, drawn = run.rate(exact=True), run.rate(exact=False)
        if exact and drawn:
            # The clean patches' rate at full weight; in the loss it shares that with the corrupted ones.
            yield Variable("constant_data", "rate", exact.dims, 2 * exact.values, averaged=True)
            yield Variable(CHAINS, "rate", drawn.dims, 2 * drawn.values)
            yield Variable(CHAINS, "probability", drawn.dims, run.model["joint"]["fn"].probs[None])


def _units(graph: PreparedGraph, groups: ArrayLike | None) -> Tensor | None:
    """Return what a standard error counts: the user's groups, the graphs of a batch, or else the nodes."""
    if groups is not None:
        return torch.from_numpy(group_numbers(groups, graph.nodes))
    return graph.batch.cpu() if graph.graphs > 1 else None
