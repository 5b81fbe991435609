"""Draws from any guide and model, a batch of rows at a time, as arrays with named dimensions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from pyro_ib.core.passes import GlobalDraws, Pass, Sampling, Traceable, Variable
from pyro_ib.utils.inputs import Inputs, rows_in, select

BATCH_ROWS = 512
SMALLEST_BATCH = 3
MOST_DRAWN = 2**25
"""The most numbers that the guide draws in one pass. A very wide code gets fewer rows than ``BATCH_ROWS``."""
Key = tuple[str, str]
"""A variable's group and name."""


class Draws:
    """``count`` draws for every item. ``Sampling`` explains ``shared`` and ``blind``."""

    def __init__(
        self,
        pair: Traceable,
        inputs: Inputs,
        count: int,
        seed: int = 0,
        *,
        batch_size: int | None = None,
        shared: bool = False,
        blind: bool = False,
    ) -> None:
        self.pair = pair
        self.inputs = inputs
        self.count = count
        self.structure = pair.structure(inputs)
        self.rows = 0 if self.structure.tied else rows_in(inputs)
        """The number of rows to cut into batches; 0 if the inputs go whole."""
        together = pair.vectorize and count > 1 and bool(self.rows)
        if batch_size is None:
            drawn_for_a_row = self.structure.drawn_for_a_row * (count if together else 1)
            batch_size = min(BATCH_ROWS, MOST_DRAWN // drawn_for_a_row)
        # Batches are of nearly one size, so that none is a single row with nothing to be compared with.
        self.batches = max(1, math.ceil(self.rows / max(batch_size, SMALLEST_BATCH)))
        self.sampling = Sampling(pair, self.structure, count, seed, together, shared, blind, self.batches > 1)

    @classmethod
    def once(cls, pair: Traceable, inputs: Inputs, shared: bool = False) -> Pass:
        """Return one pass over all the rows, whose distributions have no axis of draws."""
        return next(iter(cls(pair, inputs, 1, batch_size=rows_in(inputs), shared=shared)))

    def __iter__(self) -> Iterator[Pass]:
        """Yield the passes. The caller must be inside the pair's ``evaluating``."""
        per_pass = self.count if self.sampling.together else 1
        global_draws = {first: GlobalDraws() for first in range(0, self.count, per_pass)}
        for rows in self._row_ranges():
            inputs = self.pair.on_device(select(self.inputs, rows) if self.rows else self.inputs)
            for first, shared in global_draws.items():
                yield Pass(self.sampling, inputs, rows, slice(first, first + per_pass), shared)

    def _row_ranges(self) -> list[slice]:
        if not self.rows:
            return [slice(None)]
        ends = [self.rows * batch // self.batches for batch in range(self.batches + 1)]
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def collect(
        self, read: Callable[[Pass], Iterable[Variable]], device: torch.device | str = "cpu"
    ) -> dict[Key, Variable]:
        """Join the pieces that ``read`` gives for each pass. A later one replaces its namesake."""
        # A variable of ragged rows, such as one for each edge of many graphs, is gathered batch by batch.
        stretches: dict[Key, dict[int | None, Variable]] = defaultdict(dict)
        with self.pair.evaluating(self.sampling.seed):
            for run in self:
                pieces = {(piece.group, piece.name): piece for piece in read(run)}
                for key, piece in pieces.items():
                    ragged = not set(piece.dims).isdisjoint(self.pair.parts)
                    self._place(piece, run, stretches[key], run.rows.start if ragged else None, device)
        return {key: self._end_to_end(list(parts.values())) for key, parts in stretches.items()}

    def mean(self, read: Callable[[Pass], Variable]) -> Tensor:
        """Return one variable's mean over the draws, on the pair's device."""
        (found,) = self.collect(lambda run: [read(run)._replace(averaged=True)], self.pair.device).values()
        return found.values

    def _place(
        self,
        piece: Variable,
        run: Pass,
        stretches: dict[int | None, Variable],
        stretch: int | None,
        device: torch.device | str,
    ) -> None:
        """Write one pass's piece at its draws and rows, or add its share to the mean over the draws."""
        dims, values, item = piece.dims, piece.values.detach(), self.pair.item
        if piece.averaged:
            if item not in dims and run.rows.start:  # The first batch has counted this global variable.
                return
            dims, values = dims[1:], values.mean(0) * (len(values) / self.count)
        if stretch not in stretches:
            whole = {"draw": self.count, item: self.rows}
            shape = [whole.get(dim) or size for dim, size in zip(dims, values.shape, strict=True)]
            stretches[stretch] = Variable(
                piece.group, piece.name, dims, values.new_zeros(shape, device=device)
            )
        covered = {"draw": run.draws, item: run.rows}
        place = stretches[stretch].values[tuple(covered.get(dim, slice(None)) for dim in dims)]
        if piece.averaged:
            place.add_(values.to(device))
        else:
            place.copy_(values)

    def _end_to_end(self, stretches: list[Variable]) -> Variable:
        first = stretches[0]
        if len(stretches) == 1:
            return first
        axis = next(axis for axis, dim in enumerate(first.dims) if dim in self.pair.parts)
        return first._replace(values=torch.cat([each.values for each in stretches], axis))
