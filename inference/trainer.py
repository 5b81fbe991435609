"""The optimiser's side of a fit: steps, the average of the weights, and validation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ib.core.pair import Pair
from pyro_ib.core.recipe import Recipe
from pyro_ib.inference import modes
from pyro_ib.inference.adam import Adam
from pyro_ib.inference.batches import Batch, Batches
from pyro_ib.inference.beta import BetaPolicy, Constant, DualAscent
from pyro_ib.inference.distributed import Processes
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.inference.gradients import Mode, Step
from pyro_ib.inference.history import Entries, Means, entries_of
from pyro_ib.inference.portions import Portion
from pyro_ib.inference.recording import replayer
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import is_ours
from pyro_ib.utils.inputs import Inputs, rows_in
from pyro_ib.utils.modules import evaluated
from pyro_ib.utils.rng import seeded

CHECK_EVERY = 100
"""Steps between two looks at the guard against non-finite values, on the CPU.

Elsewhere a look would wait for the device, so there is one an epoch. No weight moves once the guard is up.
"""


def training_inputs(pair: Pair, inputs: Inputs) -> Inputs:
    """Return the arguments of the model and the guide for a batch of the data."""
    return pair.against_rival(*inputs)


def parameter_groups(pair: Pair, sample: Inputs, recipe: Recipe, encoder_rate: float | None) -> list[Any]:
    """Return Adam's groups. With a rate of its own, the encoder gets its own part of each."""
    groups = pair.parameter_groups(*sample)
    if encoder_rate is None:
        return groups
    pace = checks.number("encoder_learning_rate", encoder_rate, positive=True) / recipe.learning_rate
    guide = set(pair.guide.parameters()) if isinstance(pair.guide, nn.Module) else set()
    encoder = guide & {each for module in pair.given_modules() for each in module.parameters()} or guide
    if not encoder:
        raise ValueError("encoder_learning_rate needs a guide that is a module with parameters")
    return [
        {**group, "params": [each for each in group["params"] if (each in encoder) == own], **changes}
        for group in groups
        for own, changes in ((False, {}), (True, {"pace": pace}))
    ]


def _moved_on(policies: list[BetaPolicy], *rates: Tensor) -> list[Tensor]:
    for policy, rate in zip(policies, rates, strict=True):
        policy._update(rate)
    return [policy.value for policy in policies]


