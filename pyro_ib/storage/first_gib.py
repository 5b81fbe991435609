"""The Graph IB network of release 8e050f7, frozen so that its saved models give the same answers.

Its neighbour posterior is a weighted sum of fixed evidence about each pair of nodes, which is calibrated on
the graph itself: edges in triangles show what a sound edge looks like. It can be loaded, asked and saved
again, but not trained. Nothing here may change a result.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from scipy import sparse
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from pyro_ib.core.program import Program
from pyro_ib.core.recipe import Recipe
from pyro_ib.distributions.codes import diagonal_normal
from pyro_ib.graphs import reading
from pyro_ib.graphs.candidates import ALWAYS, EDGE, FAR, SELF, SIMILAR, Candidates, Graph
from pyro_ib.graphs.hops import without_hubs
from pyro_ib.graphs.plan import Plan, Sampling, without_node_axis
from pyro_ib.graphs.preparation import Preparation, edge_pairs, matrix_pairs
from pyro_ib.graphs.reading import Rows
from pyro_ib.guides.gib_paper import counted_nodes, neighbor_posterior
from pyro_ib.methods.graph_pair import GraphPair
from pyro_ib.models.gib_paper import PaperModel
from pyro_ib.models.priors import MixturePrior
from pyro_ib.nn.graph_layers import GraphLayer, NodeLinear
from pyro_ib.nn.sparse import Pattern, SparseRows
from pyro_ib.utils import checks

COLUMNS = 9
"""The kinds of evidence about a pair."""
MOST_SEARCHED = 50_000
"""The search for similar nodes is quadratic, so larger graphs get none."""
SMOOTHED_OVER = 20
COMPONENTS = 128
BLOCK = 1 << 23
"""The most numbers in one piece of work."""


class FirstGIB(GraphPair):
    """Takes the arguments that ``ib.GIB`` recorded in that release."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        neighbors: str,
        *,
        depth: int,
        heads: int,
        hops: int,
        latent: int,
        steps: int,
        similar: int,
        draws: int,
        alpha: float,
        temperature: float | None,
        components: int,
        aib_layers: Iterable[int],
        xib_layers: Iterable[int],
        dropout: float,
        hub_degree: int,
        max_rate: float | None = None,
    ) -> None:
        arguments = dict(locals())
        categorical = neighbors == "categorical"
        labels = partial(checks.labels, classes=num_classes)
        prepare = EvidencePreparation(in_features, labels, hops, hub_degree, categorical, similar)
        sampling = Sampling(draws if categorical else None, alpha, temperature)
        plan = Plan(prepare, sampling, depth, tuple(aib_layers), tuple(xib_layers))

        layers = []
        width = in_features or reading.POSITION_WIDTH
        for number in plan.layers:
            last = number == depth and number not in plan.xib_layers
            layers.append(Diffusion(width, num_classes if last else latent, heads, steps, categorical, last))
            width = heads * latent
        priors = {f"xib_{number}": MixturePrior(width, components) for number in plan.xib_layers}
        readout = nn.Linear(width, num_classes) if depth in plan.xib_layers else nn.Identity()
        guide = EvidenceGuide(plan, layers, width, one_rate=max_rate is not None)
        super().__init__(PaperModel(plan, layers, priors, readout), guide, max_rate=max_rate)
        self.record_arguments(arguments)

    def as_module(self, draws: int | None = None, *, seed: int = 0) -> nn.Module:
        raise ValueError("the first release's network has no gradient through its evidence; fit a new ib.GIB")

    def check_fit(self, recipe: Recipe, /, *sample: Any, **unused: Any) -> None:
        raise ValueError(
            "this is the Graph IB network of the first release (FirstGIB), which still predicts but can no "
            "longer be trained; fit a new ib.GIB"
        )


