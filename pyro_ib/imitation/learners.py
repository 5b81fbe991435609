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
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.vairl import LearntReward
from pyro_ib.methods.vdb import VDB
from pyro_ib.utils import checks
from pyro_ib.utils.buildable import describe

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
            and standard deviation. Use it where their units differ, as angles and speeds do.
        unclipped: Whether the demonstrated actions are as the expert gave them, before the environment
            clipped them to its bounds. Cloning fits them as they are; the discriminator sees them clipped.
        absorbing: Whether the end of an episode is a state whose reward is learnt like any other. Where
            episodes can end, it needs the demonstrations' ``terminated``. Without it, the policy is paid to
            last or to stop whatever the expert did.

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
        absorbing: bool = True,
    ) -> None:
        checks.unused("with state_only", unclipped=unclipped and state_only)
        names = ["observations", "terminated"] if state_only else ["observations", "actions", "terminated"]
        # At a constant learning rate policy and discriminator circle, and where they stop is luck.
        ppo = {"learning_rate": lambda left: 1e-3 * left, **(ppo or {})}
        super().__init__(env, demonstrations, names, seed, ppo, updates, replay, standardize, unclipped)
        self._mean_step = self._features(self._shown).mean(0)
        self._play_against(
            VDB(
                len(self._mean_step) + bool(absorbing),
                max_rate,
                hidden=(64, 64),
                gradient_penalty=gradient_penalty,
                step_size=_step_size(VAIL_PACE, max_rate),
            )
        )

    @property
    def _absorbing(self) -> bool:
        return self.discriminator.guide.shape[0] > len(self._mean_step)

    def _features(self, steps: Steps) -> np.ndarray:
        parts = [steps["observations"]]
        if "actions" in self._shown:
            parts.append(flattened(self.action_space, steps["actions"]))
        return np.concatenate(parts, 1, dtype=np.float32)

    def _rows(self, steps: Steps) -> np.ndarray:
        features = self._features(steps)
        return _flagged(features, 0) if self._absorbing else features

    def _end_row(self, generated: np.ndarray) -> np.ndarray:
        return _flagged(self._mean_step[None], 1)

    def _reward(self, steps: Steps) -> Tensor:
        # Without actions, a step is paid for the state that it leads to.
        rows = self._rows(steps if "actions" in self._shown else {"observations": steps["next_observations"]})
        if not self._absorbing:
            return self.discriminator.reward(rows)
        rewards = self.discriminator.reward(np.concatenate([rows, self._end_row(rows)]))
        return rewards[:-1] - rewards[-1]

    def _continues(self, saved: Discriminator) -> bool:
        flags = saved.guide.shape[0] - len(self._mean_step) if isinstance(saved, VDB) else None
        return flags in (0, 1) and _built_alike(saved, self.discriminator, "in_features")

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
        absorbing: Whether the end of an episode is a state whose reward is learnt like any other. Where
            episodes can end, it needs the demonstrations' ``terminated``. Without it, the policy is paid to
            last or to stop whatever the expert did.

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
        absorbing: bool = True,
    ) -> None:
        names = ["observations", "actions", "next_observations", "terminated"]
        ppo = {"ent_coef": 0.05, **(ppo or {})}
        super().__init__(env, demonstrations, names, seed, ppo, updates, replay, standardize, unclipped)
        states = self._shown["observations"]
        reward = LearntReward(
            states.shape[1],
            max_rate,
            discount=self.ppo.gamma,
            gradient_penalty=gradient_penalty,
            step_size=_step_size(VAIRL_PACE, max_rate),
            absorbing=bool(absorbing),
        )
        if absorbing:
            reward.end[:-1] = torch.from_numpy(states.mean(0))
        self._play_against(reward)

    @property
    def _absorbing(self) -> bool:
        return self.discriminator.absorbing

    def _rows(self, steps: Steps) -> np.ndarray:
        states, next_states = steps["observations"], steps["next_observations"]
        if self._absorbing:
            states, next_states = _flagged(states, 0), _flagged(next_states, 0)
            if "terminated" in steps:
                next_states[steps["terminated"].astype(bool)] = self.discriminator.end.cpu().numpy()
        log_policy = self._log_probability(steps)[:, None]
        return np.concatenate([states, next_states, log_policy], 1, dtype=np.float32)

    def _end_row(self, generated: np.ndarray) -> np.ndarray:
        # The policy is taken to stay as random as ever, or its entropy would count for or against ending.
        log_policy = generated[:, -1:].mean(0)
        end = self.discriminator.end.cpu().numpy()
        return np.concatenate([end, end, log_policy])[None]

    def _reward(self, steps: Steps) -> Tensor:
        return self.discriminator.reward(steps["observations"])

    def _continues(self, saved: Discriminator) -> bool:
        return _built_alike(saved, self.discriminator, "absorbing")


def _flagged(rows: np.ndarray, flag: float) -> np.ndarray:
    """Append the column that is 1 in the absorbing state."""
    return np.concatenate([rows, np.full((len(rows), 1), flag)], 1, dtype=np.float32)


def _built_alike(saved: Discriminator, own: Discriminator, apart_from: str) -> bool:
    """Whether they have the same arguments. β's step size is no choice of the user's, and may differ too."""
    free = {apart_from: None, "step_size": None}
    first, second = (describe(each)["arguments"] | free for each in (saved, own))
    return type(saved) is type(own) and first == second


def _step_size(pace: float, max_rate: float | None) -> float | None:
    return None if max_rate is None else pace / checks.number("max_rate", max_rate, positive=True)
