"""How a model and its guide are laid out: which plate holds the rows, and what lies outside it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.util import check_site_shape
from torch import Tensor, nn

from pyro_ib.core.enumeration import require_parallel
from pyro_ib.core.sites import (
    PARTICLES,
    Fixed,
    Frame,
    Site,
    Sites,
    enumerated,
    is_factor,
    plates,
    rows_plate,
    traced,
)
from pyro_ib.utils.inputs import Inputs, moved, rows_in, select

PyroProgram = Callable[..., object]
"""A model or a guide."""


@dataclass(frozen=True)
class Structure:
    """What the traces of a batch say.

    Attributes:
        rows: The names of the plates that hold the data's rows or nodes.
        nesting: The depth of the plates.
        sums: Whether the model enumerates a site of its own.
        has_code: Whether the guide draws a site for each row.
        has_globals: Whether any site lies outside the rows' plate.
        counts: Whether the number of labelled items is not simply the number of rows.
        drawn_for_a_row: How many numbers the guide draws for each row, and at least 1.
        tied: Why the rows cannot be cut into batches, if they cannot.
        per_batch: The factors and deterministic sites outside the rows' plate that change with the batch.
        stored: The parameters that lie in Pyro's global store, and not in the pair.
    """

    rows: frozenset[str]
    nesting: int
    sums: bool
    has_code: bool
    has_globals: bool
    counts: bool
    drawn_for_a_row: int = 1
    tied: str | None = None
    per_batch: frozenset[str] = frozenset()
    stored: tuple[str, ...] = ()

    def frame(self, site: Site) -> Frame | None:
        """Return the rows' plate, if the site is in it."""
        return next((frame for frame in site["cond_indep_stack"] if frame.name in self.rows), None)

    def particles(self, count: int) -> AbstractContextManager[object]:
        """Return a plate to the left of all others."""
        return pyro.plate(PARTICLES, count, dim=-1 - self.nesting)


class Run(NamedTuple):
    """The sites of one run of a guide and its model, on a batch of ``rows`` rows."""

    model: Sites
    guide: Sites
    rows: int

    @property
    def sites(self) -> list[Site]:
        return [*self.model.values(), *self.guide.values()]

    @property
    def by_name(self) -> dict[str, Site]:
        return {**self.guide, **self.model, **self.model.derived}

    @property
    def frames(self) -> list[Frame]:
        return [frame for site in self.sites for frame in plates(site)]

    @property
    def as_long_as_the_batch(self) -> frozenset[str]:
        return frozenset(frame.name for frame in self.frames if self.rows in (frame.size, frame.full_size))


