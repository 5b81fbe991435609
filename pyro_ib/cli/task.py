"""What ``fit`` and ``sweep`` need to know about a method and the user's data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from pyro_ib.cli.inputs import Source
from pyro_ib.cli.options import Job
from pyro_ib.information.bounds import Bounds
from pyro_ib.tables.fitting import VALIDATION
from pyro_ib.tables.targets import split, strata_of

SHOWN = 1000
"""The most held-out items in the posterior, the pictures and the costlier scores."""
BASELINE_ROWS = 50_000
Scores = dict[str, float]


class Section(NamedTuple):
    """A task's own part of the report. A picture is an SVG file, or a function that draws on axes."""

    title: str
    text: str
    pictures: list[tuple[Any, str]]
    table: pd.DataFrame | None = None
    size: tuple[float, float] = (4.2, 3.3)


class Task(ABC):
    """Reading happens in the constructor, so that bad input is refused before anything is written."""

    sources: list[Source]
    summary: str
    data: Any
    validation: Any = None
    shown: Any
    """Held-out data in the form that ``to_arviz`` and ``diagnose`` take."""
    shown_rows: np.ndarray
    y: np.ndarray | None = None
    classes: list[str] | None = None
    multilabel = False
    baseline_name: str | None = None
    item = "row"
    title: str

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings: dict[str, Any] = {}

    @abstractmethod
    def build(self, control: bool = False) -> Any:
        """Return a new pair. The control has no budget."""

    @abstractmethod
    def scores(self, pair: Any) -> Scores:
        """Score a fit on the test rows."""

    @abstractmethod
    def baseline(self) -> Scores:
        """Score a plain model there."""

    @abstractmethod
    def bounds(self, pair: Any) -> Bounds | None:
        """Return what the code keeps."""

    @abstractmethod
    def dependence(self, pair: Any) -> pd.Series:
        """Return each column's share in the code."""

    def fitted(self, pair: Any, run: Callable[..., pd.DataFrame]) -> tuple[Any, pd.DataFrame]:
        """Return the pair to keep and its history. ``run`` is as for ``tabular.fitted``."""
        return pair, run(pair, "", False)

    def sections(self, pair: Any, history: pd.DataFrame) -> list[Section]:
        return []

    def saved(self, pair: Any) -> dict[str, Any]:
        """Return what ``predict`` and ``embed`` need beside the pair."""
        tables = [source.layout() for source in self.sources]
        return {
            "method": self.job.method,
            "tables": tables,
            "classes": self.classes,
            "directed": self.job.directed,
        }

    def tables(self, pair: Any) -> dict[str, pd.DataFrame]:
        """Return CSV files for the run's folder, by name."""
        parts = np.full(len(self.sources[0]), "unlabelled", object)
        for name, rows in (("train", self.train), ("validation", self.held), ("test", self.test)):
            parts[rows] = name
        return {"split": pd.DataFrame({"id": self.sources[0].names(), "split": parts})}

    def divide(self, y: np.ndarray, validation: float = VALIDATION) -> None:
        """Split the labelled rows. A class with a single row is trained on."""
        known = np.flatnonzero(y >= 0 if y.dtype.kind == "i" else ~np.isnan(y))
        rest, test = (known[part] for part in split(strata_of(y[known]), self.job.test_share, self.job.seed))
        self.train, self.held = (rest[part] for part in split(strata_of(y[rest]), validation, self.job.seed))
        self.test = test
        if min(len(self.train), len(self.held), len(test)) < 2:
            raise ValueError(
                f"{len(known)} labelled {self.item}s in {len(np.unique(strata_of(y[known])))} "
                "classes are too few to "
                "hold any out; give more, or another --test-share or --task"
            )
        self.choose_shown()

    def choose_shown(self) -> None:
        self.shown_rows = np.sort(np.random.default_rng(0).permutation(self.test)[:SHOWN])

    def sizes(self) -> str:
        return (
            f"{len(self.train):,} {self.item}s to train on, {len(self.held):,} to validate, "
            f"{len(self.test):,} to test"
        )

    def probe(self, codes: np.ndarray) -> Scores:
        """Score a logistic regression from codes or features to the classes."""
        assert self.y is not None
        assert self.classes is not None
        train, test = (rows[self.y[rows] >= 0] for rows in (spread(self.train), self.test))
        return class_scores(
            logistic(codes[train], self.y[train], codes[test], len(self.classes)), self.y[test]
        )


def spread(rows: np.ndarray) -> np.ndarray:
    """Return as many rows as a baseline or a bound needs, from all over a table that may be sorted."""
    return rows[:: -(-len(rows) // BASELINE_ROWS)]


def logistic(x: np.ndarray, y: np.ndarray, new: np.ndarray, classes: int) -> np.ndarray:
    model = make_pipeline(MaxAbsScaler(), LogisticRegression(max_iter=1000)).fit(x, y)
    chances = np.zeros((len(new), classes))
    for start in range(0, len(new), BASELINE_ROWS):
        some = slice(start, start + BASELINE_ROWS)
        chances[some, model.classes_] = model.predict_proba(new[some])
    return chances


def ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The target is scaled first, since it is fitted in the features' precision."""
    mean, scale = y.mean(0), y.std() or 1.0
    return Ridge().fit(x, (y - mean) / scale).predict(new).astype(float) * scale + mean


def number_scores(means: np.ndarray, y: np.ndarray) -> Scores:
    return {"r2": float(r2_score(y, means)), "rmse": float(np.sqrt(np.mean((y - means) ** 2)))}


def class_scores(chances: np.ndarray, y: np.ndarray) -> Scores:
    accuracy = float((chances.argmax(1) == y).mean())
    return {
        "accuracy": accuracy,
        "accuracy_standard_error": (accuracy * (1 - accuracy) / len(y)) ** 0.5,
        "log_loss": float(-np.log(chances[np.arange(len(y)), y].clip(1e-12)).mean()),
    }