class EvidenceGuide(Program):
    """Draws neighbours by their evidence, and a Gaussian code around each state of S_X."""

    def __init__(self, plan: Plan, layers: Sequence["Diffusion"], width: int, one_rate: bool) -> None:
        super().__init__()
        self.plan = plan
        self.aib, self.xib = ("total", "total") if one_rate else ("aib", "xib")
        self.layers = nn.ModuleList(layers[: plan.last_code_layer])
        self.all_layers = tuple(layers)
        self.scorers = nn.ModuleList(nn.Linear(COLUMNS, layer.heads, bias=False) for layer in layers)
        self.coders = nn.ModuleDict({str(number): nn.Linear(width, width) for number in plan.xib_layers})

    def forward(self, data: Any) -> None:
        plan = self.plan
        graph = plan.prepare(data, next(self.parameters()))
        nodes = pyro.plate("nodes", graph.nodes, dim=-1)
        state = graph.x
        for number, layer in enumerate(self.all_layers, 1):
            neighbors = [self.sample_neighbors(number, hop, graph) for hop in range(len(graph.hops))]
            if number > plan.last_code_layer:
                continue
            state = layer.propagate(layer.messages(state), graph.hops, neighbors)
            if number in plan.xib_layers:
                loc = state.unsqueeze(-2)
                scale = nn.functional.softplus(self.coders[str(number)](loc)) + 1e-5
                infer = {"rate": self.xib, "per": graph.measured(), "dims": ["code_head", "latent"]}
                with nodes, counted_nodes(graph):
                    code = pyro.sample(f"xib_{number}", diagonal_normal(loc, scale).to_event(1), infer=infer)
                state = code.squeeze(-2)

    def sample_neighbors(self, number: int, hop: int, graph: Graph) -> Tensor:
        plan, candidates = self.plan, graph.hops[hop]
        assert isinstance(candidates, EvidenceCandidates)
        logits = self.scorers[number - 1](candidates.evidence).T
        if plan.sampling.draws is not None:
            logits = nn.functional.logsigmoid(logits) * (candidates.kind != SELF)
        posterior = neighbor_posterior(plan.sampling, logits, candidates)
        dims = [f"head_{number}", plan.candidate_dims[hop]]
        infer = {"rate": self.aib, "per": graph.measured(), "dims": dims}
        with poutine.mask(mask=number in plan.aib_layers):
            return without_node_axis(pyro.sample(plan.neighbor_sites(number)[hop], posterior, infer=infer))


