"""MIB on the RNA and the surface proteins of blood cells (CITE-seq): few-label probes, and retrieval."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist

from benchmarks.common import options, print_table, remembered, summary
from benchmarks.mib_views import LINEAR, Encoders, Set, cca, mib, probes, retrieval, split

CANDIDATES = {
    "raw view": LINEAR["raw view"],
    "PCA": LINEAR["PCA"],
    "tuned CCA": [partial(cca, width=width, ridge=ridge) for width in (3, 5, 10) for ridge in (0.1, 1, 10)],
}
BETAS = {"β = 0": 0.0, "MIB": None}


@cache
def cells(folder: Path) -> tuple[Set, Set]:
    """Return log counts: RNA scaled to the median cell's total, and proteins less their mean in the cell."""
    stored = np.load(folder / "multiview" / "citeseq" / "citeseq_pbmc.npz")
    totals = stored["rna"].sum(1, keepdims=True)
    rna = np.log1p(stored["rna"] / totals * np.median(totals))
    protein = np.log1p(stored["protein"])
    return split((rna, protein - protein.mean(1, keepdims=True), stored["label"].astype(int)), 0, 0.7)


def own_partner(encoders: Encoders, train: Set, test: Set, seed: int) -> list[float]:
    """Return how often a cell's own other view is among the nearest twentieth, which needs no label."""
    first, second = (np.asarray(encode(test[view])) for view, encode in enumerate(encoders))
    found = []
    for queries, gallery in ((first, second), (second, first)):
        distances = cdist(queries - gallery.mean(0), gallery - gallery.mean(0), "cosine")
        nearer = (distances <= distances.diagonal()[:, None]).mean(1)
        found.append(100 * np.mean(nearer <= 0.05))
    return found


SCORES: dict[str, Callable] = {"probe": probes, "same type": retrieval, "same cell": own_partner}
VIEWS = ("RNA", "proteins")


def scored(encoders: Encoders, train: Set, test: Set, seed: int, method: str) -> dict[str, float]:
    """Raw views and PCAs share no space, so they are only probed."""
    names = ["probe"] if method in ("raw view", "PCA") else SCORES
    return {
        f"{name}, {view}": value
        for name in names
        for view, value in zip(VIEWS, SCORES[name](encoders, train, test, seed), strict=True)
    }


@cache
def tuned(folder: Path, method: str) -> dict[str, Encoders]:
    """Return a linear method's encoders for each figure, with the settings that did best on validation."""
    train, _ = cells(folder)
    inner, held = split(train, 0, 0.75)
    candidates = CANDIDATES[method]
    table = pd.DataFrame([scored(make(list(inner[:2])), inner, held, 0, method) for make in candidates])
    best = table.idxmax()
    refitted = {place: candidates[place](list(train[:2])) for place in set(best)}
    return {figure: refitted[place] for figure, place in best.items()}


def measure(arguments: Namespace, method: str, seed: int) -> dict[str, float]:
    train, test = cells(arguments.data)
    if method in BETAS:
        return scored(mib(list(train[:2]), BETAS[method], seed, arguments.device), train, test, seed, method)
    found = {}
    for figure, encoders in tuned(arguments.data, method).items():
        name, view = figure.split(", ")
        found[figure] = SCORES[name](encoders, train, test, seed)[VIEWS.index(view)]
    return found


def main() -> None:
    arguments = options(__doc__, seeds=3).parse_args()
    torch.set_num_threads(arguments.threads)
    runs = [
        remembered(
            arguments.results / "mib_cells",
            {"method": method, "seed": seed},
            partial(measure, arguments, method, seed),
        )
        for method in [*CANDIDATES, *BETAS]
        for seed in arguments.seeds
    ]
    table = pd.DataFrame(runs).drop(columns="seed").groupby("method", sort=False).agg(summary)
    print_table(f"Scores (%) on the test cells, by the view given, seeds {arguments.seeds}", table.T)


if __name__ == "__main__":
    main()
