r"""Deep Graph Infomax (Veličković, Fedus, Hamilton, Liò, Bengio and Hjelm, 2019).

An encoder turns each node's surroundings into a patch h, and a readout turns a graph's patches into
a summary s. A critic D learns to tell the graph's patches from those of a corrupted copy:

.. math:: L = -\frac{1}{N} \sum_v \log D(h_v, s) - \frac{1}{N} \sum_v \log (1 - D(\tilde h_v, s)).

These are the sites ``joint`` and ``shuffled``; the paper's loss is half their sum. With Gaussian
patches, the sites ``z`` and ``z_corrupted`` add β times their mean KL from a prior.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_ib import checks
from pyro_ib.distributions.codes import code_law
from pyro_ib.graphs.patches import PatchPreparation
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.graphs.sampling import PatchSampler
from pyro_ib.guides.dgi import Corruption, DGIGuide, GCNEncoder
from pyro_ib.information.bounds import Bounds, Figure, divergence, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.inputs import Inputs
from pyro_ib.models.critic import CHANCE, critic_finding, critic_gain, warn_at_chance
from pyro_ib.models.dgi import DGIModel
from pyro_ib.models.priors import NormalPrior
from pyro_ib.pair import Pair
from pyro_ib.protocols import CHAINS, Finding
from pyro_ib.recipe import Recipe
from pyro_ib.screening import tamed_graph
from pyro_ib.tracing.passes import Pass, Variable
from pyro_ib.tracing.sites import traced


class DGI(Pair):
    """Node embeddings learnt without labels. The defaults are the paper's.

    ``model`` and ``guide`` take one ``torch_geometric`` ``Data`` or ``Batch``.

    Args:
        in_features: The width of ``data.x``, or 0 for a graph without features.
        latent: The width of a patch: 512, or that of your encoder's.
        edge_features: The width of ``data.edge_attr``, if it is to be read. ``edge_weight`` always is.
        dropout: The chance that the default encoder drops each feature in training.
        gaussian: Whether patches are Gaussian, which gives a rate, a β and a posterior.
        prior: A module that returns their prior; by default the standard Normal.
        encoder: Your own ``module(x, edge_index)``, giving [nodes, latent]. It is never reset.
            It gets ``edge_weight`` and ``edge_attr`` under those names.
        corruption: ``function(x, edge_index)``, giving a changed ``(x, edge_index)`` with as many nodes.
        readout: ``function(patches, batch)``, giving [graphs, width].
        discriminator: ``module(patches, summaries)``, giving a logit for each node. A node's row of
            ``summaries`` is that of its own graph.
    """

    model: DGIModel
    guide: DGIGuide
    item = "node"
    predict = property()  # It has no target, and hasattr says so.

    def __init__(
        self,
        in_features: int,
        latent: int | None = None,
        *,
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
        if prior is not None and not gaussian:
            raise ValueError("a prior needs gaussian=True: patches that are points have no rate")
        edge_features, dense = (
            checks.count("edge_features", edge_features, least=0),
            (encoder, corruption) != (None, None),
        )
        prepare = PatchPreparation(
            in_features, dense, edge_features, encoder is None or _takes(encoder, "edge_weight")
        )
        if encoder is None:
            latent = checks.count("latent", 512 if latent is None else latent)
            encoder = GCNEncoder(width, latent, checks.number("dropout", dropout, below=1), edge_features)
        else:
            checks.unused("beside your own encoder", dropout=bool(dropout))
            latent = _patch_width(encoder, width, edge_features, latent)
        prior = NormalPrior(latent) if prior is None else prior
        if (found := code_law(prior(), "prior").event_shape[0]) != latent:
            raise ValueError(f"the prior has width {found}, but the patches have {latent}")
        guide = DGIGuide(prepare, encoder, corruption, nn.Linear(latent, latent) if gaussian else None)
        model = DGIModel(prepare, latent, prior, bool(gaussian), readout, discriminator)
        recipe = Recipe(1e-4 if gaussian else 0.0, 1e-3, 10_000, cosine=False, until_flat=20, patience=0.002)
        super().__init__(model, guide, recipe)
        self._built_from(arguments, latent=latent)

    def posterior(self, data: Any) -> TorchDistribution:
        """Return each node's posterior: a point, unless the pair is ``gaussian``. Any graph will do."""
        graph = self.prepare(data)[0]
        with self._evaluating():
            return self.guide.law(self.guide.patches(graph))

    def encode(
        self,
        data: Any,
        smooth: int = 0,
        *,
        batch_size: int | None = None,
        fanout: Sequence[int | None] | None = None,
    ) -> Tensor:
        """Return the patches H, or their means, [nodes, latent].

        Args:
            smooth: If it is k > 0, return H + Â^k H, which helps where linked nodes are alike.
            batch_size: Encode this many nodes at a time, as ``fit`` does, and return the result on the CPU.
        """
        if batch_size is None:
            checks.unused("without a batch_size", fanout=fanout is not None)
            graph = self.prepare(data)[0]
            patches = self.posterior(graph).mean
        else:
            sampler = self.sampler(data, fanout)
            graph, patches = (
                sampler.graph,
                torch.empty(len(sampler.seeds), self._arguments["latent"], dtype=self._dtype),
            )
            with self._evaluating():
                for nodes in sampler.ranges(batch_size):
                    patches[nodes] = self.guide.patches(sampler.batch(nodes).to(self._device)).cpu()
        spread = patches
        for _ in range(checks.count("smooth", smooth, least=0)):
            spread = graph.links.pattern.times(graph.links.values, spread)
        return patches + spread if smooth else patches

    def bounds(  # type: ignore[override]
        self, data: Any, draws: int = 16, *, seed: int = 0
    ) -> Bounds:
        """Return an upper bound on what a node's Gaussian patch keeps of its surroundings."""
        if not self.model.stochastic:
            raise ValueError("patches that are points have no finite rate; build the pair with gaussian=True")
        law, draws = self.posterior(data), checks.count("draws", draws)
        with self._evaluating(seed):
            value, error = mean_and_error(self._rates(law, draws))
        found = Bounds(Figure("I(patch;Z)", value, "upper bound", error, unit="nats per node"), None)
        return bracketed(found, law.mean, law.stddev, seed)

    def measure(self, data: Any) -> Bounds:
        bounds, graph = self.bounds(data), self.prepare(data)[0]
        with self._evaluating():
            sites = traced(self.model, self.guide, graph)[1]
            joint, shuffled = self.model.logits(sites["z"]["value"], sites["z_corrupted"]["value"], graph)
        value, error = mean_and_error(joint.double() + 1 - shuffled.double().exp())
        name = "KL(clean ‖ corrupted patches) by NWJ"
        return replace(bounds, relevance=Figure(name, value, "lower bound", error, unit=bounds.rate.unit))

    def _rates(self, law: TorchDistribution, draws: int) -> Tensor:
        prior = code_law(self.model.prior(), "prior")
        return torch.stack([divergence(law, prior, law.sample()) for _ in range(draws)]).mean(0)

    def prepare(self, data: Any) -> Inputs:
        """Return a graph with its links normalised."""
        return (self.guide.prepare(data[0] if isinstance(data, tuple) else data, self.guide.like),)

    def screened(self, data: Any, training: bool) -> Any:
        data = data[0] if isinstance(data, tuple) else data
        return tamed_graph(data, self._dtype) if hasattr(data, "num_nodes") else data

    def sampler(self, data: Any, fanout: Any, held_out: bool = False) -> Any:
        if fanout is None:
            fanout = () if isinstance(self.guide.encoder, GCNEncoder) else (10,)
        return None if held_out else PatchSampler(self.guide.prepare(data, self.guide.like.cpu()), fanout)

    def labelled(self, *inputs: Any) -> int:
        return inputs[0].nodes

    def check_fit(self, recipe: Recipe, graph: Any) -> None:
        if not self.model.stochastic and recipe.beta != 0:
            raise ValueError(
                "beta weighs a rate, and patches that are points have none; build with gaussian=True"
            )

    def adapt(self, graph: Any) -> None:
        if isinstance(self.guide.encoder, GCNEncoder):
            self.guide.encoder.adapt(graph.x, graph.edge_means)

    def review(self, row: Mapping[str, float], *sample: Any) -> None:
        warn_at_chance(CHANCE - row["distortion"], self.beta, "the training graph")

    def findings(self, graph: Any) -> Iterator[Finding]:
        yield critic_finding(critic_gain(traced(self.model, self.guide, graph)[0]), self.beta)

    def variables(self, run: Pass) -> Iterator[Variable]:
        yield Variable("constant_data", "graph", ("node",), run.inputs[0].batch)
        if self.model.stochastic:
            # The clean patches' rate at full weight; in the loss it shares that with the corrupted ones.
            for group, exact in (("constant_data", True), (CHAINS, False)):
                rate: Any = run.rate(exact)
                yield Variable(group, "rate", rate.dims, 2 * rate.values, averaged=exact)
            yield Variable(CHAINS, "probability", rate.dims, run.model["joint"]["fn"].probs[None])


