"""The optimiser's side of a fit: steps, the average of the weights, and validation."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyro_ib.inference.batches import Batches, has_rows
from pyro_ib.inference.beta import DualAscent
from pyro_ib.inference.elbo import BetaELBO, Terms
from pyro_ib.pair import Inputs, Pair, Recipe

CHECK_EVERY = 100
"""Steps between two looks at the guard against non-finite values. Each look waits for the device."""


class Tally:
    """Means over an epoch, summed on the device and read once."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)
        self.weights: dict[str, Any] = defaultdict(float)

    def add(self, name: str, value: Tensor, weight: Tensor | float) -> None:
        self.sums[name] = self.sums[name] + value.detach() * weight
        self.weights[name] = self.weights[name] + weight

    def add_terms(self, terms: Terms, inputs: Inputs) -> None:
        rows = len(inputs[0]) if has_rows(inputs) else 1
        self.add("loss", terms.loss - terms.distortion, rows)
        self.add("distortion", terms.distortion, terms.observed)
        for name, rate in terms.rates.items():
            self.add("rate" if len(terms.rates) == 1 else f"rate_{name}", rate, rows)
        for name, share in terms.sites.items():
            if len(terms.sites) > 1 and name not in terms.rates:
                self.add(f"rate_{name}", share, rows)
        for name, figure in terms.figures.items():
            self.add(name, figure, rows)

    def means(self) -> dict[str, float]:
        means = {name: float(total / self.weights[name]) for name, total in self.sums.items()}
        # The two parts of the loss have different denominators when some rows have no label.
        if "loss" in means:
            means["loss"] += means["distortion"]
        return means


class Trainer:
    """Steps a pair with Adam, for a run of ``steps`` steps on data with about ``labelled`` targets."""

    def __init__(self, pair: Pair, elbo: BetaELBO, recipe: Recipe, steps: int, labelled: int) -> None:
        self.pair, self.elbo, self.recipe, self.steps = pair, elbo, recipe, steps
        self.parameters = [parameter for parameter in pair.parameters() if parameter.requires_grad]
        self.rival = pair._rival()
        self.smoothed = [
            each for each in (pair if self.rival is None else self.rival).parameters() if each.requires_grad
        ]
        self.optimizer = torch.optim.Adam(pair._parameter_groups(labelled), fused=True)
        self.average = [parameter.detach().clone() for parameter in self.smoothed] if recipe.average else []
        self.second_pass = recipe.drops_inputs and any(
            isinstance(p, DualAscent) for p in elbo._policies.values()
        )
        self.step = 0
        self.betas: dict[str, Tensor] = {}
        # While this is 1, fused Adam skips its update, without the host having to know.
        self.failed = torch.zeros((), dtype=torch.float32, device=pair._device)
        self.optimizer.found_inf = self.failed  # type: ignore[attr-defined]

    def epoch(self, batches: Batches, on_step: Any) -> dict[str, float]:
        """Train on each batch, and return the epoch's means."""
        self.pair.train()
        buffers = [(buffer, buffer.clone()) for buffer in self.pair.buffers()]
        tally = Tally()
        for inputs in batches:
            tally.add_terms(self._step(inputs), inputs)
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
        betas = {name: beta.item() for name, beta in self.betas.items()}
        self.pair.beta = betas
        named = {"beta" if len(betas) == 1 else f"beta_{name}": beta for name, beta in betas.items()}
        return {**tally.means(), **named}

    def _step(self, inputs: Inputs) -> Terms:
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate() * group.get("pace", 1.0)
        terms = self._terms(inputs)
        self._descend(terms.loss)
        self.elbo._advance(self._without_dropout(inputs, terms) if self.second_pass else terms)
        if self.rival is not None:
            terms.figures["generator_loss"] = self._descend(self.pair._rival_loss(*inputs))
        self.betas = terms.betas
        self.step += 1
        if self.average:
            # Early on the memory is shorter, so that the random start is soon forgotten.
            memory = max(1.0, min(self.recipe.average * self.steps, self.step / 10))
            with torch.no_grad():
                torch._foreach_lerp_(self.average, list(self.smoothed), 1 / memory)
        return terms

    def _terms(self, inputs: Inputs) -> Terms:
        return self.elbo.terms(self.pair.model, self.pair.guide, *self.pair._training_inputs(*inputs))

    def _without_dropout(self, inputs: Inputs, trained: Terms) -> Terms:
        with self.pair._evaluating(self.step):
            terms = self._terms(inputs)
        trained.figures["rate_without_dropout"] = torch.stack([*terms.rates.values()]).sum()
        return terms

    def _descend(self, loss: Tensor) -> Tensor:
        """Step the parameters that ``loss`` reaches. Adam leaves the other player's alone."""
        self.optimizer.zero_grad()
        loss.backward()
        size = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        self.failed.masked_fill_(~(loss.detach() + size).isfinite(), 1)
        self.optimizer.step()
        return loss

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
                weight: Tensor | float = 1.0
                if self.recipe.monitor == "loss":
                    terms = self._terms(inputs)
                    tally.add_terms(terms, inputs)
                    weight = terms.observed
                for name, score in self.pair._scores(*inputs).items():
                    tally.add(name, score, weight)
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
