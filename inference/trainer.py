"""The training loop: steps, epochs, validation, and the choice of the epoch to keep."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from tqdm import tqdm

from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.inference import modes
from pyro_ib.inference.batches import Batch
from pyro_ib.inference.beta import Anneal
from pyro_ib.inference.history import Entries, Means, Row, entries_of
from pyro_ib.inference.learning_rates import set_schedule
from pyro_ib.inference.objective import Objective, Outcome
from pyro_ib.inference.replay import Mode, Replayed
from pyro_ib.inference.sources import TrainingData
from pyro_ib.inference.state import TrainingState, WeightAverage
from pyro_ib.utils.inputs import rows_in
from pyro_ib.utils.modules import differentiable_rnns, evaluated
from pyro_ib.utils.rng import seeded

CHECK_EVERY = 100
"""Steps between two looks at the guard against non-finite values, on the CPU.

Elsewhere a look would wait for the device, so there is one an epoch. No weight moves once the guard is up.
"""
OUTGROWN = 0.25
"""A best epoch is dropped once the β-weighted rates have fallen by this many nats since.

Where β is large, validation error is lowest at the start, before β has had any effect.
"""


@dataclass(frozen=True)
class Plan:
    """What is settled before the first step."""

    recipe: Recipe
    epochs: int
    steps: int
    patience: int
    seed: int


class Trainer:
    """Minimises an objective with Adam. All that changes from step to step is in ``state``."""

    def __init__(
        self, objective: Objective, data: TrainingData, plan: Plan, groups: list[ParameterGroup], mode: Mode
    ) -> None:
        self.objective = objective
        self.pair = pair = objective.pair
        self.processes = objective.processes
        self.data = data
        self.plan = plan
        self.recipe = plan.recipe
        self.of_pair = Replayed(objective.of_pair, pair, mode)
        self.of_rival = None if pair.rival is None else Replayed(objective.of_rival, pair, mode)
        self.batch_norms = modes.batch_norms(pair)
        self.has_path = True
        """Whether ``path_point`` gives figures, which its first call shows."""

        optimizer = torch.optim.Adam(groups, fused=True)
        # While this is 1, fused Adam skips its step, and the host need not know. A GradScaler does the same.
        self.failed = torch.zeros((), dtype=torch.float32, device=pair.device)
        optimizer.found_inf = self.failed  # type: ignore[attr-defined]
        average = WeightAverage(pair, self.recipe.average * plan.steps)
        self.state = TrainingState(pair, optimizer, objective.elbo.policies, average, data.train.generators)

    def stopped(self) -> str | None:
        """Return why the run is over, or ``None`` while it goes on."""
        done, best = len(self.state.history), self.state.best
        if done >= self.plan.epochs:
            return "completed"
        if best and done - best.epoch >= self.plan.patience:
            return "early stopping"
        return None

    def epochs(self, progress: bool) -> Iterator[Row]:
        """Run the epochs that are left, and yield each one's row of the history."""
        self.take_up_pair()
        with tqdm(total=self.plan.steps, initial=self.state.step, disable=not progress, unit="step") as bar:
            while not self.stopped():
                epoch = len(self.state.history) + 1
                row = {"epoch": epoch, **self._train(epoch, bar.update)}
                self._judge(epoch, row)
                self.state.history.append(row)
                bar.set_description(f"epoch {epoch}", refresh=False)
                bar.set_postfix_str(self._summary(row), refresh=False)
                yield row

    def take_up_pair(self) -> None:
        """Go on with the pair as it now is, since a callback may have changed it."""
        modes.start_training(self.pair)
        self.objective.parameters = [each for each in self.pair.parameters() if each.requires_grad]
        for step in filter(None, (self.of_pair, self.of_rival)):
            step.stop_if_changed()

    def finish(self) -> int:
        """Free what the steps held, leave the pair at its best epoch in evaluation mode, and return that."""
        for step in filter(None, (self.of_pair, self.of_rival)):
            step.free()
        self.pair.eval().zero_grad()
        return self.state.keep_best()

    def _train(self, epoch: int, on_step: Callable[[], object]) -> Row:
        """Step on each batch, and return the epoch's means."""
        means = Means()
        self.data.train.start(epoch)
        with self._training(epoch):
            for batch in self.data.train:
                betas = {name: policy.value.clone() for name, policy in self.state.policies.items()}
                with self._context_of(batch):
                    self._step(batch, means)
                on_step()
                if self.state.step % CHECK_EVERY == 0 and self.failed.is_cpu and self.failed:
                    break
        self.processes.copy_first(self.pair)  # Running statistics differ between the processes.
        self.pair.beta = {name: beta.item() for name, beta in betas.items()}
        row = means.read()
        for name, beta in self.pair.beta.items():
            row["beta" if len(betas) == 1 else f"beta_{name}"] = beta
        return row

    def _step(self, batch: Batch, means: Means) -> None:
        state, steps = self.state, self.plan.steps
        self.pair.anneal(state.step / max(steps - 1, 1))
        set_schedule(state.optimizer.param_groups, self.recipe, state.step, steps)

        outcome = self.of_pair(batch)
        self._descend(outcome, means)
        for name, policy in state.policies.items():
            policy.advance(outcome.rates[name])
        if self.of_rival is not None:
            self._descend(self.of_rival(batch), means)

        state.step += 1
        state.average.update(state.step)

    def _descend(self, outcome: Outcome, means: Means) -> None:
        """Step the parameters that the loss reaches. Adam leaves alone those without a gradient."""
        for parameter, gradient in zip(self.objective.parameters, outcome.gradients, strict=True):
            parameter.grad = gradient
        # A replay's results may be inference tensors, which can be written into only in that mode.
        with torch.inference_mode(outcome.size.is_inference()):
            if self.processes.size > 1:
                gradients = [each for each in outcome.gradients if each is not None]
                self.processes.add_up([*gradients, *outcome.rates.values(), outcome.table, outcome.size])
            not_finite = (outcome.size * 0).isnan()
            torch.logical_or(self.failed, not_finite, out=self.failed)
            self.state.optimizer.step()
        means.add_table(outcome.names, outcome.table)

    @contextmanager
    def _training(self, epoch: int) -> Iterator[None]:
        """Run an epoch on its own random stream, and raise at its end if a step was not finite."""
        pair = self.pair
        buffers = [(buffer, buffer.clone()) for buffer in pair.buffers()]
        stream = seeded(pair.device, self.plan.seed, epoch)
        with pair.running(), torch.enable_grad(), differentiable_rnns(pair), stream:
            yield
        if self.failed:
            for buffer, before in buffers:  # The forward pass may have written NaN into running statistics.
                buffer.copy_(before)
            raise FloatingPointError(
                "the loss or its gradient became non-finite (NaN or infinite), so training stopped before "
                "that step reached the weights; try a smaller learning_rate, or rescale the data"
            )

    def _context_of(self, batch: Batch) -> AbstractContextManager[None]:
        if self.processes.size > 1:
            return self._shared(batch)
        return self._normalising(batch)

    def _normalising(self, batch: Batch) -> AbstractContextManager[None]:
        """One row has no spread, so it is normalised by the running statistics."""
        if self.batch_norms and rows_in(batch.inputs) == 1:
            return evaluated(*self.batch_norms)
        return nullcontext()

    @contextmanager
    def _shared(self, batch: Batch) -> Iterator[None]:
        """All processes draw the same order of rows, and each its own noise."""
        self.objective.share_out(batch)
        noise = seeded(self.pair.device, self.plan.seed, self.state.step, self.processes.rank)
        with noise, self._normalising(batch):
            yield

    def _judge(self, epoch: int, row: Row) -> None:
        """Add the validation figures to an epoch's row if they are due, and keep the epoch if it is best."""
        validates = self.data.validation is not None
        due = epoch % self.recipe.validate_every == 0 or epoch == self.plan.epochs
        if due and (validates or self.has_path):
            with self.state.average.applied():
                if validates:
                    row |= self.processes.agreed(self._validate())
                if self.has_path:
                    row |= self.processes.agreed(self._path_point())
                anneals = any(isinstance(policy, Anneal) for policy in self.state.policies.values())
                if self.has_path and anneals:
                    self._consider(epoch, row["path_cost"])
                elif validates and self.recipe.monitor:
                    self._drop_outgrown(row)
                    self._consider(epoch, row[f"val_{self.recipe.monitor}"])
        if self.recipe.until_flat:
            self._consider(epoch, row["loss"])

    def _validate(self) -> Row:
        """Return the validation means. Every call draws the same noise, so that epochs compare."""
        batches, means = self.data.validation or (), Means()
        with self.pair.evaluating(self.plan.seed):
            self.pair.calibrate(batch.inputs for batch in batches)
        with self.pair.evaluating(self.plan.seed):
            for batch in batches:
                means.add(self._validation_entries(batch))
        return {f"val_{name}": mean for name, mean in means.read().items()}

    def _validation_entries(self, batch: Batch) -> Entries:
        monitor = self.recipe.monitor
        entries = entries_of(self.objective.terms(batch), batch.inputs) if monitor in ("loss", None) else {}
        if scores := self.pair.scores(*batch.inputs):
            labelled = self.pair.labelled(*batch.inputs)
            entries |= {name: (score, labelled) for name, score in scores.items()}
        if monitor is not None and monitor not in entries:
            raise ValueError(f"the recipe monitors {monitor!r}, which scores does not give")
        return entries

    def _path_point(self) -> Row:
        with self.pair.evaluating(self.plan.seed):
            point = self.pair.path_point(*self.data.judged_sample)
        self.has_path = bool(point)
        return point

    def _drop_outgrown(self, row: Row) -> None:
        best = self.state.best
        if best is None or self.recipe.monitor == "loss" or not self.recipe.wait_for_beta:
            return
        then, now = (each["loss"] - each["distortion"] for each in (self.state.history[best.epoch - 1], row))
        if then - now > OUTGROWN:
            self.state.best = None

    def _consider(self, epoch: int, score: float) -> None:
        settled = all(policy.settled() for policy in self.state.policies.values())
        better = score < (self.state.best.score if self.state.best else math.inf)
        if better and (settled or not self.recipe.wait_for_beta):
            self.state.mark_best(epoch, score)

    def _summary(self, row: Row) -> str:
        names = ["distortion", "rate", "beta"]
        names += [f"{figure}_{rate}" for figure in ("rate", "beta") for rate in self.state.policies]
        return ", ".join(f"{name.replace('beta', 'β')}={row[name]:.3g}" for name in names if name in row)
