"""A later table, read as the fitted one was, and refused where it cannot be."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pyro_ib.tables.columns import Column
from pyro_ib.tables.encoders import ValueEncoder
from pyro_ib.tables.features import Features, Frame
from pyro_ib.tables.files import Names
from pyro_ib.tables.style import Evidence, Style

LEAST_UNKNOWN_SHARE = 0.1
"""A cell may be blank or new with this probability, even if none was in the fit."""
IMPLAUSIBLE = 0.005
"""The probability under which a column that says nothing in any row is taken for a mistake."""


class NewRows:
    """Turns a new table into features, a piece at a time.

    Args:
        columns: The new table's. They are found by name, and others are ignored.
        given: What the user says about its values.
        source: Its name, for messages.
    """

    def __init__(self, features: Features, columns: Iterable[str], given: Style, source: str) -> None:
        self.features = features
        self.source = source
        self.names = Names(columns, source).each(features.columns)
        self.given = given if given.missing is not None else replace(given, missing=features.style.missing)
        self.rows = 0
        self._unknown: Counter[str] = Counter()
        self._evidence: dict[str, Evidence] = {}
        self._chosen: dict[str, str | None] = {}

    def matrix(self, frame: Frame) -> np.ndarray:
        """Return float32 [rows, features] for the next rows."""
        self.features.refuse_large(len(frame))
        matrix, spans = np.zeros((len(frame), self.features.width), np.float32), self.features.spans

        def column_of(name: str) -> Column:
            return Column(frame[self.names[name]], self.given, self.rows)

        def encode(name: str, column: Column, convention: str | None) -> None:
            unknown = self.features.columns[name].encode(column, matrix[:, spans[name]], convention)
            self._unknown[name] += int(unknown.sum())

        # One column is held at a time. Those with a cell that reads both ways wait for the others' evidence.
        was_read_in_doubt = set(self._in_doubt())
        for name in spans:
            column = column_of(name)
            evidence = self._weigh(name, column)
            if not evidence.doubtful:
                encode(name, column, evidence.only())
        self._settle(was_read_in_doubt)
        for name in self._in_doubt():
            encode(name, column_of(name), self._chosen[name])
        self.rows += len(frame)
        return matrix

    def silent_columns(self) -> dict[str, str]:
        """Describe each column that said nothing in any row so far, if the fit makes that implausible."""
        found = {}
        for name, feature in self.features.columns.items():
            probability = max(feature.unknown_share, LEAST_UNKNOWN_SHARE) ** self.rows
            if self._unknown[name] == self.rows and probability < IMPLAUSIBLE:
                is_value = isinstance(feature.encoder, ValueEncoder)
                what = "is blank" if is_value else "is blank, or holds nothing that the fit saw,"
                found[name] = f"column {name!r} {what} in all {self.rows:,} rows of {self.source}"
        return found

    def _in_doubt(self) -> list[str]:
        return [name for name, each in self._evidence.items() if each.doubtful]

    def _weigh(self, name: str, column: Column) -> Evidence:
        """Add these rows to what is known of a column's convention."""
        found = column.evidence(self.features.columns[name].format)
        self._evidence[name] = self._evidence.get(name, found).together_with(found)
        return self._evidence[name]

    def _settle(self, was_read_in_doubt: set[str]) -> None:
        """Choose each column's convention, on the evidence of all the rows so far."""
        agreed = self.given.agreed_by(self._evidence.values())
        contradicted = {
            each.kind
            for name, each in self._evidence.items()
            if each.only() and self.features.columns[name].format.convention not in (None, each.only())
        }
        for name, evidence in self._evidence.items():
            choice = self._choice(
                evidence, self.features.columns[name].format.convention, agreed, contradicted
            )
            if name in was_read_in_doubt and choice != self._chosen[name]:
                raise evidence.doubt(", and others that are not written as in the fitted table")
            self._chosen[name] = choice

    def _choice(
        self, evidence: Evidence, fitted: str | None, agreed: Style, contradicted: set[str]
    ) -> str | None:
        """A cell that reads both ways is read as in the fit, unless the user or other cells say otherwise.

        A file with another separator has another origin, and may follow conventions of its own.
        """
        kind = evidence.kind
        if self.given.convention(kind) or fitted is None:
            return evidence.choice(agreed)
        if not evidence.doubtful or evidence.only() == fitted:
            return evidence.only() or fitted
        if self.given.separator == self.features.style.separator:
            if kind in contradicted:
                raise evidence.doubt(", and others that are not written as in the fitted table")
            return fitted
        if kind in contradicted or (kind == "number" and agreed.decimal):
            return evidence.choice(agreed)
        if kind == "number" and fitted not in evidence.doubtful:
            raise evidence.doubt(", in a file that is not written like the fitted one")
        return fitted
