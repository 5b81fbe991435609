"""What the commands ask of a method: a ``Task`` for ``fit`` and ``sweep``, an ``Applier`` for the rest."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import pandas as pd

from pyro_ib.cli.options import Job, Use
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores, class_scores, logistic, thinned
from pyro_ib.cli.splitting import Parts, labelled
from pyro_ib.core.pair import Pair
from pyro_ib.inference.sweep import Sweep
from pyro_ib.information.bounds import Bounds

LISTED = 15
"""The most rows in one of the report's lists."""
RATE_DRAWS = 16
PairT = TypeVar("PairT", bound=Pair)
JobT = TypeVar("JobT", bound=Job)
UseT = TypeVar("UseT", bound=Use)
Saved = dict[str, Any]
"""The content of ``preprocessing.json``."""


class Fit(Protocol):
    """Calls ``fit`` with the job's settings and a checkpoint, and returns the history."""

    def __call__(self, pair: Pair, stage: str, whole: bool, **changes: Any) -> pd.DataFrame:
        """Fit a pair.

        Args:
            pair: The pair, which is trained in place.
            stage: Names the checkpoint, where a task fits several times.
            whole: Whether to train on the validation rows too.
            changes: Arguments for ``fit``, in place of the job's.
        """


@dataclass(frozen=True)
class Result(Generic[PairT]):
    """A finished fit, as the report is told of it. ``tables`` are the CSV files of the run, by name."""

    pair: PairT
    history: pd.DataFrame
    sweep: Sweep | None
    scores: pd.DataFrame
    bounds: Bounds | None
    tables: dict[str, pd.DataFrame]


class Applier(ABC, Generic[UseT, PairT]):
    """Turns new files into the output of ``predict`` or ``embed``.

    The constructor reads what ``Task.saved`` returned. Whatever it raises is reported as damage to that file.
    """

    def __init__(self, pair: PairT, saved: Saved) -> None:
        self.pair = pair
        self.classes: list[str] | None = saved["classes"]
        self.multilabel = bool(saved["multilabel"])
        if pair.predicts and len(self.classes or ()) != (pair.arguments["num_classes"] or 0):
            raise ValueError("its classes are not the model's")

    @abstractmethod
    def tables(self, use: UseT) -> Iterator[pd.DataFrame]:
        """Yield the output a piece at a time, with a row for each row of the input."""

    def predictions(self, x: Any) -> pd.DataFrame:
        """Return the first columns of ``predict``'s output."""
        return prediction_table(self.pair.predict(x).cpu().numpy(), self.classes, self.multilabel)

    def answers(self, command: str, x: Any) -> pd.DataFrame:
        """Return the codes, or the predictions with each row's rate and novelty."""
        if command == "embed":
            return code_table(self.pair.encode(x).cpu().numpy())
        table = self.predictions(x)
        if self.pair.novelty_reference is not None:
            table["rate"] = self.pair.rates(x, RATE_DRAWS).cpu().numpy()
            table["novelty"] = self.pair.novelty(x).cpu().numpy()
            table["novel"] = table["novelty"] > self.pair.novelty_threshold
        return table


