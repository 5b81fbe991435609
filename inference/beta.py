"""Policies for β, the weight of a rate. A larger β compresses more.

A policy keeps β in a tensor on the device, and moves it after each step without reading it back.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pyro_ib.utils import checks
from pyro_ib.utils.buildable import Buildable
from pyro_ib.utils.precision import as_float64, fitting


class BetaPolicy(Buildable):
    """Holds the current β in ``value``."""

    value: Tensor

    def _start_at(self, beta: float) -> None:
        self.register_buffer("value", _state(beta))

    def follow(self, device: torch.device) -> None:
        """Move to where the rate is."""
        self._apply(lambda state: fitting(state, device))

    def plan(self, steps: int) -> None:
        """Learn how long the run is."""

    def advance(self, rate: Tensor) -> None:
        """Move on, after a step that measured ``rate``."""

    def settled(self) -> bool:
        """Whether the last step had the final β, so that epochs from now on can be compared."""
        return True


Beta = float | BetaPolicy | Mapping[str, float | BetaPolicy]
"""One β for all the rates of the rows, or one for each rate by its name."""


class Constant(BetaPolicy):
    """A β that stays the same for the whole run. A plain number means the same.

    Args:
        beta: The weight of the rate, 0 or more.

    Example:
        >>> import pyro_ib as ib
        >>> ib.BetaELBO({"z": ib.Constant(0.01)}).betas
        {'z': 0.01}
    """

    def __init__(self, beta: float) -> None:
        beta = checks.number("beta", beta)
        super().__init__(locals())
        self._start_at(beta)


class Anneal(BetaPolicy):
    """A schedule on which β moves from ``start`` to ``end``, and is constant before and after.

    Raising β gradually lets a code learn something before it has to pay for it.

    Args:
        start: The first β.
        end: The last β.
        during: When the move begins and ends, as shares of the run.
        shape: ``"geometric"``, ``"linear"``, or ``"cubic"``, which starts fast and eases in.
        steps: The run's length. ``fit`` supplies it; a loop of your own must.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> policy, data = ib.Anneal(0.001, 0.1), load_iris(return_X_y=True)
        >>> history = ib.fit(ib.VIB(4, 3), data, policy, epochs=5, batch_size=150, seed=0, progress=False)
        >>> history["beta"].round(3).tolist()
        [0.001, 0.01, 0.1, 0.1, 0.1]
    """

    def __init__(
        self,
        start: float,
        end: float,
        *,
        during: tuple[float, float] = (0.0, 0.5),
        shape: str = "geometric",
        steps: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.start, self.end = checks.number("beta", start), checks.number("beta", end)
        if shape not in ("geometric", "linear", "cubic"):
            raise ValueError(f"shape must be 'geometric', 'linear' or 'cubic', not {shape!r}")
        if shape == "geometric" and 0 in (start, end):
            raise ValueError("a geometric schedule cannot start or end at beta = 0; use shape='linear'")
        if not 0 <= during[0] < during[1] <= 1:
            raise ValueError(f"during must be two increasing shares of the run in [0, 1], not {during!r}")
        self.during, self.shape = during, shape
        self.steps = None if steps is None else checks.count("steps", steps)
        self._start_at(self.start)
        self.step = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.step, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.step = int(state)

    def plan(self, steps: int) -> None:
        self.steps = self.arguments["steps"] or steps

    def _progress(self, step: int) -> float:
        if self.steps is None:
            raise ValueError(f"outside fit, {type(self).__name__} needs the run's length: give steps=...")
        begin, finish = self.during
        share_of_run = step / max(self.steps - 1, 1)
        return min(max((share_of_run - begin) / (finish - begin), 0.0), 1.0)

    def advance(self, rate: Tensor) -> None:
        self.step += 1
        done = self._progress(self.step)
        if self.shape == "cubic":
            done = 1 - (1 - done) ** 3
        if self.shape == "geometric":
            self.value.fill_(self.start * math.exp(math.log(self.end / self.start) * done))
        else:
            self.value.fill_(self.start + (self.end - self.start) * done)

    def settled(self) -> bool:
        return self._progress(self.step - 1) == 1


class WarmUp(Anneal):
    """β rises in a line from 0 to ``beta`` over the first ``share`` of the run.

    Args:
        beta: The final β.
        share: The part of the run that the rise takes.
        steps: The run's length. ``fit`` supplies it; a loop of your own must.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> policy, data = ib.WarmUp(0.1, share=0.5), load_iris(return_X_y=True)
        >>> history = ib.fit(ib.VIB(4, 3), data, policy, epochs=5, batch_size=150, seed=0, progress=False)
        >>> history["beta"].round(3).tolist()
        [0.0, 0.05, 0.1, 0.1, 0.1]
    """

    def __init__(self, beta: float, share: float = 0.25, *, steps: int | None = None) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share!r}")
        super().__init__(0.0, beta, during=(0.0, share), shape="linear", steps=steps)


class DualAscent(BetaPolicy):
    """Finds the β that holds the rate to a budget, for when you can name the nats and not the β.

    After each step, β ← max(0, β + α (rate − ``max_rate``)).

    Args:
        max_rate: The budget, in nats per item.
        step_size: α. By default it is 0.02 (β + 0.001) / max(rate, ``max_rate``), which moves β
            by at most about 2% a step, whatever its size, and still lets it reach and leave 0.
        start: The first β.

    Example:
        >>> import pyro_ib as ib
        >>> from sklearn.datasets import load_iris
        >>> policy, data = ib.DualAscent(max_rate=0.5), load_iris(return_X_y=True)
        >>> history = ib.fit(ib.VIB(4, 3), data, policy, epochs=5, batch_size=150, seed=0, progress=False)
        >>> history["beta"].is_monotonic_increasing  # The rate is still over its budget
        True
    """

    def __init__(self, max_rate: float, step_size: float | None = None, *, start: float = 0.01) -> None:
        super().__init__(locals())
        self.max_rate = checks.number("max_rate", max_rate, positive=True)
        self.step_size = None if step_size is None else checks.number("step_size", step_size, positive=True)
        self._start_at(checks.number("beta", start))

    def advance(self, rate: Tensor) -> None:
        step_size = self.step_size or 0.02 * (self.value + 1e-3) / rate.clamp(min=self.max_rate)
        moved = (self.value + step_size * (rate - self.max_rate)).clamp(min=0)
        self.value.copy_(moved.where(rate.isfinite(), self.value))

    def settled(self) -> bool:
        return False


class Budget(DualAscent):
    """Damped dual ascent on log β, towards a target that glides from the first rate to the budget.

    Under Adam a rate falls no faster for a larger β. Sent straight at a distant budget, β would keep
    growing meanwhile, and then overshoot.
    """

    GLIDE = 0.6
    """The share of the run after which the target is the budget."""
    SMOOTHING = 0.3
    PROPORTIONAL_GAIN = 5
    OFFSET = 1e-5
    """Lets β reach 0, and leave it."""
    LARGEST_PER_ENTRY = 2
    """A nat of code saves a target of one entry at most a nat, so past 1, a larger β only overshoots."""

    memory: Tensor
    """The step, the first rate's log ratio to the budget, and the smoothed excess over the target."""

    def __init__(self, max_rate: float) -> None:
        super().__init__(max_rate)
        self.register_buffer("memory", _state([0.0] * 3))
        self.steps = 1500
        self.target_entries = 1
        """The entries of one row's target. An image's many pixels can be worth a far larger β."""

    def plan(self, steps: int) -> None:
        self.steps = steps

    def advance(self, rate: Tensor) -> None:
        step, first_gap, last_excess = self.memory
        gap = (as_float64(rate) / self.max_rate).clamp(1e-3, 1e6).log().nan_to_num()
        first_gap = first_gap.where(step > 0, gap.clamp(min=0))
        target_gap = first_gap * (1 - step / (self.GLIDE * self.steps)).clamp(min=0) ** 2
        excess = last_excess.lerp((gap - target_gap).clamp(-1, 1), self.SMOOTHING)
        integral_gain = min(max(0.02, 60 / self.steps), 0.3)  # A short run has to get there sooner.
        growth = (integral_gain * excess + self.PROPORTIONAL_GAIN * (excess - last_excess)).exp()
        largest = self.LARGEST_PER_ENTRY * self.target_entries
        self.value.copy_(((self.value + self.OFFSET) * growth - self.OFFSET).clamp(0, largest))
        self.memory.copy_(torch.stack([step + 1, first_gap, excess]))


def _state(values: float | list[float]) -> Tensor:
    return fitting(torch.tensor(values, dtype=torch.float64, device="cpu"), torch.get_default_device())


def reaching(default: Beta | None, beta: float) -> float | BetaPolicy:
    """Return a way to arrive at ``beta`` that follows the schedule, if any, of a pair's default."""
    policy = next(iter(default.values()), None) if isinstance(default, Mapping) else default
    if isinstance(policy, Anneal) and beta > policy.start:
        return Anneal(**{**policy.arguments, "end": beta})
    return beta


def as_policy(beta: float | BetaPolicy) -> BetaPolicy:
    """Return a policy as it is, and a number as a constant."""
    return beta if isinstance(beta, BetaPolicy) else Constant(beta)
