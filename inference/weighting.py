"""The loss weights: what each site's cost is multiplied by, and how many items it is a mean over."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from pyro_ib.core.sites import Frame, Site, Sites, base, full_size, known, plates, rows_plate
from pyro_ib.core.structure import Structure
from pyro_ib.utils import checks

ClassWeight = Sequence[float] | Mapping[int, float] | str
"""A weight for each class, or ``"balanced"``."""


class ClassWeights(NamedTuple):
    """A weight for each class of the site ``target``."""

    target: str
    values: Tensor


@dataclass(frozen=True)
class LossWeights:
    """What ``fit`` knows about a batch, and stock ``SVI`` does not.

    Attributes:
        total_rows: The rows of the whole data set, each counted by its weight.
        rows: A weight for each of the batch's rows, with a mean of 1 over the data set.
    """

    structure: Structure | None = None
    total_rows: float | None = None
    rows: Tensor | None = None
    classes: ClassWeights | None = None


class Weighting:
    """Applies the loss weights to one run of a model, whose first argument had ``given_rows`` rows."""

    def __init__(self, model: Sites, given_rows: int, weights: LossWeights) -> None:
        self.model = model
        self.given_rows = given_rows
        self.structure = weights.structure
        self.total_rows = weights.total_rows
        self.plate = self._rows_plate()
        self.plate_size = full_size(self.plate) if self.plate else 1
        self.row_weights = weights.rows
        if weights.classes is not None:
            by_class = _weight_of_each_row(model[weights.classes.target], weights.classes.values)
            self.row_weights = by_class if weights.rows is None else weights.rows * by_class

    def is_global(self, site: Site) -> bool:
        """Whether a site's cost counts once for the whole data set."""
        if self.plate is None or "per" in site["infer"]:
            return False
        if self.structure is not None and site["name"] in self.structure.per_batch:
            return False
        return self._frame(site) is None

    def items(self, site: Site) -> Tensor | float:
        """Return the number of items that a site's cost is a mean over."""
        if "per" in site["infer"]:
            return site["infer"]["per"]
        # A plate that is longer than its batch has been told the size of the data set already.
        subsampled = self.given_rows not in (0, self.plate_size)
        if self.total_rows and not subsampled and self.is_global(site):
            return self.total_rows
        return self.plate_size

    def weighted(self, values: Tensor, site: Site, guide: Sites) -> Tensor:
        """Multiply each row's entries by its weight. A site over the edges of graphs is split by graph."""
        if self.row_weights is None:
            return values
        posterior = guide.get(site["name"], site)["fn"]
        if self.given_rows and hasattr(posterior, "divergence_by_item"):
            return (posterior.divergence_by_item(site["fn"]) @ self.row_weights).expand(values.shape)
        frame = self._frame(site)
        if frame is None:
            return values
        if frame.size != len(self.row_weights):
            raise ValueError(f"rows cannot be weighted while the plate {frame.name!r} subsamples them")
        inner_plates = -1 - frame.dim
        return values * self.row_weights.view(-1, *[1] * inner_plates)

    def _rows_plate(self) -> Frame | None:
        if self.structure is None:
            return rows_plate(self.model, self.given_rows)
        return next(filter(None, map(self.structure.frame, self.model.values())), None)

    def _frame(self, site: Site) -> Frame | None:
        """Return the rows' plate, if the site is in it.

        With no structure, a plate as long as the rows' counts too: for an observed site, and for the codes
        of a model that has none in the rows' plate itself.
        """
        if self.structure is not None:
            return self.structure.frame(site)
        if self.plate is None or self.plate in site["cond_indep_stack"]:
            return self.plate
        latents = (each for each in self.model.values() if not each["is_observed"])
        any_name = site["is_observed"] or not any(self.plate in each["cond_indep_stack"] for each in latents)
        for frame in plates(site):
            if frame.name == self.plate.name or (any_name and full_size(frame) == self.plate_size):
                return frame
        return None


def _weight_of_each_row(target: Site, by_class: Tensor) -> Tensor:
    """A row without a label has weight 1."""
    weights = by_class[target["value"].long()].where(known(target), 1)
    return weights.reshape(-1, target["value"].numel())[0]


def class_counts(targets: Iterable[tuple[Site | None, Tensor | None]]) -> ClassWeights:
    """Count each class over the target sites of some batches, whose rows may have weights.

    The counting is done on the CPU, since a weighted count has no deterministic kernel on a GPU.
    """
    counts = []
    for site, row_weights in targets:
        distribution = base(site["fn"]) if site else None
        if site is None or site["fn"].event_dim or not isinstance(distribution, Categorical | Bernoulli):
            raise ValueError("class_weight needs a target with one class for each item")
        classes = distribution.param_shape[-1] if isinstance(distribution, Categorical) else 2
        weights = known(site).reshape(-1).cpu().double()
        if row_weights is not None:
            weights = weights * row_weights.cpu()
        counts.append(site["value"].reshape(-1).cpu().long().bincount(weights, classes))
        name = site["name"]
    return ClassWeights(name, torch.stack(counts).sum(0))


def class_weights(given: ClassWeight, counts: Tensor) -> Tensor:
    """Return a weight for each class, scaled to a mean of 1 over the labelled rows."""
    classes = len(counts)
    if isinstance(given, Mapping):
        if unknown := set(given) - set(range(classes)):
            raise ValueError(
                f"class_weight names the class {unknown.pop()!r}; classes are 0 to {classes - 1}"
            )
        given = [given.get(label, 1.0) for label in range(classes)]
    if isinstance(given, str) and given == "balanced":
        weights = counts.reciprocal().where(counts > 0, 0)
    else:
        weights = checks.weights("class_weight", given, classes, "class, or 'balanced'")
    if not weights @ counts:
        raise ValueError("class_weight gives every class in the training data a weight of 0")
    return weights * counts.sum() / (weights @ counts)