class Task(ABC, Generic[JobT, PairT]):
    """A method on the user's files. Its constructor reads them, to refuse bad input before any writing."""

    title: ClassVar[str]
    applier: ClassVar[type[Applier]]
    item = "row"
    score_names: ClassVar[dict[str, str]] = {}
    """The report's heading for each of the task's own scores."""

    name: str
    """The input's file name."""
    summary: str
    """A sentence on what was read."""
    notices: list[str]
    ids: np.ndarray
    """The user's name for each item, or its number from 1."""
    id_name: str | None = None
    parts: Parts
    data: Any
    validation: Any = None
    """The training and validation data, as ``fit`` takes them."""
    shown: Any
    """Held-out data, as ``to_arviz`` and ``diagnose`` take it."""
    shown_rows: np.ndarray
    y: np.ndarray | None = None
    classes: list[str] | None = None
    multilabel = False
    baseline_name: str | None = None

    def __init__(self, job: JobT) -> None:
        self.job = job
        self.settings: dict[str, Any] = {}
        """Further arguments for ``fit``."""

    @classmethod
    def for_job(cls, job: JobT) -> "Task":
        """Return the task, which an option may make a variant of this one."""
        return cls(job)

    @property
    def num_classes(self) -> int | None:
        return len(self.classes) if self.classes else None

    @abstractmethod
    def build(self, control: bool = False) -> PairT:
        """Return a new pair. The control, which is fitted at β = 0, has no budget."""

    def fitted(self, pair: PairT, fit: Fit) -> tuple[PairT, pd.DataFrame]:
        """Train, and return the pair to keep and its history."""
        return pair, fit(pair, "", False)

    def fit_further(self, history: pd.DataFrame, fit: Fit) -> None:
        """Make any other fits that the report of ``fit`` needs, once the model is saved."""

    def groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the ``groups`` that make a standard error on these rows count units, unless each is one."""
        return None if self.parts.kind == "rows" else self.parts.units(rows)

    @abstractmethod
    def scores(self, pair: PairT) -> Scores:
        """Score a fit on the test rows."""

    @abstractmethod
    def baseline(self) -> Scores:
        """Score the plain model called ``baseline_name`` there."""

    @abstractmethod
    def bounds(self, pair: PairT) -> Bounds | None:
        """Return what the code keeps, if that is finite."""

    def saved(self, pair: PairT) -> Saved:
        """Return what the ``applier`` needs beside the pair."""
        return {"classes": self.classes, "multilabel": self.multilabel}

    def tables(self, pair: PairT) -> dict[str, pd.DataFrame]:
        """Return CSV files for the run's folder, by name."""
        parts = np.full(len(self.ids), "unused", object)
        if self.y is not None:
            parts[~labelled(self.y)] = "unlabelled"
        for name, rows in self.parts.named().items():
            parts[rows] = name
        return {"split": pd.DataFrame({"id": self.ids, "split": parts})}

    def sections(self, result: Result[PairT]) -> list[Section]:
        """Return the task's own sections of the report, which follow the scores."""
        return []

    def shown_inputs(self) -> Any:
        """Return ``shown`` as ``novelty`` takes it."""
        return self.shown

    def calibration_note(self) -> str:
        """Return a remark to go under the report's calibration plot."""
        return ""

    def probe(self, codes: np.ndarray) -> Scores:
        """Score a logistic regression from every item's code, or its features, to its class."""
        assert self.y is not None
        assert self.classes is not None
        train, test = (rows[self.y[rows] >= 0] for rows in (thinned(self.parts.train), self.parts.test))
        probabilities = logistic(codes[train], self.y[train], codes[test], len(self.classes))
        return class_scores(probabilities, self.y[test], self.parts.units(test))


def prediction_table(
    predicted: np.ndarray, classes: list[str] | None, multilabel: bool = False
) -> pd.DataFrame:
    """Return the means, or the likeliest class or set of labels and then each one's probability."""
    if not classes:
        return pd.DataFrame({"prediction": predicted})
    names = np.array(classes, object)
    best = [";".join(names[row > 0.5]) for row in predicted] if multilabel else names[predicted.argmax(1)]
    columns = {f"probability_{name}": each for name, each in zip(classes, predicted.T, strict=True)}
    return pd.DataFrame({"prediction": best, **columns})


def code_table(codes: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(codes).add_prefix("z")


def with_ids(table: pd.DataFrame, ids: Collection[str] | None) -> pd.DataFrame:
    """Add the user's ids, if there are any: after the prediction, or else first."""
    if ids is not None:
        table.insert(1 if "prediction" in table else 0, "id", np.asarray(ids, object))
    return table
