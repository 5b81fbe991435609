"""``SubgraphIB`` on MoleculeNet under scaffold splits, beside β = 0, a random forest and chemprop.

"Crippen" is ESOL's molecules with Crippen's logP as the target. That is a known sum over the atoms, against
which the contributions are ranked.
"""

import os
import subprocess
import tempfile
import time
from argparse import Namespace
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from rdkit import Chem
from rdkit.Chem import rdMolDescriptors
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary
from pyro_ib.molecules import ATOM_FEATURES, BOND_FEATURES, forest
from pyro_ib.molecules.smiles import graph_of, read_molecule
from pyro_ib.molecules.standardizing import Molecule

FILES = {
    "ESOL": ("ESOL_delaney-processed.csv", ["measured log solubility in mols per litre"]),
    "Crippen": ("ESOL_delaney-processed.csv", []),
    "BBBP": ("BBBP.csv", ["p_np"]),
    "Lipophilicity": ("Lipophilicity.csv", ["exp"]),
    "Tox21": ("tox21.csv", None),
}
"""Each set's file and targets. Tox21's are its first 12 columns."""
TARGET_OPTIONS = {"BBBP": {"num_classes": 2}, "Tox21": {"num_classes": 12, "multilabel": True}}
VALIDATION, TEST = 0.12, 0.2
"""The command's shares."""
LEAST_RANKED_ATOMS = 4
CHEMPROP_EPOCHS = 50
"""Its default."""
TIMED_EPOCHS = 10
MODELS = ["SubgraphIB", "β = 0", "forest", "chemprop"]


