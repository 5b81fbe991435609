"""Draws from any guide and model, a batch of rows at a time, as arrays with named dimensions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_ib.core.passes import Pass, Variable
from pyro_ib.utils.inputs import Inputs, moved, rows_in, select

if TYPE_CHECKING:
    from pyro_ib.core.pair import Pair

BATCH_ROWS = 512


class Draws:
    """``count`` draws for every item. Rows that are in different batches share each draw of a global latent.

    Args:
        shared: Whether Gaussian codes get one set of mirrored noise vectors. That lowers the error of an
            average, and makes each row's result independent of the rows around it.
        blind: Whether sites that the model enumerates are drawn without a look at the targets.
    """

    def __init__(
        self,
        pair: "Pair",
        inputs: Inputs,
        count: int,
        seed: int = 0,
        *,
        batch_size: int = BATCH_ROWS,
        shared: bool = False,
        blind: bool = False,
    ) -> None:
        self.pair, self.inputs, self.count, self.seed = pair, inputs, count, seed
        self.shared, self.blind, self.structure = shared, blind, pair.structure(inputs)
        self.rows = 0 if self.structure.tied else rows_in(inputs)
        self.together = bool(self.rows) and count > 1 and pair._broadcasts(inputs)
        # Batches are of nearly one size, so that none is a single row with nothing to be compared with.
        self.batches = max(1, math.ceil(self.rows / max(batch_size, 3)))

    @classmethod
    def once(cls, pair: "Pair", inputs: Inputs, shared: bool = False) -> Pass:
        """Return one pass over all the rows, whose laws have no axis of draws."""
        return next(iter(cls(pair, inputs, 1, batch_size=2**62, shared=shared)))

    def __iter__(self) -> Iterator[Pass]:
        """Yield the passes. The caller must be inside the pair's ``_evaluating``."""
        held: list[tuple[dict[str, Tensor], ...]] = [({}, {}) for _ in range(self.count)]
        for batch in range(self.batches):
            rows = slice(*(self.rows * each // self.batches for each in (batch, batch + 1)))
            inputs = moved(select(self.inputs, rows) if self.rows else self.inputs, self.pair.device)
            for first in range(1 if self.together else self.count):
                draws = slice(first, self.count if self.together else first + 1)
                yield Pass(self, inputs, rows if self.rows else slice(None), draws, held[first])

    def collect(
        self, read: Callable[[Pass], Iterable[Variable]], device: torch.device | str = "cpu"
    ) -> dict[tuple[str, str], Variable]:
        """Join the pieces that ``read`` gives for each pass. A later one replaces its namesake."""
        found: dict[tuple[str, str], Variable] = {}
        stretches: dict[tuple[str, str], dict[int, Variable]] = defaultdict(dict)
        with self.pair.evaluating(self.seed):
            for run in self:
                for key, piece in {each[:2]: each for each in read(run)}.items():
                    dims, values, item = piece.dims, piece.values.detach(), self.pair.item
                    if piece.averaged:
                        if item not in dims and run.rows.start:
                            continue
                        dims, values = dims[1:], values.mean(0) * (len(values) / self.count)
                    whole = {"draw": self.count} | ({item: self.rows} if self.rows else {})
                    # The nodes or edges of each batch's graphs are gathered apart, and then laid end to end.
                    ragged = not {*dims}.isdisjoint(self.pair.parts)
                    held: Any = stretches[key] if ragged else found
                    place = run.rows.start if ragged else key
                    if place not in held:
                        shape = [whole.get(dim, size) for dim, size in zip(dims, values.shape, strict=True)]
                        held[place] = Variable(*key, dims, values.new_zeros(shape, device=device))
                    places = tuple({"draw": run.draws, item: run.rows}.get(dim, slice(None)) for dim in dims)
                    part = held[place].values[places]
                    part.add_(values.to(device)) if piece.averaged else part.copy_(values)
        for key, (first, *rest) in ((key, each.values()) for key, each in stretches.items()):
            axis = next(axis for axis, dim in enumerate(first.dims) if dim in self.pair.parts)
            found[key] = first._replace(values=torch.cat([each.values for each in (first, *rest)], axis))
        return found

    def mean(self, read: Callable[[Pass], Variable]) -> Tensor:
        """Return one variable's mean over the draws, on the pair's device."""
        (found,) = self.collect(lambda run: [read(run)._replace(averaged=True)], self.pair.device).values()
        return found.values
