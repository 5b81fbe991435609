"""The default Graph IB of 0.1.0, kept so that its saved models answer the same and its runs can be finished.

Its neighbour posterior is a weighted sum of fixed evidence about each pair. The class keeps its name, and so
writes the files that it reads.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch import Tensor, nn

from pyro_ib.core.recipe import Recipe, by_decay
from pyro_ib.graphs.candidates import Preparation, class_labels
from pyro_ib.graphs.mixing import choose_restart
from pyro_ib.graphs.plan import Plan, chosen_layers, chosen_sampling
from pyro_ib.graphs.reading import POSITION_WIDTH
from pyro_ib.guides.gib_paper import EvidenceScorer, GIBGuide, NoisyCoder
from pyro_ib.methods import gib
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib_paper import GIBModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import Diffusion
from pyro_ib.utils import checks


class FirstGIB(gib.GIB):
    """Takes the arguments of ``ib.GIB`` that 0.1.0 had."""

    calibrate = None  # type: ignore[assignment]
    _embedding, _summary = GraphPair._embedding, GraphPair._summary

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
            in_features, class_labels(num_classes), hops, hub_degree, similar, categorical, with_evidence=True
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
        GraphPair.__init__(self, model, guide, recipe, max_rate=max_rate)
        self.record_arguments(arguments)

    def link_probabilities(self, data: Any, pairs: Any) -> Tensor:
        raise ValueError("a GIB saved by 0.1.0 has no link_probabilities; fit a new one")

    def as_module(self) -> nn.Module:
        raise ValueError("a GIB saved by 0.1.0 has no as_module; fit a new one")

    def scores(self, graph: Any) -> dict[str, Tensor]:
        found = super().scores(graph)
        # An easy graph is classified rightly long before its probabilities are right.
        return found | {"score": found["error"] + 1e-4 * found["log_loss"] * (found["error"] <= 0.05)}

    def adapt(self, graph: Any) -> None:
        layers = cast(Sequence[Diffusion], self.guide._all_layers)
        layers[0].linear.adapt(graph.x)
        with self.evaluating():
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
