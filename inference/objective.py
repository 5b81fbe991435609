"""The loss of one batch in a fit, with its gradients and the figures that the history shows."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ib.core.draws import Draws
from pyro_ib.core.pair import Pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.core.structure import Structure
from pyro_ib.inference import modes
from pyro_ib.inference.batches import Batch, Batches
from pyro_ib.inference.beta import Budget, DualAscent
from pyro_ib.inference.distributed import Processes
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.inference.history import Entries, entries_of, table_of
from pyro_ib.inference.weighting import ClassWeight, ClassWeights, LossWeights, class_counts, class_weights
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs, rows_in
from pyro_ib.utils.modules import evaluated


class Outcome(NamedTuple):
    """All that the trainer needs of one batch.

    Attributes:
        gradients: One for each parameter that learns, or ``None`` where the loss does not reach it.
        rates: Each rate, for its β policy.
        names: The figures in ``table``.
        table: Their sums and their weights, [2, figures].
        size: The loss plus the gradients' norms, which is finite only if all of them are.
    """

    gradients: list[Tensor | None]
    rates: dict[str, Tensor]
    names: tuple[str, ...]
    table: Tensor
    size: Tensor


class Objective:
    """A pair's ``BetaELBO``, weighted for its training data.

    Making one runs the pair on a batch. That names the rates, and fails before anything has been changed.
    """

    def __init__(
        self,
        pair: Pair,
        recipe: Recipe,
        train: Batches,
        sample: Inputs,
        class_weight: ClassWeight | None,
        processes: Processes,
    ) -> None:
        self.pair = pair
        self.processes = processes
        with pair.evaluating():
            batch = pair.against_rival(*pair.on_device(pair.first_batch(sample)))
            self.structure = pair.structure(batch)
            _require_trainable(pair, self.structure)
            self.elbo = BetaELBO(
                copy.deepcopy(recipe.beta),
                recipe.particles,
                vectorize_particles=pair.vectorize,
                max_plate_nesting=self.structure.nesting,
            )
            self.elbo.weighted_terms(pair.model, pair.guide, batch, {}, LossWeights(self.structure))
            for policy in self.elbo.policies.values():
                if isinstance(policy, Budget) and (target := Draws.once(pair, batch).target):
                    policy.target_entries = target["value"].shape[1:].numel()
            self.weights = LossWeights(
                self.structure,
                total_rows=self._total_rows(train) if self.structure.has_globals else None,
                classes=None if class_weight is None else self._class_weights(train, class_weight),
            )
        if isinstance(recipe.beta, Budget) and len(self.elbo.row_rates) != 1:
            raise ValueError(
                f"max_rate needs one rate for the rows, not {self.elbo.row_rates}; "
                "give their sites the same infer={'rate': ...}"
            )

        self.parameters: list[Tensor] = []
        """Those that learn. The trainer sets them, since a callback may freeze some."""
        self.shares = torch.ones(2, dtype=pair.dtype, device=pair.device)
        """This process's share of a batch's targets, and of its rows."""
        # Dropout raises the rate in training, so a budget is held on a second pass without it.
        budgeted = [name for name, policy in self.elbo.policies.items() if isinstance(policy, DualAscent)]
        self.rates_without_dropout = budgeted if budgeted and modes.has_dropout(pair.guide) else []

    def terms(self, batch: Batch) -> Terms:
        """Evaluate the ELBO on a batch."""
        weights = self.weights
        if batch.weights is not None:
            weights = replace(weights, rows=batch.weights.to(self.shares))
        inputs = self.pair.against_rival(*batch.inputs)
        return self.elbo.weighted_terms(self.pair.model, self.pair.guide, inputs, {}, weights)

    def of_pair(self, batch: Batch) -> Outcome:
        """Differentiate the ELBO."""
        terms = self.terms(batch)
        loss, rates = terms.loss, terms.rates
        if self.rates_without_dropout:
            with torch.no_grad(), evaluated(self.pair):
                rates = self.terms(batch).rates
            budgeted = [rates[name] for name in self.rates_without_dropout]
            terms.figures["rate_without_dropout"] = torch.stack(budgeted).sum()
        if self.processes.size > 1:
            of_targets, of_rows = self.shares
            loss = of_targets * terms.distortion + of_rows * terms.weighted_rates
            rates = {name: of_rows * rate for name, rate in rates.items()}
        return self._differentiated(loss, rates, entries_of(terms, batch.inputs))

    def of_rival(self, batch: Batch) -> Outcome:
        """Differentiate the generator's loss."""
        loss = self.pair.rival_loss(*batch.inputs)
        entries: Entries = {"generator_loss": (loss, rows_in(batch.inputs) or 1)}
        return self._differentiated(self.shares[1] * loss, {}, entries)

    def share_out(self, batch: Batch) -> None:
        """Agree with the other processes on what share of the whole batch this part is."""
        self.shares[0] = self.pair.labelled(*batch.inputs)
        self.shares[1] = rows_in(batch.inputs) or 1
        totals = self.shares.clone()
        self.processes.add_up([totals])
        self.shares /= totals.clamp(min=1)

    def _differentiated(self, loss: Tensor, rates: Mapping[str, Tensor], entries: Entries) -> Outcome:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        gradients = [parameter.grad for parameter in self.parameters]
        with torch.no_grad():
            norms = torch._foreach_norm([each for each in gradients if each is not None])
            size = torch.stack([loss, *norms]).sum()
            rates = {name: rate.detach() for name, rate in rates.items()}
            return Outcome(gradients, rates, tuple(entries), table_of(entries), size)

    def _total_rows(self, train: Batches) -> float:
        """A global latent's KL is shared out over all the rows, so it needs their number."""
        rows = sum(rows_in(batch.inputs) or self._plate_size(batch.inputs) for batch in train)
        total = self._over_processes(train, torch.tensor(float(rows), device="cpu"))
        return total.item() * train.mean_weight

    def _plate_size(self, inputs: Inputs) -> int:
        sites = Draws.once(self.pair, inputs).model.values()
        frame = next(filter(None, map(self.structure.frame, sites)))
        return frame.full_size or frame.size

    def _class_weights(self, train: Batches, given: ClassWeight) -> ClassWeights:
        targets = ((Draws.once(self.pair, batch.inputs).target, batch.weights) for batch in train)
        target, counts = class_counts(targets)
        weights = class_weights(given, self._over_processes(train, counts))
        return ClassWeights(target, weights.to(self.pair.like))

    def _over_processes(self, train: Batches, count: Tensor) -> Tensor:
        """Every process has counted all the data, unless a loader gives each its own part."""
        if not train.sharded or self.processes.size == 1:
            return count
        total = count.to(self.pair.device, copy=True)
        self.processes.add_up([total])
        return total.cpu()


