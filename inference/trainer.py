"""The optimiser's side of a fit: steps, the average of the weights, and validation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyro_ib.inference.batches import Batches, has_rows
from pyro_ib.inference.beta import DualAscent
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.inference.steps import Mode, Step
from pyro_ib.inference.tally import Entries, Tally, entries_of
from pyro_ib.inference.team import ALONE, Team
from pyro_ib.pair import Inputs, Pair, Recipe
from pyro_ib.rng import seeded

CHECK_EVERY = 100
"""Steps between two looks at the guard against non-finite values. Each look waits for the device."""


class Trainer:
    """Steps a pair with Adam, for a run of ``steps`` steps on data with about ``labelled`` targets."""

    def __init__(
        self,
        pair: Pair,
        elbo: BetaELBO,
        recipe: Recipe,
        steps: int,
        labelled: int,
        mode: Mode = "plain",
        team: Team = ALONE,
    ) -> None:
        self.pair, self.elbo, self.recipe, self.steps, self.team = pair, elbo, recipe, steps, team
        rival = pair._rival()
        self.player = Step(pair, self._objective, mode)
        self.rival = None if rival is None else Step(pair, self._rival_objective, mode)
        self.smoothed = [
            each for each in (pair if rival is None else rival).parameters() if each.requires_grad
        ]
        self.optimizer = torch.optim.Adam(pair._parameter_groups(labelled), fused=True)
        self.average = [parameter.detach().clone() for parameter in self.smoothed] if recipe.average else []
        self.second_pass = recipe.drops_inputs and any(
            isinstance(p, DualAscent) for p in elbo._policies.values()
        )
        self.step = self.noise_seed = 0
        # This rank's share of a batch's targets, and of its rows.
        self.shares = torch.ones(2, dtype=pair._dtype, device=pair._device)
        # While this is 1, fused Adam skips its update, without the host having to know.
        self.failed = torch.zeros((), dtype=torch.float32, device=pair._device)
        self.optimizer.found_inf = self.failed  # type: ignore[attr-defined]

    def epoch(self, batches: Batches, on_step: Any) -> dict[str, float]:
        """Train on each batch, and return the epoch's means."""
        self.pair.train()
        buffers = [(buffer, buffer.clone()) for buffer in self.pair.buffers()]
        tally, scalars = Tally(), {}
        for inputs in batches:
            scalars = self._step(inputs, tally) if self.team.size == 1 else self._shared_step(inputs, tally)
            on_step()
            if self.step % CHECK_EVERY == 0 and self.failed:
                break
        if self.failed:
            # The forward pass may already have written NaN into running statistics.
            for buffer, before in buffers:
                buffer.copy_(before)
            raise FloatingPointError(
                "the loss or its gradient became non-finite (NaN or infinite), so training stopped before "
                "that step reached the weights; try a smaller learning_rate, or rescale the data"
            )
        self.team.copy_first(self.pair)  # Running statistics differ between ranks.
        betas = {name: scalars[f"beta {name}"].item() for name in self.elbo._policies}
        self.pair.beta = betas
        named = {"beta" if len(betas) == 1 else f"beta_{name}": beta for name, beta in betas.items()}
        return {**tally.means(), **named}

    def _shared_step(self, inputs: Inputs, tally: Tally) -> dict[str, Tensor]:
        self.shares[0], self.shares[1] = (
            self.pair._observed(*inputs),
            len(inputs[0]) if has_rows(inputs) else 1,
        )
        self.team.add_up([totals := self.shares.clone()])
        self.shares /= totals.clamp(min=1)
        # All ranks draw the same order of rows, and each its own noise.
        with seeded(self.pair._device, self.noise_seed, self.step, self.team.rank):
            return self._step(inputs, tally)

    def _step(self, inputs: Inputs, tally: Tally) -> dict[str, Tensor]:
        learning_rate = self._learning_rate()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("pace", 1.0)
        scalars = self._descend(self.player, inputs, tally)
        for name, policy in self.elbo._policies.items():
            policy._update(scalars[f"rate {name}"])
        if self.rival is not None:
            scalars = {
                name: value.clone() for name, value in scalars.items()
            }  # CUDA graphs reuse their outputs.
            self._descend(self.rival, inputs, tally)
        self.step += 1
        if self.average:
            # Early on the memory is shorter, so that the random start is soon forgotten.
            memory = max(1.0, min(self.recipe.average * self.steps, self.step / 10))
            with torch.no_grad():
                torch._foreach_lerp_(self.average, list(self.smoothed), 1 / memory)
        return scalars

    def _descend(self, step: Step, inputs: Inputs, tally: Tally) -> dict[str, Tensor]:
        """Step the parameters that an objective reaches. Adam leaves the other player's alone."""
        outcome = step(inputs)
        if self.team.size > 1:
            gradients = [each.grad for each in step.parameters if each.grad is not None]
            rates = [value for name, value in outcome.scalars.items() if name.startswith("rate ")]
            self.team.add_up([*gradients, *rates, outcome.table, outcome.failed])
        self.failed.masked_fill_(outcome.failed.bool(), 1)
        self.optimizer.step()
        tally.add_table(outcome.names, outcome.table)
        return outcome.scalars

    def _objective(self, inputs: Inputs) -> tuple[Tensor, Entries, dict[str, Tensor]]:
        terms = self._terms(inputs)
        loss, rates = terms.loss, terms.rates
        if self.second_pass:
            with torch.no_grad():
                self.pair.eval()
                rates = self._terms(inputs).rates
                self.pair.train()
            terms.figures["rate_without_dropout"] = torch.stack([*rates.values()]).sum()
        if self.team.size > 1:
            loss = self.shares[0] * terms.distortion + self.shares[1] * (loss - terms.distortion)
            rates = {name: self.shares[1] * rate for name, rate in rates.items()}
        scalars = {f"rate {k}": v for k, v in rates.items()} | {
            f"beta {k}": v for k, v in terms.betas.items()
        }
        return loss, entries_of(terms, inputs), scalars

    def _rival_objective(self, inputs: Inputs) -> tuple[Tensor, Entries, dict[str, Tensor]]:
        loss = self.pair._rival_loss(*inputs)
        return self.shares[1] * loss, {"generator_loss": (loss, len(inputs[0]))}, {}

    def _terms(self, inputs: Inputs) -> Terms:
        return self.elbo.terms(self.pair.model, self.pair.guide, *self.pair._training_inputs(*inputs))

    def _learning_rate(self) -> float:
        if not self.recipe.cosine:
            return self.recipe.learning_rate
        warm = min(1.0, (self.step + 1) / (0.02 * self.steps))
        return self.recipe.learning_rate * warm * (1 + math.cos(math.pi * self.step / self.steps)) / 2

    def validate(self, batches: Batches, seed: int) -> dict[str, float]:
        """Return the validation means. Every call draws the same noise, so that epochs compare."""
        tally = Tally()
        with self.pair._evaluating(seed):
            for inputs in batches:
                entries = entries_of(self._terms(inputs), inputs) if self.recipe.monitor == "loss" else {}
                weight = self.pair._observed(*inputs)
                tally.add(
                    entries | {name: (score, weight) for name, score in self.pair._scores(*inputs).items()}
                )
        return {f"val_{name}": mean for name, mean in tally.means().items()}

    def keep_average(self) -> None:
        """Put the averaged weights, if there are any, into the pair for good."""
        with torch.no_grad():
            for parameter, average in zip(self.smoothed, self.average, strict=False):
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
            "step": {"step": torch.tensor(self.step)},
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
