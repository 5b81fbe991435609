"""The course of a fit, epoch by epoch: its history, its best state, and when it stops."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from pyro_ib.core.pair import Pair
from pyro_ib.inference.batches import Batches
from pyro_ib.inference.beta import Anneal
from pyro_ib.inference.checkpoint import Checkpoint
from pyro_ib.inference.trainer import Trainer
from pyro_ib.utils.rng import seeded

OUTGROWN = 0.25
"""A best epoch is dropped once the β-weighted rates have fallen by this many nats since.

Where β is large, validation error is lowest at the start, before β has had any effect.
"""


class Best(NamedTuple):
    """The epoch that did best on validation data."""

    epoch: int
    score: float
    beta: dict[str, float]
    state: dict[str, Tensor]


class Run:
    """Drives a trainer. ``settings`` holds all that defines the run, such as its seed and epochs."""

    def __init__(
        self, trainer: Trainer, train: Batches, validation: Batches | None, settings: dict[str, Any]
    ) -> None:
        self.trainer, self.train, self.validation, self.settings = trainer, train, validation, settings
        self.pair, self.recipe = trainer.pair, trainer.recipe
        self.rows: list[dict[str, float]] = []
        self.best: Best | None = None

    def finished(self) -> str | None:
        """Return why the run is over, or ``None`` while it goes on."""
        if len(self.rows) >= self.settings["epochs"]:
            return "completed"
        if self.best and len(self.rows) - self.best.epoch >= self.settings["patience"]:
            return "early stopping"
        return None

    def go(
        self, progress: bool, folder: Path | None, callback: Callable[[dict[str, float]], Any] | None
    ) -> None:
        """Run the epochs that are left."""
        with tqdm(
            total=self.trainer.steps, initial=self.trainer.step, disable=not progress, unit="step"
        ) as bar:
            while not self.finished():
                row = self._epoch(bar.update)
                if folder is not None:
                    self._checkpoint().write(folder)
                bar.set_description(f"epoch {row['epoch']}", refresh=False)
                rates = [f"rate_{name}" for name in self.pair.beta]
                shown = [n for n in row if n in ("distortion", "rate", *rates) or n.startswith("beta")]
                bar.set_postfix_str(", ".join(f"{n.replace('beta', 'β')}={row[n]:.3g}" for n in shown), False)
                if callback is not None:
                    callback(dict(row))

    def _epoch(self, on_step: Callable[[], Any]) -> dict[str, float]:
        epoch, seed = len(self.rows) + 1, self.settings["seed"]
        self.train.start(epoch)
        self.trainer.noise_seed = seed
        with seeded(self.pair.device, seed, epoch):
            row = {"epoch": epoch, **self.trainer.epoch(self.train, on_step)}
        due = epoch % self.recipe.validate_every == 0 or epoch == self.settings["epochs"]
        traces = type(self.pair).path_point is not Pair.path_point
        if due and (traces or self.validation is not None):
            with self.trainer.averaged():
                if self.validation is not None:
                    row |= self.trainer.processes.agreed(self.trainer.validate(self.validation, seed))
                if traces:
                    row |= self.trainer.processes.agreed(self._path_point(seed))
                if traces and any(isinstance(p, Anneal) for p in self.trainer.elbo._policies.values()):
                    self._consider(epoch, row["path_cost"])
                elif self.recipe.monitor and self.validation is not None:
                    self._drop_outgrown(row)
                    self._consider(epoch, row[f"val_{self.recipe.monitor}"])
        elif self.recipe.until_flat:
            self._consider(epoch, row["loss"])
        self.rows.append(row)
        return row

    def _path_point(self, seed: int) -> dict[str, float]:
        with self.pair.evaluating(seed):
            return self.pair.path_point(*(self.validation or self.train).sample())  # type: ignore[operator]

    def _drop_outgrown(self, row: dict[str, float]) -> None:
        if self.best and self.recipe.monitor != "loss" and self.recipe.wait_for_beta:
            then, now = (each["loss"] - each["distortion"] for each in (self.rows[self.best.epoch - 1], row))
            if then - now > OUTGROWN:
                self.best = None

    def _consider(self, epoch: int, score: float) -> None:
        policies = self.trainer.elbo._policies.values()
        settled = not self.recipe.wait_for_beta or all(policy._settled() for policy in policies)
        if score < (self.best.score if self.best else math.inf) and settled:
            state = {name: value.clone() for name, value in self.pair.state_dict().items()}
            self.best = Best(epoch, score, self.pair.beta, state)

    def keep_best(self) -> int:
        """Leave the pair in its best state, or else its latest, and return that state's epoch."""
        self.pair.eval()
        self.pair.zero_grad()
        if self.best is None:
            self.trainer.keep_average()
            return len(self.rows)
        self.pair.load_state_dict(self.best.state)
        self.pair.beta = self.best.beta
        return self.best.epoch

    def _checkpoint(self) -> Checkpoint:
        sections = self.trainer.state()
        sections["best"] = self.best.state if self.best else {}
        sections["loader"] = {str(i): stream.get_state() for i, stream in enumerate(self.train.generators)}
        progress = {"rows": self.rows, "beta": self.pair.beta, "best": self.best and self.best[:3]}
        return Checkpoint(self.settings, progress, sections)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take up where ``checkpoint`` left off."""
        self.trainer.restore(checkpoint.sections)
        for index, stream in enumerate(self.train.generators):
            stream.set_state(checkpoint.sections["loader"][str(index)])
        self.rows, self.pair.beta = checkpoint.progress["rows"], checkpoint.progress["beta"]
        if checkpoint.progress["best"]:
            epoch, score, beta = checkpoint.progress["best"]
            self.best = Best(epoch, score, beta, checkpoint.sections["best"])
