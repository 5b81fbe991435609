"""A chemist's usual baseline: a random forest on Morgan fingerprints and RDKit's descriptors."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from pyro_ib.molecules.standardizing import Molecule
from pyro_ib.molecules.toolkit import rdFingerprintGenerator, rdMolDescriptors

TREES = 100


def descriptors(molecules: Sequence[Molecule]) -> np.ndarray:
    """Return each molecule's properties, such as logP and polar surface, and 1,024 counts of radius 2."""
    properties = rdMolDescriptors.Properties()
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=1024)
    rows = [
        np.r_[list(properties.ComputeProperties(each)), morgan.GetCountFingerprintAsNumPy(each)]
        for each in (molecule.structure for molecule in molecules)
    ]
    return np.nan_to_num(np.array(rows, np.float32), posinf=0, neginf=0)


def class_probabilities(x: np.ndarray, y: np.ndarray, new: np.ndarray, classes: int, seed: int) -> np.ndarray:
    """Return a forest's probabilities for the ``new`` rows, [rows, classes]."""
    forest = RandomForestClassifier(TREES, random_state=seed).fit(x, y)
    probabilities = np.zeros((len(new), classes))
    probabilities[:, forest.classes_] = forest.predict_proba(new)
    return probabilities


def means(x: np.ndarray, y: np.ndarray, new: np.ndarray, labels: bool, seed: int) -> np.ndarray:
    """Return [rows, targets] from a forest for each column of ``y``, which is fitted where that is known.

    Args:
        labels: Whether the columns hold 0 and 1, so that their means are probabilities.
    """
    found = np.zeros((len(new), y.shape[1]))
    for column, values in enumerate(y.T):
        known = ~np.isnan(values)
        if not known.any():
            continue
        if labels:
            found[:, column] = class_probabilities(x[known], values[known].astype(int), new, 2, seed)[:, 1]
        else:
            forest = RandomForestRegressor(TREES, max_features=0.3, random_state=seed)
            found[:, column] = forest.fit(x[known], values[known]).predict(new)
    return found
