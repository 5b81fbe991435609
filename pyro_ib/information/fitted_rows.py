"""How a pair recognises the data that it was fitted to, without keeping a row of it.

Each row sets one bit, chosen by its hash, in a table so small that about two in five of all bits end up set.
One row's bit therefore says little about that row. But when many rows find theirs set far more often than
that, they were trained on.
"""

import base64
import math
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from pyro_ib.information.columns import Matrix, arguments_of, numbered, row_hashes
from pyro_ib.information.copies import originals

BITS_PER_ROW = 2
MOST_ROWS = 20_000
"""Of more rows than this, only those with certain hashes are noted."""
LEAST_SHARE = 0.25
"""The share of training rows from which data counts as trained on."""
STANDARD_ERRORS = 4


@dataclass(frozen=True)
class _Sketch:
    """The record of one training set.

    Attributes:
        total: The sum of all the rows' hashes, which knows the whole set in any order.
        bits: The table of bits, in base 64.
        stride: One hash in so many is noted.
        recurring: The share of new rows that would equal a training row anyway, as discrete ones do.
    """

    total: str
    bits: str
    stride: int
    recurring: float

    @classmethod
    def of(cls, inputs: list[Matrix]) -> Self:
        hashes = _hashes(inputs)
        same = numbered(hashes)
        recurring = 0.0
        if same.max() + 1 < len(same):
            first_copies = same[np.unique(originals([inputs]), return_index=True)[1]]
            recurring = float((np.bincount(first_copies)[first_copies] > 1).mean())
        stride = math.ceil((same.max() + 1) / MOST_ROWS)
        noted = _noted(hashes, stride)
        table = np.zeros(8 * max(math.ceil(BITS_PER_ROW * len(noted) / 8), 1), bool)
        table[noted % np.uint64(len(table))] = True
        return cls(_total(hashes), base64.b64encode(np.packbits(table).tobytes()).decode(), stride, recurring)

    def holds(self, hashes: np.ndarray) -> bool:
        if _total(hashes) == self.total:
            return True
        noted = _noted(hashes, self.stride)
        if not len(noted):
            return False
        table = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), np.uint8))
        found = table[noted % np.uint64(len(table))].mean()
        expected = self.recurring + (1 - self.recurring) * table.mean()
        error = math.sqrt(expected * (1 - expected) / len(noted))
        return bool(found > expected + max(LEAST_SHARE * (1 - table.mean()), STANDARD_ERRORS * error))


@dataclass(frozen=True)
class FittedRows:
    """The record of all the rows that a pair was trained on. It goes by their first argument."""

    sketches: tuple[_Sketch, ...] = ()

    def including(self, inputs: object) -> Self:
        """Return the record with these training rows added. Data that has no rows adds nothing."""
        arguments = arguments_of(inputs)
        if not arguments or (sketch := _Sketch.of(arguments[0])) in self.sketches:
            return self
        return type(self)((*self.sketches, sketch))

    def holds(self, inputs: object) -> bool:
        """Whether these are the training rows, or clearly more than a quarter of them are."""
        if not self.sketches or not (arguments := arguments_of(inputs)):
            return False
        hashes = _hashes(arguments[0])
        return any(sketch.holds(hashes) for sketch in self.sketches)

    def as_json(self) -> list[dict[str, object]]:
        """Return the record as plain values."""
        return [asdict(sketch) for sketch in self.sketches]

    @classmethod
    def from_json(cls, sketches: list[dict]) -> Self:
        """Undo ``as_json``."""
        return cls(tuple(_Sketch(**sketch) for sketch in sketches))


def _hashes(inputs: list[Matrix]) -> np.ndarray:
    """Hash in single precision, so that ``pair.double()`` changes nothing, and mix the bits (SplitMix64)."""
    with np.errstate(over="ignore"):
        hashes = row_hashes([matrix.astype(np.float32, copy=False) for matrix in inputs])
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes ^ (hashes >> np.uint64(31))


def _noted(hashes: np.ndarray, stride: int) -> np.ndarray:
    distinct = np.unique(hashes)
    return distinct[distinct % np.uint64(stride) == 0] // np.uint64(stride)


def _total(hashes: np.ndarray) -> str:
    return f"{int(hashes.sum()):016x}"