@dataclass(frozen=True)
class StructureReader:
    """Runs a model and its guide on a batch, and reads their traces.

    Attributes:
        owner: The module that holds their parameters.
        plate: The name of the rows' plate, if it was declared.
    """

    model: PyroProgram
    guide: PyroProgram
    owner: nn.Module
    device: torch.device
    plate: str | None

    def whole(self, inputs: Inputs, tied: str | None = None) -> Structure:
        """Read the structure of data that is never cut: a graph, or rows that are ``tied``."""
        with _StoredParameters(self.owner) as stored:
            run = self._run(inputs)
        return replace(self._layout(run), tied=tied, stored=stored.names)

    def batched(self, inputs: Inputs, batch_size: int) -> Structure:
        """Read the structure of rows from their first batch.

        If that has several plates, or a site outside its one plate, a batch with one more row is run too.
        What differs between the two follows the rows.
        """
        rows = rows_in(inputs)
        size = min(rows, batch_size)
        try:
            with _StoredParameters(self.owner) as stored:
                first = self._run(select(inputs, slice(size)))
            structure = replace(self._layout(first), stored=stored.names)
            if _is_flat(first):
                return structure
            longer = select(inputs, torch.arange(1, size + 2, device="cpu") % rows)
            second = self._run(longer)
        except Exception as error:
            error.add_note(
                "This ran on a batch. If the pair needs all the rows at once, give it full_batch=True."
            )
            raise
        # With the same global latents in both runs, a factor can differ only through the rows.
        if shared := _draws_of_equal_shape(first.guide, second.guide):
            with Fixed(shared):
                second = self._run(longer)
        return self._compared(structure, first, second)

    def _run(self, inputs: Inputs) -> Run:
        run = Run(*traced(self.model, self.guide, *moved(inputs, self.device)), rows_in(inputs))
        for site in run.sites:
            check_site_shape({**site, "log_prob": site["fn"].log_prob(site["value"])}, float("inf"))
        require_parallel(run.sites)
        return run

    def _layout(self, run: Run) -> Structure:
        main = self._declared_plate(run) or rows_plate(run.model, run.rows)
        rows = frozenset([main.name] if main else [])

        def in_rows(site: Site) -> bool:
            return any(frame.name in rows for frame in plates(site))

        observed = [site for site in run.model.values() if site["is_observed"]]
        outside = [site for site in run.model.values() if not in_rows(site) and "per" not in site["infer"]]
        drawn = sum(site["value"].numel() for site in run.guide.values() if in_rows(site))
        return Structure(
            rows=rows,
            nesting=max((-frame.dim for frame in run.frames if frame.vectorized), default=0),
            sums=any(enumerated(site) and name not in run.guide for name, site in run.model.items()),
            has_code=any(in_rows(run.model.get(name, site)) for name, site in run.guide.items()),
            has_globals=bool(rows and outside),
            counts=not observed or any(isinstance(site["infer"].get("per"), Tensor) for site in observed),
            drawn_for_a_row=max(drawn // max(run.rows, 1), 1),
        )

    def _declared_plate(self, run: Run) -> Frame | None:
        frames = {frame.name: frame for frame in run.frames}
        if self.plate is not None and self.plate not in frames:
            raise ValueError(f"plate={self.plate!r} names none of the pair's plates: {', '.join(frames)}")
        return frames.get(self.plate)

    def _compared(self, structure: Structure, first: Run, second: Run) -> Structure:
        before, after = first.by_name, second.by_name
        if before.keys() != after.keys():
            return replace(
                structure, tied="its sites change with the number of rows; use a vectorised pyro.plate"
            )
        rows = first.as_long_as_the_batch & second.as_long_as_the_batch
        if self.plate is not None:
            rows &= {self.plate}
        if not rows:
            return replace(structure, tied="no pyro.plate is as long as the data")
        structure = replace(structure, rows=rows)

        per_batch = set()
        for name, site in before.items():
            grows = site["value"].shape != after[name]["value"].shape
            if name in first.model.derived:
                if grows:
                    per_batch.add(name)
            elif structure.frame(site) is not None:
                continue
            elif is_factor(site):
                if not torch.equal(_log_prob(site), _log_prob(after[name])):
                    per_batch.add(name)
            elif grows and "per" not in site["infer"]:
                return replace(
                    structure, tied=f"site {name!r} grows with the rows, but lies outside their plate"
                )
            elif enumerated(site) and name not in first.guide:
                return replace(structure, tied=f"the model enumerates {name!r} outside the rows' plate")
        return replace(structure, per_batch=frozenset(per_batch))


def _is_flat(run: Run) -> bool:
    """Whether there is one plate, as long as the batch, and every site lies in it."""
    names = {frame.name for frame in run.frames}
    vectorised = all(frame.vectorized for frame in run.frames)
    inside = all(plates(site) for site in run.sites) and not run.model.derived
    return len(names) == 1 and names == run.as_long_as_the_batch and vectorised and inside


def _draws_of_equal_shape(first: Sites, second: Sites) -> dict[str, Tensor]:
    """Return the first run's draws of the sites that do not grow with the rows."""
    shapes = {name: site["value"].shape for name, site in second.items()}
    return {name: site["value"] for name, site in first.items() if site["value"].shape == shapes.get(name)}


def _log_prob(site: Site) -> Tensor:
    return site["fn"].log_prob(site["value"]).sum()


class _StoredParameters(Messenger):
    """Collects the names of the parameters that come from Pyro's global store, and not from ``owner``."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.own = set(map(id, owner.parameters()))
        self.names: tuple[str, ...] = ()

    def _pyro_post_param(self, msg: Site) -> None:
        if msg["name"] in pyro.get_param_store() and self.own.isdisjoint(map(id, msg["args"])):
            self.names += (msg["name"],)
