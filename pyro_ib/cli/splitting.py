"""Which rows are trained on, which choose the epoch, and which are scored."""

from dataclasses import dataclass

import numpy as np

from pyro_ib.cli.options import Job
from pyro_ib.tables.fitting import VALIDATION
from pyro_ib.tables.targets import split, strata_of

SHOWN = 1000
"""The most held-out items in the posterior, the pictures and the costlier scores."""


@dataclass(frozen=True)
class Parts:
    """The positions of the rows in each part. A row without a label is in none."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def named(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def sizes(self, item: str) -> str:
        train, validation, test = map(len, self.named().values())
        return f"{train:,} {item}s to train on, {validation:,} to validate, {test:,} to test"

    def shown(self) -> np.ndarray:
        """Return the test rows that the posterior and the pictures hold."""
        return np.sort(np.random.default_rng(0).permutation(self.test)[:SHOWN])


def labelled(y: np.ndarray) -> np.ndarray:
    """Return which rows have a class, or at least one number."""
    return y >= 0 if y.dtype.kind == "i" else ~np.isnan(y).reshape(len(y), -1).all(1)


def divide(job: Job, y: np.ndarray, item: str, validation: float = VALIDATION) -> Parts:
    """Split the labelled rows. A class with a single row is trained on."""
    known = np.flatnonzero(labelled(y))
    rest, test = (known[part] for part in split(strata_of(y[known]), job.test_share, job.seed))
    train, held = (rest[part] for part in split(strata_of(y[rest]), validation, job.seed))
    if min(len(train), len(held), len(test)) < 2:
        raise ValueError(
            f"{len(known)} labelled {item}s in {len(np.unique(strata_of(y[known])))} classes are too few to "
            "hold any out; give more, or another --test-share or --task"
        )
    return Parts(train, held, test)
