"""Sets of small graphs, as training, validation and test lists. ``truth`` marks the edges that decide."""

import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import one_hot
from torch_geometric.data import Data

from pyro_ib.tables.tu import read_folder

Split = tuple[list[Data], list[Data], list[Data]]
SEED = 1
"""Of the generated sets. The defaults were chosen on those of seed 0."""
RING = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0)]
MOTIFS = {"cycle": RING, "house": [*RING, (1, 4)], "crane": [(0, 1), (1, 2), (2, 3), (3, 0), (4, 1), (4, 3)]}


def divided(graphs: list[Data], test: np.ndarray | None = None) -> Split:
    """A tenth validates, and a tenth, or the given ones, test."""
    order = np.random.default_rng(0).permutation(len(graphs))
    tenth = len(graphs) // 10
    rest, test = (
        (order[tenth:], order[:tenth]) if test is None else (order[~test[order]], np.flatnonzero(test))
    )
    return tuple([graphs[i] for i in part] for part in (rest[tenth:], rest[:tenth], test))


def hot(values: np.ndarray, kinds: int) -> torch.Tensor:
    return one_hot(torch.as_tensor(values, dtype=torch.long), kinds).float()


def molecules(folder: Path, name: str) -> Split:
    file = dict(np.load(folder / "graph_sets" / f"{name}.npz"))
    atoms, edges = (file[key].astype(int).tolist() for key in ("atoms", "edges"))
    index = torch.tensor(file["edge_index"].astype(np.int64))
    parts = zip(
        hot(file["atom"], 14).split(atoms),
        (index if len(index) == 2 else index.T).split(edges, 1),
        hot(file["bond"], 5).split(edges),
        torch.tensor(file["y"].astype(np.int64)),
        torch.tensor(file["truth"].astype(bool)).split(atoms),
        strict=True,
    )
    graphs = [
        Data(x, ends, bond, y, truth=truth[ends].all(0) & (y == 1)) for x, ends, bond, y, truth in parts
    ]
    return divided(graphs, file["test"].astype(bool))


def mutagenicity(folder: Path, marked_only: bool) -> Split:
    """The published figures leave out the mutagens that have no NO2 or NH2 group."""
    with (
        tempfile.TemporaryDirectory() as place,
        zipfile.ZipFile(folder / "graph_sets/Mutagenicity.zip") as file,
    ):
        file.extractall(place)
        read, marks = read_folder(Path(place)), np.loadtxt(Path(place, "Mutagenicity_edge_gt.txt"), bool)
    atoms, bonds, labels = (read.numbers(f"{kind}_labels")[:, 0] for kind in ("node", "edge", "graph"))
    graphs = []
    for (nodes, edges, ends), label in zip(read.members(), labels, strict=True):
        kinds, mutagen = np.sort(atoms[nodes][ends], 0), label == 0
        rule = torch.tensor(((kinds[0] == 1) | (kinds[0] == 3)) & (kinds[1] == 4))  # N-O and N-H.
        truth = torch.tensor(marks[edges] & mutagen)
        if truth.any() or not (mutagen and marked_only):
            parts = (
                hot(atoms[nodes], 14),
                torch.tensor(ends),
                hot(bonds[edges], 3),
                torch.tensor(int(mutagen)),
            )
            graphs.append(Data(*parts, truth=truth, rule=rule))
    return divided(graphs)


def proteins(folder: Path) -> Split:
    lines = iter([list(map(int, line.split())) for line in (folder / "graph_sets/PROTEINS.txt").open()][1:])
    graphs = []
    for nodes, label in lines:
        rows = [next(lines) for _ in range(nodes)]
        ends = torch.tensor([(node, other) for node, row in enumerate(rows) for other in row[2:]]).T
        graphs.append(Data(hot(np.array([row[0] for row in rows]), 3), ends, y=torch.tensor(label)))
    return divided(graphs)


def planted(base: list, motif: str, label: int, rng: np.random.Generator, noise: float = 0.0) -> Data:
    """Join a motif to a base by one edge, and add a share of random edges outside the motif."""
    size = int(np.max(base)) + 1
    extra = {tuple(sorted(rng.choice(size, 2, replace=False))) for _ in range(int(noise * len(base)))}
    base = [*({tuple(sorted(edge)) for edge in base} | extra), (rng.integers(size), size)]
    ends = torch.tensor(np.array([*base, *(np.array(MOTIFS[motif]) + size)])).T
    truth = (torch.arange(ends.shape[1]) >= len(base)).repeat(2)
    edge_index = torch.cat([ends, ends.flip(0)], 1)
    return Data(torch.ones(size + 5, 1), edge_index, y=torch.tensor(label), truth=truth)


def ba_2motifs(folder: Path) -> Split:
    """1,000 preferential-attachment trees of 20 nodes, each with a five-cycle or a house."""
    rng, graphs = np.random.default_rng(SEED), []
    for label in np.arange(1000) % 2:
        tree = [(0, 1)]
        for node in range(2, 20):
            tree.append((rng.choice(np.ravel(tree)), node))
        graphs.append(planted(tree, ("cycle", "house")[label], label, rng))
    return divided(graphs)


def spurious_motif(folder: Path, bias: float) -> Split:
    """The motif is the label. In training its base, a tree, ladder or wheel, matches it with chance ``bias``.

    In the validation and test graphs the base is random, and in the test graphs it is about thrice as large.
    Features are noise.
    """
    rng = np.random.default_rng(SEED)

    def graph(label: int, bias: float, large: bool) -> Data:
        kind = label if rng.random() < bias else (label + rng.integers(1, 3)) % 3
        if kind == 0:
            size = 2 ** rng.integers(*((4, 7) if large else (2, 5))) - 1
            base = [((node - 1) // 2, node) for node in range(1, size)]
        elif kind == 1:
            size = 2 * rng.integers(*((30, 50) if large else (8, 12)))
            base = [(n, n + 1) for n in range(0, size, 2)] + [(n, n + 2) for n in range(size - 2)]
        else:
            size = rng.integers(*((60, 80) if large else (15, 20)))
            base = [edge for n in range(1, size) for edge in ((0, n), (n, n % (size - 1) + 1))]
        found = planted(base, list(MOTIFS)[label], label, rng, 0.05)
        found.x = torch.tensor(rng.random((len(found.x), 4)), dtype=torch.float32)
        return found

    parts = ((9000, bias, False), (1500, 1 / 3, False), (1500, 1 / 3, True))
    return tuple([graph(n % 3, share, large) for n in range(count)] for count, share, large in parts)


SETS = {
    "Benzene": partial(molecules, name="benzene"),
    "Fluoride and carbonyl": partial(molecules, name="fluoride_carbonyl"),
    "BA-2Motifs": ba_2motifs,
    "Mutagenicity, marked": partial(mutagenicity, marked_only=True),
    "Mutagenicity, whole": partial(mutagenicity, marked_only=False),
    "Spurious-Motif 0.5": partial(spurious_motif, bias=0.5),
    "Spurious-Motif 0.9": partial(spurious_motif, bias=0.9),
    "PROTEINS": proteins,
}


@cache
def load(folder: Path, name: str) -> Split:
    return SETS[name](folder)
