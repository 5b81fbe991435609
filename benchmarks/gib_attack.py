"""An evasion attack that adapts to each model: PyG's PRBCD, and for GIB through the edge posterior."""

from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn
from torch_geometric.contrib.nn import PRBCDAttack
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.gib_robustness import accuracy, trained
from benchmarks.graph_baselines import sparse_if_it_pays
from pyro_ib.graphs import reading
from pyro_ib.graphs.evidence import COLUMNS, EDGE, SIMILAR, Evidence, Likeness, entries
from pyro_ib.nn.sparse import Pattern

BLOCK = 100_000


class RelaxedGIB(nn.Module):
    """A default Bernoulli GIB whose edges may be partly present. On whole edges it is the GIB itself.

    An edge counts by its weight times its posterior probability, so the gradient favours edges that
    the posterior would accept. Triangles, degrees and calibration follow the rounded graph.
    """

    def __init__(self, pair: ib.GIB, data: Data) -> None:
        super().__init__()
        self.pair, self.prepare = pair.requires_grad_(False), pair.model.plan.prepare
        self.likeness = Likeness.of(reading.feature_rows(data.x, data.num_features), self.prepare.similar)
        self.messages = pair.guide.layers[0].messages(pair._graph(data).x)

    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        nodes, edges = len(x), edge_index.numpy()
        links = reading.adjacency(edges[:, weight.detach().numpy() > 0.5], nodes)
        numbered = sparse.csr_array((np.arange(len(weight)) + 1, (edges[1], edges[0])), (nodes, nodes))
        hop = Pattern.of(reading.marks(numbered + self.likeness.nearest))
        target, source = hop.row.numpy(), hop.column.numpy()
        present = nn.functional.pad(weight, (1, 0))[entries(numbered, target, source)]
        similar = np.flatnonzero(entries(self.likeness.nearest, target, source))

        evidence = Evidence(links, self.likeness, self.prepare.hub_degree)
        as_edge = evidence(target, source, np.full(len(hop), EDGE))
        as_edge[:, list(COLUMNS).index("triangle")] = entries(links @ links, target, source) > 0
        as_similar = evidence(target[similar], source[similar], np.full(len(similar), SIMILAR))

        def draws(scorer: nn.Module) -> list[Tensor]:
            otherwise = torch.zeros(1, len(hop))
            otherwise[:, similar] = (scorer.weight @ torch.tensor(as_similar).T).sigmoid()
            return [otherwise.lerp((scorer.weight @ torch.tensor(as_edge).T).sigmoid(), present)]

        (first, second), scorers = self.pair.guide._all_layers, self.pair.guide.scorers
        code = first.gather(self.messages, [hop], draws(scorers[0]))
        return second.gather(second.messages(code), [hop], draws(scorers[1]))


def measure(arguments: Namespace, model: str, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, "Cora")
    target = fitted = trained(model, data, seed)
    if isinstance(fitted, ib.GIB):
        target = RelaxedGIB(fitted, data)
        whole = target(data.x, data.edge_index, torch.ones(data.num_edges)).softmax(-1)
        torch.testing.assert_close(whole, fitted.predict(data), atol=1e-4, rtol=0)
    attack = PRBCDAttack(target, BLOCK, loss="tanh_margin", log=False)
    budget = int(arguments.budget * data.num_edges / 2)
    edges = attack.attack(sparse_if_it_pays(data.x), data.edge_index, data.y, budget, data.test_mask)[0]
    return {
        "clean": accuracy(fitted, data),
        "attacked": accuracy(fitted, graphs.changed(data, edge_index=edges)),
    }


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--budget", type=float, default=0.1, help="the share of edges that may be flipped")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = [
        remembered(
            arguments.results / "gib_attack",
            {"budget": arguments.budget, "model": model, "seed": seed},
            partial(measure, arguments, model, seed),
        )
        for seed in arguments.seeds
        for model in ("GCN", "GIB, β = 0", "GIB-Bern")
    ]
    table = pd.DataFrame(runs).groupby("model", sort=False)[["clean", "attacked"]].agg(summary)
    print_table(
        f"Cora test accuracy (%), {arguments.budget:.0%} of edges flipped, seeds {arguments.seeds}", table
    )


if __name__ == "__main__":
    main()
