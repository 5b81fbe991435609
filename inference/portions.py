"""How one batch stands to the whole data set: what each site's cost is divided by, and weighted by."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyro_ib.core.sites import Frame, Site, Sites, full_size, known, plates, rows_plate
from pyro_ib.core.structure import Structure
from pyro_ib.utils.inputs import rows_in


@dataclass(frozen=True)
class Portion:
    """What ``fit`` knows about a batch and stock ``SVI`` does not.

    Attributes:
        total: The rows of the whole data set, each counted by its weight.
        weights: One for each of the batch's rows, with a mean of 1 over the data set.
        by_class: The name of a target, and a weight for each of its classes.
    """

    structure: Structure | None = None
    total: float | None = None
    weights: Tensor | None = None
    by_class: tuple[str, Tensor] | None = None


class Counting:
    """The rows of one run of a model."""

    def __init__(self, model: Sites, args: tuple[Any, ...], portion: Portion) -> None:
        self.portion, self.given, structure = portion, rows_in(args), portion.structure
        self.main = (
            next(filter(None, map(structure.frame, model.values())), None)
            if structure
            else rows_plate(model, self.given)
        )
        self.rows, self.weights = full_size(self.main) if self.main else 1, portion.weights
        self.model = model
        if portion.by_class:
            site, weights = model[portion.by_class[0]], portion.by_class[1]
            weights = (
                weights[site["value"].long()].where(known(site), 1).reshape(-1, site["value"].numel())[0]
            )
            self.weights = weights if self.weights is None else self.weights * weights

    def frame(self, site: Site) -> Frame | None:
        """Return the rows' plate if the site is in it. Codes may have a plate of their own, as long."""
        if self.portion.structure:
            return self.portion.structure.frame(site)
        if self.main in site["cond_indep_stack"] or not self.main:
            return self.main
        alike = [
            frame for frame in plates(site) if self.main.name == frame.name or full_size(frame) == self.rows
        ]
        apart = not any(
            self.main in s["cond_indep_stack"] and not s["is_observed"] for s in self.model.values()
        )
        return next(
            (frame for frame in alike if apart or site["is_observed"] or frame.name == self.main.name), None
        )

    def is_global(self, site: Site) -> bool:
        """Whether a site's cost counts once for the whole data set."""
        structure = self.portion.structure
        of_batch = "per" in site["infer"] or (structure and site["name"] in structure.per_batch)
        return bool(self.main) and not of_batch and self.frame(site) is None

    def items(self, site: Site) -> Any:
        """Return the number of items that a site's cost is a mean over."""
        if "per" in site["infer"]:
            return site["infer"]["per"]
        # A plate that is longer than its batch has been told the size of the data set already.
        whole = self.portion.total and self.given in (0, self.rows) and self.is_global(site)
        return self.portion.total if whole else self.rows

    def weighted(self, values: Tensor, site: Site, guide: Sites) -> Tensor:
        """Multiply each row's entries by its weight. The coins of ragged rows are first split by row."""
        law = guide.get(site["name"], site)["fn"]
        if self.weights is not None and self.given and hasattr(law, "divergence_by_item"):
            return (law.divergence_by_item(site["fn"]) @ self.weights).expand(values.shape)
        if self.weights is None or (frame := self.frame(site)) is None:
            return values
        if frame.size != len(self.weights):
            raise ValueError(f"rows cannot be weighted while the plate {frame.name!r} subsamples them")
        return values * self.weights.view(-1, *[1] * (-1 - frame.dim))