def row_rates(pair: Pair, inputs: Inputs) -> list[str]:
    """Return the names of the rates that a single β applies to, which are all but the global ones."""
    elbo = BetaELBO()
    with pair.evaluating():
        weights = LossWeights(pair.structure(inputs))
        elbo.weighted_terms(pair.model, pair.guide, pair.on_device(pair.first_batch(inputs)), {}, weights)
    return elbo.row_rates


def require_labels(pair: Pair, batches: Batches, name: str) -> None:
    """Raise unless some batch has something to learn from."""
    with pair.evaluating():
        if not any(pair.labelled(*batch.inputs) for batch in batches):
            raise ValueError(f"the {name} data has no labels: it is empty, or every target is missing")


def warn_of_unused_beta(elbo: BetaELBO, beta: object) -> None:
    """One β for all rates leaves the global latents at 1, so it does nothing if there are no others."""
    for_all_rates = beta is not None and not isinstance(beta, Mapping) and beta != 1
    only_globals = bool(elbo.policies) and not elbo.row_rates
    checks.unused("on global latents, unless it names them in a dict", beta=for_all_rates and only_globals)


def _require_trainable(pair: Pair, structure: Structure) -> None:
    if structure.stored:
        raise ValueError(
            f"the parameter {structure.stored[0]!r} is in Pyro's global store, which fit does not train; "
            "make it an nn.Parameter or a PyroParam of the model or the guide"
        )
    if not any(parameter.requires_grad for parameter in pair.parameters()):
        raise ValueError("the pair has nothing to train: all its parameters are frozen, or it has none")