class Trainer:
    """Steps a pair with Adam, for a run of ``steps`` steps."""

    def __init__(
        self,
        pair: Pair,
        elbo: BetaELBO,
        portion: Portion,
        recipe: Recipe,
        steps: int,
        groups: list[Any],
        mode: Mode,
        processes: Processes,
    ) -> None:
        self.pair, self.elbo, self.portion, self.recipe = pair, elbo, portion, recipe
        self.steps, self.processes = steps, processes
        rival = pair.rival
        self.player = Step(pair, self._objective, mode)
        self.rival = None if rival is None else Step(pair, self._rival_objective, mode)
        self.smoothed = [
            each for each in (pair if rival is None else rival).parameters() if each.requires_grad
        ]
        self.average = [parameter.detach().clone() for parameter in self.smoothed] if recipe.average else []
        # Dropout raises the rate in training, so a budget is held on a pass without it.
        self.budgeted = [name for name, policy in elbo._policies.items() if isinstance(policy, DualAscent)]
        self.second_pass = bool(self.budgeted) and modes.has_dropout(pair.guide)
        self.anneal = pair.anneal
        self.statistics = modes.with_statistics(pair)
        self.step = self.noise_seed = 0
        self.move: Callable[..., Any] | None = None
        # This rank's share of a batch's targets, and of its rows.
        self.shares = torch.ones(2, dtype=pair.dtype, device=pair.device)
        self.failed = torch.zeros((), dtype=torch.float32, device=pair.device)
        self.optimizer = Adam(groups, self.failed)

    def epoch(self, batches: Batches, on_step: Any) -> dict[str, float]:
        """Train on each batch, and return the epoch's means."""
        if not self.step or not self.pair.training or self.player.stale():
            modes.start_training(self.pair)
            for step in filter(None, (self.player, self.rival)):
                step.refresh()
        buffers = [(buffer, buffer.clone()) for buffer in self.pair.buffers()]
        means, scalars = Means(), {}
        for batch in batches:
            # One row has no spread, so it is normalised by the running statistics.
            with evaluated(*self.statistics) if self.statistics and rows_in(batch[0]) == 1 else nullcontext():
                scalars = (self._step if self.processes.size == 1 else self._shared_step)(batch, means)
            on_step()
            if self.step % CHECK_EVERY == 0 and self.failed.is_cpu and self.failed:
                break
        if self.failed:
            # The forward pass may already have written NaN into running statistics.
            for buffer, before in buffers:
                buffer.copy_(before)
            raise FloatingPointError(
                "the loss or its gradient became non-finite (NaN or infinite), so training stopped before "
                "that step reached the weights; try a smaller learning_rate, or rescale the data"
            )
        self.processes.copy_first(self.pair)  # Running statistics differ between ranks.
        betas = {name: scalars[f"beta {name}"].item() for name in self.elbo._policies}
        self.pair.beta = betas
        named = {"beta" if len(betas) == 1 else f"beta_{name}": beta for name, beta in betas.items()}
        return {**means.read(), **named}

    def _shared_step(self, batch: Batch, means: Means) -> dict[str, Tensor]:
        self.shares[0], self.shares[1] = self.pair.labelled(*batch[0]), rows_in(batch[0]) or 1
        self.processes.add_up([totals := self.shares.clone()])
        self.shares /= totals.clamp(min=1)
        # All ranks draw the same order of rows, and each its own noise.
        with seeded(self.pair.device, self.noise_seed, self.step, self.processes.rank):
            return self._step(batch, means)

    def _step(self, batch: Batch, means: Means) -> dict[str, Tensor]:
        learning_rate = self._learning_rate()
        if self.anneal:
            self.anneal(self.step / max(self.steps - 1, 1))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("pace", 1.0)
            if "late_decay" in group:
                group["weight_decay"] = group["late_decay"] * min(1.0, 5 * self.step / self.steps) ** 2
        scalars = self._descend(self.player, batch, means)
        self._move_betas([scalars[f"rate {name}"] for name in self.elbo._policies])
        if self.rival is not None:
            # CUDA graphs reuse their outputs.
            scalars = {name: value.clone() for name, value in scalars.items()}
            self._descend(self.rival, batch, means)
        self.step += 1
        if self.average:
            # Early on the memory is shorter, so that the random start is soon forgotten.
            memory = max(1.0, min(self.recipe.average * self.steps, self.step / 10))
            with torch.no_grad():
                torch._foreach_lerp_(self.average, list(self.smoothed), 1 / memory)
        return scalars

    def _move_betas(self, rates: list[Tensor]) -> None:
        """A policy's step is a dozen tiny operations, so it is replayed whenever the pair's is."""
        if self.move is None:
            policies = nn.ModuleList(self.elbo._policies.values())
            moves = any(not isinstance(each, Constant) for each in policies)
            self.move = partial(_moved_on, list(self.elbo._policies.values()))
            if moves and self.player.mode != "plain" and all(map(is_ours, policies)):
                self.move = replayer(self.move, [rate.clone() for rate in rates], policies)
        self.move(*rates)

    def _descend(self, step: Step, batch: Batch, means: Means) -> dict[str, Tensor]:
        """Step the parameters that an objective reaches. Adam leaves the other player's alone."""
        outcome = step(batch)
        if self.processes.size > 1:
            gradients = [each.grad for each in step.parameters if each.grad is not None]
            rates = [value for name, value in outcome.scalars.items() if name.startswith("rate ")]
            self.processes.add_up([*gradients, *rates, outcome.table, outcome.failed])
        torch.logical_or(self.failed, outcome.failed, out=self.failed)
        self.optimizer.step()
        means.add_table(outcome.names, outcome.table)
        return outcome.scalars

    def _objective(self, batch: Batch) -> tuple[Tensor, Entries, dict[str, Tensor]]:
        terms = self._terms(batch)
        loss, rates = terms.loss, terms.rates
        if self.second_pass:
            with torch.no_grad(), evaluated(self.pair):
                rates = self._terms(batch).rates
            terms.figures["rate_without_dropout"] = torch.stack([rates[name] for name in self.budgeted]).sum()
        if self.processes.size > 1:
            loss = self.shares[0] * terms.distortion + self.shares[1] * (loss - terms.distortion)
            rates = {name: self.shares[1] * rate for name, rate in rates.items()}
        scalars = {f"rate {name}": rate for name, rate in rates.items()}
        scalars |= {f"beta {name}": beta for name, beta in terms.betas.items()}
        return loss, entries_of(terms, batch[0]), scalars

    def _rival_objective(self, batch: Batch) -> tuple[Tensor, Entries, dict[str, Tensor]]:
        loss = self.pair.rival_loss(*batch[0])  # type: ignore[operator]
        return self.shares[1] * loss, {"generator_loss": (loss, rows_in(batch[0]) or 1)}, {}

    def _terms(self, batch: Batch) -> Terms:
        inputs, weights = batch
        portion = self.portion if weights is None else replace(self.portion, weights=weights.to(self.shares))
        return self.elbo._terms(
            self.pair.model, self.pair.guide, training_inputs(self.pair, inputs), {}, portion
        )

    def _learning_rate(self) -> float:
        if not self.recipe.cosine:
            return self.recipe.learning_rate
        warm = min(1.0, (self.step + 1) / (0.02 * self.steps))
        return self.recipe.learning_rate * warm * (1 + math.cos(math.pi * self.step / self.steps)) / 2

    def validate(self, batches: Batches, seed: int) -> dict[str, float]:
        """Return the validation means. Every call draws the same noise, so that epochs compare."""
        means, pair = Means(), self.pair
        if True:
            with pair.evaluating(seed):
                pair.calibrate(inputs for inputs, _ in batches)
        with pair.evaluating(seed):
            for batch in batches:
                entries = (
                    entries_of(self._terms(batch), batch[0]) if self.recipe.monitor in ("loss", None) else {}
                )
                if True:
                    weight = pair.labelled(*batch[0])
                    entries |= {name: (score, weight) for name, score in pair.scores(*batch[0]).items()}
                if self.recipe.monitor not in (*entries, None):
                    raise ValueError(
                        f"the recipe monitors {self.recipe.monitor!r}, which scores does not give"
                    )
                means.add(entries)
        return {f"val_{name}": mean for name, mean in means.read().items()}

    def keep_average(self) -> None:
        """Put the averaged weights, if there are any, into the pair for good. Frozen ones stay."""
        with torch.no_grad():
            for parameter, average in zip(self.smoothed, self.average, strict=False):
                if parameter.requires_grad:
                    parameter.copy_(average)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights into the pair for a while."""
        raw = [parameter.detach().clone() for parameter in self.smoothed] if self.average else []
        try:
            self.keep_average()
            yield
        finally:
            with torch.no_grad():
                for parameter, value in zip(self.smoothed, raw, strict=False):
                    parameter.copy_(value)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Return every tensor that the next step depends on, in named sections."""
        return {
            "pair": self.pair.state_dict(),
            "average": {str(index): average for index, average in enumerate(self.average)},
            "step": {"step": torch.tensor(self.step, device="cpu")},
            **{f"beta {name}": policy.state_dict() for name, policy in self.elbo._policies.items()},
            **{f"adam {index}": state for index, state in self.optimizer.state_dict()["state"].items()},
        }

    def restore(self, sections: dict[str, dict[str, Tensor]]) -> None:
        """Take up the state that ``state`` returned."""
        self.pair.load_state_dict(sections["pair"])
        for index, average in enumerate(self.average):
            average.copy_(sections["average"][str(index)])
        self.step = int(sections["step"]["step"])
        for name, policy in self.elbo._policies.items():
            policy.load_state_dict(sections[f"beta {name}"])
        adam = {int(name[5:]): state for name, state in sections.items() if name.startswith("adam ")}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": adam})
