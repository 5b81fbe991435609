"""VAIL and VAIRL: what each one's discriminator sees, and what it pays the policy."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from pyro_ib.imitation.actions import first
from pyro_ib.imitation.adversarial import Learner
from pyro_ib.imitation.agent import Environment, Steps
from pyro_ib.imitation.demonstrations import Demonstrations, flattened
from pyro_ib.methods.vairl import LearntReward
from pyro_ib.methods.vdb import VDB
from pyro_ib.utils import checks

VAIL_PACE, VAIRL_PACE = 0.005, 0.02
"""β's step when the rate is twice the budget. ``DualAscent``'s own needs more steps than a short run has.

VAIRL's three codes share a budget, and its β has further to go.
"""


class VAIL(Learner):
    """Imitation: learn to act as an expert does, from its demonstrations and with no reward.

    A ``VDB`` learns to tell the expert's steps from the policy's, and PPO pays the policy −log(1 − D) for
    steps that pass as the expert's. The environment's own reward is never read.

    Args:
        env: An ``Env``, or for 16 side by side, which is faster, its id or a function that makes one.
        demonstrations: An .npz file or a dict, as from ``record``, with ``observations`` and, unless
            ``state_only``, ``actions``. The names may be singular, and the arrays [steps, ...] or
            [episodes, steps, ...].
        max_rate: The most nats that the discriminator may keep of a step; ``None`` keeps β at 0, which is
            GAIL.
        state_only: Whether the discriminator sees observations alone, for demonstrations with no actions.
        gradient_penalty: The weight of the penalty that keeps the discriminator smooth, as in ``VDB``.
        seed: As PPO does, this seeds the global random streams of Python, NumPy and torch.
        ppo: Arguments for stable-baselines3's ``PPO``.
        updates: The discriminator's steps after each rollout.
        replay: The number of latest rollouts that it draws the policy's steps from.
        standardize: Whether the policy sees observations shifted and scaled by the demonstrations' mean
            and deviation. Use it where their units differ, as angles and speeds do.
        unclipped: Whether the demonstrated actions are as the expert gave them, before the environment
            clipped them to its bounds. Cloning fits them as they are; the discriminator sees them clipped.
        absorbing: Whether the end of an episode is a state whose reward is learnt like any other. Without
            it every reward is positive, so the policy is paid to last, whatever the expert did. It reads
            the demonstrations' ``terminated``.

    Example:
        >>> import pyro_ib as ib
        >>> maze = ib.imitation.PointMaze()
        >>> shown = ib.imitation.record(maze, maze.expert, episodes=2)
        >>> learner = ib.imitation.VAIL(maze, shown, ppo={"n_steps": 32, "batch_size": 32})
        >>> history = learner.learn(32, progress=False)
        >>> learner.predict(maze.reset()[0]).shape
        (2,)
    """

    discriminator: VDB

    def __init__(
        self,
        env: Environment,
        demonstrations: Demonstrations,
        max_rate: float | None = 0.5,
        *,
        state_only: bool = False,
        gradient_penalty: float = 0.1,
        seed: int = 0,
        ppo: dict[str, Any] | None = None,
        updates: int = 20,
        replay: int = 100,
        standardize: bool = False,
        unclipped: bool = False,
        absorbing: bool = False,
    ) -> None:
        checks.unused("with state_only", unclipped=unclipped and state_only)
        names = ["observations"] + ["actions"] * (not state_only) + ["terminated"] * bool(absorbing)
        # At a constant learning rate the two players circle, and the last policy is a matter of luck.
        ppo = {"learning_rate": lambda left: 1e-3 * left, **(ppo or {})}
        super().__init__(env, demonstrations, names, seed, ppo, updates, replay, standardize, unclipped)
        if absorbing and self.ppo.gamma >= 1:
            raise ValueError(f"absorbing=True needs a gamma below 1, not {self.ppo.gamma}")
        self._absorbing = absorbing
        rows = self._rows(self._shown)
        # The row of the state after an episode's end: an average one but for its flag, the last column.
        self._end = np.append(rows.mean(0)[:-1], np.float32(1))[None]
        self._play_against(
            VDB(
                rows.shape[1],
                max_rate,
                hidden=(64, 64),
                gradient_penalty=gradient_penalty,
                step_size=_step_size(VAIL_PACE, max_rate),
            )
        )

    def _rows(self, steps: Steps) -> np.ndarray:
        parts = [steps["observations"]]
        if "actions" in self._shown:
            parts.append(flattened(self.action_space, steps["actions"]))
        if self._absorbing:
            parts.append(np.zeros((len(parts[0]), 1)))
        return np.concatenate(parts, 1, dtype=np.float32)

    def _drawn(self, steps: Steps) -> np.ndarray:
        rows = super()._drawn(steps)
        if self._absorbing and (ends := steps["terminated"].mean()):
            # An ended episode stays ended, which the discount makes worth 1 / (1 − γ) steps.
            share = ends / (ends + 1 - self.ppo.gamma)
            rows[torch.rand(len(rows), device="cpu").numpy() < share] = self._end
        return rows

    def _adapt(self, rows: Tensor) -> None:
        # The flag needs a unit even if no episode has ended yet.
        super()._adapt(torch.cat([rows, rows.new_tensor(self._end)]) if self._absorbing else rows)

    def _reward(self, steps: Steps) -> Tensor:
        # Without actions, a step is paid for the state that it leads to.
        rows = self._rows(steps if "actions" in self._shown else {"observations": steps["next_observations"]})
        if not self._absorbing:
            return self.discriminator.reward(rows)
        # PPO pays 0 after an episode's end. To take the end's reward off every step is to pay it for ever.
        paid = self.discriminator.reward(np.concatenate([rows, self._end]))
        return paid[:-1] - paid[-1]

    def _check_alike(self, env: gym.Env[Any, Any]) -> None:
        super()._check_alike(env)
        known, new = self.action_space, env.action_space
        if "actions" in self._shown and isinstance(known, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            last = first(new) + getattr(new, "nvec", getattr(new, "n", 1)) - 1
            if not (known.contains(first(new)) and known.contains(last)):
                raise ValueError(f"the reward was learnt for actions in {known}, not in {new}")


class VAIRL(Learner):
    """Inverse RL: learn from demonstrations a reward that still holds when the dynamics change.

    The discriminator splits what it learns into a reward of the state, g(s), and a term that absorbs the
    dynamics. The policy is paid g(s), and ``train_new`` trains another policy on it elsewhere.

    Args:
        env: An ``Env``, or for 16 side by side, which is faster, its id or a function that makes one.
        demonstrations: As for ``VAIL``, with ``observations``, ``actions`` and ``next_observations``.
        max_rate: The most nats that the discriminator's three codes together may keep of a step; ``None``
            keeps β at 0, which is AIRL.
        gradient_penalty: The weight of the penalty that keeps the discriminator smooth, as in ``VDB``.
        seed: As PPO does, this seeds the global random streams of Python, NumPy and torch.
        ppo: Arguments for stable-baselines3's ``PPO``. Its ``gamma`` is the discriminator's discount too.
        updates: The discriminator's steps after each rollout.
        replay: The number of latest rollouts that it draws the policy's steps from.
        standardize: Whether the policy sees standardised observations, as for ``VAIL``.
        unclipped: Whether the demonstrated actions may lie outside their bounds, as for ``VAIL``.

    Example:
        >>> import pyro_ib as ib
        >>> maze = ib.imitation.PointMaze()
        >>> shown = ib.imitation.record(maze, maze.expert, episodes=2)
        >>> learner = ib.imitation.VAIRL(maze, shown, ppo={"n_steps": 32, "batch_size": 32})
        >>> history = learner.learn(32, progress=False)
        >>> learner.discriminator.reward(shown["observations"]).shape
        torch.Size([200])
    """

    discriminator: LearntReward

    def __init__(
        self,
        env: Environment,
        demonstrations: Demonstrations,
        max_rate: float | None = 0.5,
        *,
        gradient_penalty: float = 0.01,
        seed: int = 0,
        ppo: dict[str, Any] | None = None,
        updates: int = 20,
        replay: int = 100,
        standardize: bool = False,
        unclipped: bool = False,
    ) -> None:
        names, ppo = ["observations", "actions", "next_observations"], {"ent_coef": 0.05, **(ppo or {})}
        super().__init__(env, demonstrations, names, seed, ppo, updates, replay, standardize, unclipped)
        self._play_against(
            LearntReward(
                self._shown["observations"].shape[1],
                max_rate,
                discount=self.ppo.gamma,
                gradient_penalty=gradient_penalty,
                step_size=_step_size(VAIRL_PACE, max_rate),
            )
        )

    def _rows(self, steps: Steps) -> np.ndarray:
        parts = [steps["observations"], steps["next_observations"], self._log_probability(steps)[:, None]]
        return np.concatenate(parts, 1, dtype=np.float32)

    def _reward(self, steps: Steps) -> Tensor:
        return self.discriminator.reward(steps["observations"])


def _step_size(pace: float, max_rate: float | None) -> float | None:
    return None if max_rate is None else pace / checks.number("max_rate", max_rate, positive=True)
