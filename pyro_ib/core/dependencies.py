"""Which of a pair's arguments its distributions read, found by giving each row another row's argument."""

import itertools
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_ib.core.passes import Traceable
from pyro_ib.core.sites import Fixed, Site, Sites, base, traced
from pyro_ib.utils.inputs import Inputs, leaves, mapped, rows_in, select, spaced_rows

COMPARED_ROWS = 64


class Dependencies:
    """What the model and the guide read. It decides which quantities the figures are bounds on.

    Args:
        inputs: The pair's arguments. Nothing is shifted in data that has no rows.
        target: The name of the observed target's site, and its values for all the rows.
    """

    def __init__(self, pair: Traceable, inputs: Inputs, target: tuple[str, Tensor] | None, seed: int) -> None:
        self.pair = pair
        self.seed = seed
        self.target_name = target[0] if target else ""
        self.rows = rows_in(inputs)
        given = [place for place, part in enumerate(inputs) if part is not None]
        self.holding_target = [place for place in given if target and _holds(inputs[place], target[1])]
        # The first argument is always an input. A target that no argument equals comes from the last one.
        self.target_places = set(self.holding_target or given[-1:]) - {0} if target else set()
        self.input_places = set(given) - self.target_places
        if self.rows and not pair.structure(inputs).tied:
            inputs = select(inputs, spaced_rows(self.rows, min(max(self.rows, 2), COMPARED_ROWS)))
        self.inputs = inputs

    def quantities(self) -> tuple[str, str]:
        """Return what the rate and the relevance are bounds on."""
        if not self.rows:
            return "I(X;Z)", "I(Z;Y)"
        reading_input = self._changed_in_model(self.input_places)
        reading_target = self._changed_in_model(self.target_places)
        latents = self._sites[1].keys()
        if reading_input & latents:
            rate = "KL from a prior that reads x"
        else:
            rate = "I(X;Z|Y)" if reading_target & latents else "I(X;Z)"
        return rate, "I(X,Z;Y)" if reading_input - latents else "I(Z;Y)"

    def guide_reads_target(self) -> bool:
        """Whether the code is drawn with the target in view, as in an autoencoder."""
        if 0 in self.holding_target and len(self.holding_target) > 1:
            return True  # The input was given twice.
        for place, (model, guide) in self._target_sources.items():
            # An array that holds the target in one column, beside the inputs, does not count.
            is_mostly_target = (
                2 * model[self.target_name]["value"].numel() > leaves(self.inputs)[place].numel()
            )
            if is_mostly_target and any(_differs(site, guide[name]) for name, site in self._sites[1].items()):
                return True
        return False

    def likelihood_reads_target(self) -> bool:
        """Whether the target's distribution is computed from its own entries, as an autoregressive one is."""
        for model, _ in self._target_sources.values():
            site, other = self._sites[0][self.target_name], model[self.target_name]
            if not _score_alike(base(site["fn"]), base(other["fn"]), site["value"]):
                return True
        return False

    def with_targets_of(self, inputs: Inputs, rows: Tensor) -> Inputs:
        """Return inputs of the same form in which each row has the target of another."""
        return _rearranged(inputs, self._target_sources, rows)

    @cached_property
    def _target_sources(self) -> dict[int, tuple[Sites, Sites]]:
        """The arrays that the target comes from, by their place among all, and the run with each shifted."""
        if not self.rows or not self.target_name:
            return {}
        y = self._sites[0][self.target_name]["value"]
        arrays = [place for place, part in enumerate(leaves(self.inputs)) if isinstance(part, Tensor)]
        runs = {place: self._rerun(_rearranged(self.inputs, [place], self._shift)) for place in arrays}
        return {place: run for place, run in runs.items() if not _same(run[0][self.target_name]["value"], y)}

    @cached_property
    def _sites(self) -> tuple[Sites, Sites]:
        with self.pair.evaluating(self.seed):
            return traced(self.pair.model, self.pair.guide, *self.pair.on_device(self.inputs))

    @property
    def _shift(self) -> Tensor:
        return torch.arange(rows_in(self.inputs), device="cpu").roll(1)

    def _rerun(self, inputs: Inputs) -> tuple[Sites, Sites]:
        """Run on other inputs, with every latent at the value that it had."""
        model, guide = self._sites
        values = {name: site["value"] for name, site in {**model, **guide}.items()}
        with self.pair.evaluating(self.seed), Fixed(values):
            return traced(self.pair.model, self.pair.guide, *self.pair.on_device(inputs))

    def _changed_in_model(self, places: Collection[int]) -> set[str]:
        """Return the model's sites whose distributions change when those arguments are shifted."""
        model = self._sites[0]
        shifted = [select(part, self._shift) if n in places else part for n, part in enumerate(self.inputs)]
        with self.pair.evaluating(self.seed), Fixed({name: site["value"] for name, site in model.items()}):
            other = traced(self.pair.model, lambda *_: None, *self.pair.on_device(tuple(shifted)))[0]
            return {name for name, site in model.items() if _differs(site, other[name])}


def _rearranged(inputs: Inputs, places: Collection[int], rows: Tensor) -> Inputs:
    """Reorder the rows of the arrays at the given places among all the inputs' arrays."""
    counter = itertools.count()
    return mapped(lambda part: select(part, rows) if next(counter) in places else part, inputs)


def _holds(argument: object, y: Tensor) -> bool:
    return isinstance(argument, Tensor) and argument.numel() == y.numel() and _same(argument.to_dense(), y)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.cpu().flatten().double().nan_to_num().equal(second.cpu().flatten().double().nan_to_num())


def _differs(site: Site, other: Site) -> bool:
    """Whether the two distributions score the first site's value differently."""
    return not _score_alike(site["fn"], other["fn"], site["value"])


def _score_alike(first: Distribution, second: Distribution, value: Tensor) -> bool:
    with torch.no_grad():
        return first.log_prob(value).allclose(second.log_prob(value), equal_nan=True)