class Diffusion(GraphLayer):
    """``steps`` times, each node takes the mean over its drawn neighbours and mixes in its own message.

    Args:
        own_candidate: Whether a node is among its own candidates; otherwise it always counts itself.
        last: Whether the heads are averaged into logits, and not joined and passed through a PReLU.
    """

    code_heads = 1

    def __init__(
        self, inputs: int, width: int, heads: int, steps: int, own_candidate: bool, last: bool
    ) -> None:
        super().__init__()
        self.heads = heads
        self.steps = steps
        self.own_weight = 0.0 if own_candidate else 1.0
        self.last = last
        self.linear = NodeLinear(inputs, heads * width, 0.0)
        self.restart = nn.Parameter(torch.zeros(heads, 1))
        self.bias = nn.Parameter(torch.zeros(width if last else heads * width))
        self.activation = nn.Identity() if last else nn.PReLU()

    def messages(self, state: Tensor | SparseRows) -> Tensor:
        return self.linear(state).unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def propagate(self, messages: Tensor, hops: Sequence[Pattern], draws: Sequence[Tensor]) -> Tensor:
        drawn = list(zip(hops, draws, strict=True))
        restart = self.restart.sigmoid()
        totals = torch.stack([hop.row_sums(draw) for hop, draw in drawn]).sum(0)
        share = (1 - restart) / (totals + self.own_weight)
        weighted = [(hop, draw * share.index_select(-1, hop.row)) for hop, draw in drawn]
        state = messages
        for _ in range(self.steps):
            kept = restart[..., None] * messages + self.own_weight * share[..., None] * state
            state = sum((hop.times(weights, state) for hop, weights in weighted), kept)
        if self.last:
            return state.mean(-3) + self.bias
        return self.activation(state.transpose(-2, -3).flatten(-2) + self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class EvidenceCandidates(Candidates):
    """``evidence`` is [candidates, COLUMNS]."""

    evidence: Tensor


@dataclass(frozen=True)
class EvidencePreparation(Preparation):
    """Adds each node's ``similar`` nearest nodes to its candidates, and the evidence about each pair."""

    similar: int

    def build(self, data: Any, nodes: int, dtype: torch.dtype) -> Graph:
        plain = super().build(data, nodes, dtype)
        edges = reading.edge_list(data, nodes)
        views, nearest = self._views_and_nearest(reading.feature_rows(data.x, self.features), nodes)
        batch = torch.from_numpy(reading.members(getattr(data, "batch", None), nodes))
        similar = matrix_pairs(nearest)
        similar = similar[batch[similar // nodes] == batch[similar % nodes]]

        pairs, is_loop = edge_pairs(edges, nodes)
        first, places = self.candidates(nodes, {SIMILAR: similar, EDGE: pairs})
        of_edges = torch.full(is_loop.shape, ALWAYS, device="cpu").masked_scatter_(~is_loop, places[EDGE])
        if self.with_self:
            of_edges[is_loop] = places[SELF][edges[0, is_loop.numpy()]]

        evidence = Evidence(reading.adjacency(edges, nodes), views, self.hub_degree)
        hops = (
            EvidenceCandidates(**vars(hop), evidence=evidence.about(hop).to(dtype))
            for hop in (first, *plain.hops[1:])
        )
        return Graph(nodes, plain.x, tuple(hops), of_edges)

    def _views_and_nearest(self, x: Rows | None, nodes: int) -> tuple[list[Rows], sparse.csr_array]:
        """Return two ways to compare nodes, and the matrix of each node's nearest."""
        none = sparse.csr_array((nodes, nodes))
        if x is None:
            return [], none
        rows = _unit_rows(x)
        if nodes <= MOST_SEARCHED:
            few, many = _nearest(rows, [self.similar, SMOOTHED_OVER])
            return [rows, _smoothed_components(rows, many)], few
        if self.similar:
            warnings.warn(
                f"a graph of more than {MOST_SEARCHED:,} nodes gets no similar nodes as candidates from the "
                "first release's network; fit a new ib.GIB",
                stacklevel=2,
            )
        return [rows, _smoothed_components(rows, none)], none


class Evidence:
    """Calibrates on a graph's edges, and then describes any pairs of its nodes."""

    def __init__(self, links: sparse.csr_array, views: Sequence[Rows], hub_degree: int) -> None:
        self.views = views
        self.triangles = _in_triangles(links, hub_degree)
        degree = np.diff(links.indptr)
        self.log_degree = np.log(np.maximum(degree, 1) / 4)
        self.centres, self.gains = np.zeros(2), np.zeros(2)
        self.dissimilarity = 0.0

        target, source = np.repeat(np.arange(len(degree)), degree), links.indices
        # Every edge counts a little as sound, for graphs with few triangles.
        weights = _entries(self.triangles, target, source) + 20 / max(links.nnz, 1)
        total = np.zeros(links.nnz)
        for index, rows in enumerate(views if links.nnz else ()):
            values = _cosines(rows, target, source)
            centre = np.average(values, weights=weights)
            std = np.sqrt(np.average((values - centre) ** 2, weights=weights)) + 1e-3
            informative = np.clip(centre / std / 0.7, 0, 1) ** 2
            self.centres[index], self.gains[index] = centre, informative / std
            self.dissimilarity += (
                informative * np.clip(0.85 - values.mean() / max(centre, 1e-6), 0, 0.2) / 0.4
            )
            total += (values - centre) * self.gains[index] / 2
        self.mean_similarity = np.bincount(target, total, len(degree)) / (degree + 1)

    def about(self, hop: Candidates) -> Tensor:
        """Return [candidates, COLUMNS]."""
        target, source, kind = hop.row.numpy(), hop.column.numpy(), hop.kind.numpy()
        scores = np.zeros((2, len(kind)))
        for index, rows in enumerate(self.views):
            scores[index] = (_cosines(rows, target, source) - self.centres[index]) * self.gains[index]
        linked, similar = (kind == EDGE) | (kind == FAR), kind == SIMILAR
        columns = [
            kind == EDGE,
            similar,
            kind == FAR,
            *(linked * scores.clip(-3, 3)),
            _entries(self.triangles, target, source),
            linked * self.dissimilarity,
            linked * self.log_degree[target],
            similar * self.mean_similarity[target],
        ]
        return torch.from_numpy(np.stack(columns, 1, dtype=np.float32))


def _entries(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return matrix[rows.copy(), columns.copy()] if len(rows) else np.zeros(0, matrix.dtype)


def _in_triangles(links: sparse.csr_array, hub_degree: int) -> sparse.csr_array:
    """Mark the edges whose ends share a neighbour that is no hub, whichever way its edges point."""
    both = reading.nonzero_pattern(links + links.T)
    onward, step = without_hubs(both, hub_degree), 4096
    blocks = [(both[i : i + step] @ onward) * links[i : i + step] for i in range(0, links.shape[0], step)]
    return reading.nonzero_pattern(sparse.vstack(blocks))


def _unit_rows(x: Rows) -> Rows:
    """Weigh sparse columns by rarity or standardise dense ones, and give each row length 1."""
    if isinstance(x, np.ndarray):
        x = x.astype(np.float64)
        std = x.std(0)
        return normalize((x - x.mean(0)) / np.where(std > 0, std, 1)).astype(np.float32)
    rarity = np.log((1 + x.shape[0]) / (1 + np.bincount(x.indices, minlength=x.shape[1])))
    return sparse.csr_array(normalize(x @ sparse.diags_array(rarity)), dtype=np.float32)


def _nearest(rows: Rows, counts: list[int]) -> list[sparse.csr_array]:
    """Return, for each count, the matrix whose row v has a 1 for at most that many nodes nearest to v.

    Nodes that tie for the last place are all left out, as are those with no similarity at all.
    """
    nodes = rows.shape[0]
    found = min(max(counts) + 1, nodes)
    values = torch.full((nodes, max(counts) + 1), -1.0, device="cpu")
    places = torch.zeros(nodes, found, dtype=torch.long, device="cpu")
    product = _product_with(rows)
    for block in torch.arange(nodes, device="cpu").split(max(1, BLOCK // max(rows.shape))):
        cosines = product(rows[block[0] : block[-1] + 1])
        cosines[torch.arange(len(block), device="cpu"), block] = -1
        values[block, :found], places[block] = cosines.topk(found)
    matrices = []
    for count in counts:
        node, rank = (values[:, :found] > values[:, count, None].clamp(min=0) + 1e-5).nonzero().T
        pairs = (node.numpy(), places[node, rank].numpy())
        matrices.append(sparse.csr_array((np.ones(len(node), np.float32), pairs), (nodes, nodes)))
    return matrices


def _product_with(rows: Rows) -> Callable[[Rows], Tensor]:
    """Return the function that gives some rows' products with all of ``rows``."""
    if isinstance(rows, np.ndarray):
        return lambda part: torch.from_numpy(part) @ torch.from_numpy(rows).T
    columns = sparse.csr_array(rows.T)
    if rows.shape[0] * rows.shape[1] > 4 * BLOCK:
        return lambda part: torch.from_numpy((part @ columns).toarray())
    dense = np.ascontiguousarray(columns.toarray())
    return lambda part: torch.from_numpy(part @ dense)


def _smoothed_components(rows: Rows, nearest: sparse.csr_array) -> np.ndarray:
    """Return unit rows averaged twice over their nearest nodes, in their leading directions."""
    if rows.shape[1] > COMPONENTS:
        basis = np.random.default_rng(0).standard_normal((rows.shape[1], COMPONENTS), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        rows = rows @ basis
    dense = rows if isinstance(rows, np.ndarray) else rows.toarray()
    mean = normalize(nearest + sparse.eye_array(len(dense), dtype=np.float32), "l1")
    smooth = mean @ (mean @ dense)
    centred = smooth - smooth.mean(0, dtype=np.float64)
    # Rows that differ by rounding alone must not be stretched to length 1.
    return (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-4)).astype(np.float32)


def _cosines(rows: Rows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the product of each pair of rows, less its mean over all pairs."""
    nodes = rows.shape[0]
    width = rows.shape[1] if isinstance(rows, np.ndarray) else rows.nnz // nodes + 1
    step = max(1, BLOCK // (4 * width))
    blocks = (slice(start, start + step) for start in range(0, len(first), step))
    parts = [(rows[first[block]] * rows[second[block]]).sum(1) for block in blocks]
    mean = rows.mean(0, dtype=np.float64)
    between_others = (nodes**2 * (mean @ mean) - (rows * rows).sum()) / max(nodes * (nodes - 1), 1)
    return np.concatenate([np.zeros(0), *parts]) - between_others