@dataclass
class MoleculeSet:
    name: str
    molecules: list[Molecule]
    y: np.ndarray

    @cached_property
    def graphs(self) -> list[Data]:
        pairs = zip(self.molecules, torch.tensor(self.y), strict=True)
        return [graph_of(molecule).update({"y": y}) for molecule, y in pairs]

    @cached_property
    def descriptors(self) -> np.ndarray:
        return forest.descriptors(self.molecules)

    def split(self, seed: int) -> list[np.ndarray]:
        """Return the training, validation and test rows. As in chemprop, the largest scaffolds train."""
        scaffolds = pd.factorize(np.array([molecule.scaffold for molecule in self.molecules], object))[0]
        sizes = np.bincount(scaffolds)
        room = len(scaffolds) * np.array([TEST, VALIDATION, np.inf])
        too_large = sizes > room[1] / 2
        sides = np.full(len(sizes), 2)
        for scaffold in np.random.default_rng(seed).permutation(np.flatnonzero(~too_large)):
            sides[scaffold] = np.argmax(room >= sizes[scaffold])
            room[sides[scaffold]] -= sizes[scaffold]
        return [np.flatnonzero(sides[scaffolds] == side) for side in (2, 1, 0)]

    def score(self, rows: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        y = self.y[rows]
        if self.name not in TARGET_OPTIONS:
            return {"RMSE": float(np.sqrt(np.mean((predicted.reshape(y.shape) - y) ** 2)))}
        columns = zip(y.T, predicted[:, -y.shape[1] :].T, strict=True)
        return {"AUC": float(np.mean([roc_auc_score(t[t == t], p[t == t]) for t, p in columns]))}


@cache
def load(folder: Path, name: str) -> MoleculeSet:
    file, targets = FILES[name]
    table = pd.read_csv(folder / "molecules" / file)
    parsed = table["smiles"].map(partial(read_molecule, standardize=True)).dropna()
    if name == "Crippen":
        y = np.array([[crippen_terms(molecule).sum()] for molecule in parsed])
    else:
        y = table.loc[parsed.index, targets or table.columns[:12]].to_numpy(float)
    return MoleculeSet(name, parsed.tolist(), y)


def crippen_terms(molecule: Molecule) -> np.ndarray:
    """Return each atom's term together with those of its hydrogens, so that they add up to logP."""
    count = molecule.structure.GetNumAtoms()
    full = Chem.AddHs(molecule.structure)
    owners = [
        atom.GetIdx() if atom.GetIdx() < count else atom.GetNeighbors()[0].GetIdx()
        for atom in full.GetAtoms()
    ]
    return np.bincount(owners, [logp for logp, _ in rdMolDescriptors._CalcCrippenContribs(full)])


def rank_agreement(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    """Return the mean Spearman correlation within molecules that have enough atoms, not all alike."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if len(a) >= LEAST_RANKED_ATOMS]
    return float(np.mean([spearmanr(a, b)[0] for a, b in pairs if np.ptp(a) > 1e-6 and np.ptp(b) > 1e-6]))


def contributions(pair: ib.SubgraphIB, graphs: list[Data]) -> list[np.ndarray]:
    return [each.numpy() for each in pair.contributions(graphs).cpu().split([g.num_nodes for g in graphs])]


def chemprop(
    arguments: Namespace, data: MoleculeSet, seed: int, epochs: int = CHEMPROP_EPOCHS
) -> dict[str, float]:
    """Run ``chemprop train`` with its defaults, on the same standardised molecules and the same split."""
    table = pd.DataFrame({"smiles": [molecule.smiles for molecule in data.molecules], "y": data.y[:, 0]})
    train, validation, test = data.split(seed)
    for name, rows in {"train": train, "val": validation, "test": test}.items():
        table.loc[rows, "split"] = name
    environment = os.environ | {"OMP_NUM_THREADS": str(arguments.threads)}
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "data.csv"), index=False)
        command = [arguments.chemprop.resolve(), "train", "-i", "data.csv", "-o", "run"]
        command += ["--target-columns", "y", "--splits-column", "split", "--pytorch-seed", str(seed)]
        command += ["--accelerator", arguments.device, "--epochs", str(epochs)]
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        predicted = pd.read_csv(Path(folder, "run/model_0/test_predictions.csv"))
        # Its imports and its reading of the SMILES come before the first of these files, and are not timed.
        started = Path(folder, "run/splits.json").stat().st_mtime
        ended = max(path.stat().st_mtime for path in Path(folder).rglob("metrics.csv"))
    return {"fit (s)": ended - started} | data.score(test, predicted["y"].to_numpy())


def measure(arguments: Namespace, name: str, model: str, seed: int) -> dict[str, float]:
    data = load(arguments.data, name)
    train, validation, test = data.split(seed)
    if model == "chemprop":
        return chemprop(arguments, data, seed)
    if model == "forest":
        x = data.descriptors
        return data.score(test, forest.means(x[train], data.y[train], x[test], name in TARGET_OPTIONS, seed))

    training, held_out, tested = ([data.graphs[row] for row in rows] for rows in (train, validation, test))

    def fitted(seed: int) -> ib.SubgraphIB:
        features, edge_features = len(ATOM_FEATURES), len(BOND_FEATURES)
        pair = ib.SubgraphIB(features, edge_features=edge_features, **TARGET_OPTIONS.get(name, {}))
        beta = 0.0 if model == "β = 0" else None
        ib.fit(pair, training, beta, validation=held_out, seed=seed, device=arguments.device, progress=False)
        return pair

    start = time.perf_counter()
    pair = fitted(seed)
    row = {"fit (s)": time.perf_counter() - start}
    row |= data.score(test, pair.predict(tested).cpu().numpy())
    row["share of atoms kept with probability over 0.9"] = (
        (pair.node_probabilities(tested) > 0.9).float().mean().item()
    )
    if name == "Crippen":
        terms = [crippen_terms(data.molecules[place]) for place in test]
        row["Spearman with Crippen's terms"] = rank_agreement(contributions(pair, tested), terms)
    if name == "ESOL":
        other = contributions(fitted(seed + 100), tested)
        row["Spearman between two seeds"] = rank_agreement(contributions(pair, tested), other)
    return row


def print_times(arguments: Namespace) -> None:
    """Time a whole fit on Lipophilicity beside a part of chemprop's, whose epochs all cost the same."""
    seed = arguments.seeds[0]
    ours = measure(arguments, "Lipophilicity", "SubgraphIB", seed)
    theirs = chemprop(arguments, load(arguments.data, "Lipophilicity"), seed, TIMED_EPOCHS)["fit (s)"]
    ratio = theirs * CHEMPROP_EPOCHS / TIMED_EPOCHS / ours["fit (s)"]
    print(f"SubgraphIB: {ours['fit (s)']:.0f} s, for an RMSE of {ours['RMSE']:.3f}")
    print(f"chemprop: {theirs:.0f} s for {TIMED_EPOCHS} epochs; its whole fit is {ratio:.1f} times as long")


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--sets", nargs="+", default=list(FILES), choices=list(FILES))
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--chemprop", type=Path, help="its command, in an environment of its own")
    parser.add_argument("--times", action="store_true", help="only time a fit beside chemprop's")
    arguments = parser.parse_args()
    if arguments.chemprop is None and (arguments.times or "chemprop" in arguments.models):
        parser.error("give --chemprop, or --models without chemprop")
    torch.set_num_threads(arguments.threads)
    if arguments.times:
        return print_times(arguments)
    table = pd.DataFrame(
        remembered(
            arguments.results / "molecules",
            {"set": name, "model": model, "seed": seed},
            partial(measure, arguments, name, model, seed),
        )
        for model in arguments.models
        for name in arguments.sets
        for seed in arguments.seeds
        if model != "chemprop" or name in ("ESOL", "Lipophilicity")
    )
    for column in table.columns[3:]:
        groups = table.dropna(subset=column).groupby(["set", "model"], sort=False)[column]
        cells = groups.agg(partial(summary, digits=3)).unstack(sort=False)
        print_table(f"{column}, splits and seeds {arguments.seeds}", cells)


if __name__ == "__main__":
    main()