def _takes(encoder: nn.Module, name: str) -> bool:
    return name in inspect.signature(encoder.forward).parameters


def _patch_width(encoder: nn.Module, features: int, edge_features: int, latent: int | None) -> int:
    """Run a user's encoder on two nodes. A copy does it, since a layer may cache the graph it sees."""
    if any(map(nn.parameter.is_lazy, encoder.parameters())):
        raise ValueError("the encoder has lazy layers; give their sizes, or run it once first")
    like = next(encoder.parameters(), torch.empty(0))
    edges = torch.tensor([[0, 1], [1, 0]], device=like.device)
    if edge_features and not _takes(encoder, "edge_attr"):
        raise ValueError("with edge_features, the encoder's forward needs an argument named edge_attr")
    values = {"edge_weight": like.new_ones(2)} if _takes(encoder, "edge_weight") else {}
    values |= {"edge_attr": like.new_zeros(2, edge_features)} if edge_features else {}
    try:
        with torch.no_grad():
            found = copy.deepcopy(encoder).eval()(like.new_zeros(2, features), edges, **values).shape[-1]
    except (TypeError, AttributeError) as error:
        hint = "; if it needs edge_attr, give edge_features=" * (not edge_features)
        raise ValueError(f"the encoder cannot be called on x and edge_index{hint} ({error})") from error
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the encoder cannot take {features} features a node: {reason}") from error
    if latent not in (None, found):
        raise ValueError(f"latent is {latent}, but the encoder gives {found} numbers a node")
    return found
