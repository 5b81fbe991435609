"""VAIL and VAIRL. After each of PPO's rollouts, a discriminator learns to tell it from the demonstrations."""

import os
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from pyro_ib import checks, storage
from pyro_ib.buildable import describe
from pyro_ib.files import pack, write_atomically
from pyro_ib.imitation.agent import PPO_DEFAULTS, Agent, Environment, Steps, copies
from pyro_ib.imitation.demonstrations import Demonstrations, flattened, read
from pyro_ib.inference.history import Means, entries_of
from pyro_ib.methods.discriminator import Discriminator
from pyro_ib.methods.vairl import LearntReward
from pyro_ib.methods.vdb import VDB

UPDATES, BATCH, LEARNING_RATE = 20, 128, 1e-3
"""The discriminator's steps after a rollout, and its rows of each kind in a step."""
REPLAYED = 100
"""The rollouts that it draws the policy's rows from."""
FAR_SIGHTED = {"gamma": 0.99, "gae_lambda": 1.0}
"""A new agent needs a long horizon, or it settles on a lesser peak of the reward along the expert's way."""
POLICY = "policy.safetensors"


class Learner(Agent, ABC):
    discriminator: Discriminator

    def __init__(
        self,
        env: Environment,
        demonstrations: Demonstrations,
        names: list[str],
        seed: int,
        ppo: dict[str, Any] | None,
    ) -> None:
        envs = copies(env)
        self._shown = read(demonstrations, names, envs[0])
        self._recent: deque[Steps] = deque(maxlen=REPLAYED)
        self._ppo_settings = dict(ppo or {})
        super().__init__(envs, self._reward, checks.count("seed", seed, least=0), self._ppo_settings)

    def _play_against(self, discriminator: Discriminator) -> None:
        self.discriminator = discriminator.to(self.ppo.device)
        self._optimizer = torch.optim.Adam(discriminator.parameters(), LEARNING_RATE, fused=True)

    @abstractmethod
    def _rows(self, steps: Steps) -> np.ndarray:
        """Return steps as the discriminator's rows."""

    @abstractmethod
    def _reward(self, steps: Steps) -> Tensor:
        """Return what the policy is paid for each step."""

    def learn(self, steps: int, *, progress: bool = True) -> pd.DataFrame:
        """Train for ``steps`` more steps of the environment, rounded up to whole rollouts.

        Returns:
            A row for each rollout: ``steps`` so far, ``distortion``, ``rate`` and ``beta``.
        """
        rows = []
        with tqdm(total=checks.count("steps", steps), disable=not progress, unit="step") as bar:

            def on_rollout(taken: Steps) -> None:
                rows.append({"steps": self.ppo.num_timesteps, **self._discriminate(taken)})
                bar.update(min(len(taken["actions"]), steps - bar.n))

            self._train(steps, on_rollout)
        return pd.DataFrame(rows)

    def train_new(
        self,
        env: Environment,
        steps: int,
        *,
        seed: int = 0,
        progress: bool = True,
        ppo: dict[str, Any] | None = None,
    ) -> Agent:
        """Return a new agent, trained in ``env`` on the learnt reward alone, which stays as it is."""
        envs = copies(env)
        shapes = [(gym.spaces.flatdim(e.observation_space), e.action_space.shape) for e in (self, envs[0])]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"the reward was learnt for observations and actions {shapes[0]}, not {shapes[1]}"
            )
        agent = Agent(envs, self._reward, seed, {**FAR_SIGHTED, **self._ppo_settings, **(ppo or {})})
        with tqdm(total=checks.count("steps", steps), disable=not progress, unit="step") as bar:
            agent._train(steps, lambda taken: bar.update(min(len(taken["actions"]), steps - bar.n)))
        return agent

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the discriminator with its β, as ``ib.save`` does, and the policy's weights beside it."""
        storage.save(self.discriminator, folder)
        write_atomically(Path(folder) / POLICY, pack(self.ppo.policy.state_dict()))

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Take up what ``save`` wrote for a learner with the same arguments. Adam starts afresh."""
        saved = storage.load(folder)
        if describe(saved) != describe(self.discriminator):
            raise ValueError(f"the learner saved in {folder} had other arguments or other spaces")
        try:
            self.ppo.policy.load_state_dict(safetensors.torch.load_file(Path(folder) / POLICY))
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise ValueError(f"{POLICY} in {folder} is damaged, or is of another network") from error
        self._play_against(saved)

    def _discriminate(self, taken: Steps) -> dict[str, float]:
        self._recent.append(taken)
        replay = {name: np.concatenate([each[name] for each in self._recent]) for name in taken}
        real, generated = (torch.tensor(self._rows(_drawn(steps))) for steps in (self._shown, replay))
        pair, means = self.discriminator.train(), Means()
        if not pair._trained:
            pair.adapt(torch.cat([real, generated]))  # type: ignore[operator]
        for batch in zip(real.split(BATCH), generated.split(BATCH), strict=True):
            terms = pair._terms(*batch)
            self._optimizer.zero_grad()
            terms.loss.backward()
            self._optimizer.step()
            means.add(entries_of(terms, batch))
        return {**means.read(), "beta": pair.beta["z"]}


def _drawn(steps: Steps) -> Steps:
    rows = torch.randint(len(steps["observations"]), (UPDATES * BATCH,)).numpy()
    return {name: values[rows] for name, values in steps.items()}


class VAIL(Learner):
    """Imitation: the policy is paid −log(1 − D), by a ``VDB``.

    Args:
        env: An ``Env``, or for 16 side by side, which is faster, its id or a function that makes one.
        demonstrations: An .npz file or a dict, with ``observations`` and, unless ``state_only``, ``actions``.
        max_rate: The budget in nats per step; ``None`` keeps β at 0, which is GAIL.
        seed: As PPO does, this seeds the global random streams of Python, NumPy and torch.
        ppo: Arguments for stable-baselines3's ``PPO``.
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
    ) -> None:
        names = ["observations"] if state_only else ["observations", "actions"]
        # At a constant learning rate the two players circle, and the last policy is a matter of luck.
        super().__init__(
            env, demonstrations, names, seed, {"learning_rate": lambda left: 1e-3 * left, **(ppo or {})}
        )
        width = self._rows(self._shown).shape[1]
        self._play_against(VDB(width, max_rate, hidden=(64, 64), gradient_penalty=gradient_penalty))

    def _rows(self, steps: Steps) -> np.ndarray:
        actions = [flattened(self.action_space, steps["actions"])] if "actions" in self._shown else []
        return np.concatenate([steps["observations"], *actions], 1, dtype=np.float32)

    def _reward(self, steps: Steps) -> Tensor:
        # Without actions, a step is paid for the state that it leads to.
        paid = steps if "actions" in self._shown else {"observations": steps["next_observations"]}
        return self.discriminator.reward(self._rows(paid))


class VAIRL(Learner):
    """Inverse RL: the policy is paid g(s), which ``train_new`` reuses under other dynamics.

    The arguments are those of ``VAIL``. The demonstrations also hold ``next_observations``.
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
    ) -> None:
        ppo = {"ent_coef": 0.05, **(ppo or {})}
        super().__init__(env, demonstrations, ["observations", "actions", "next_observations"], seed, ppo)
        width, discount = (
            self._shown["observations"].shape[1],
            {**PPO_DEFAULTS, **self._ppo_settings}["gamma"],
        )
        self._play_against(
            LearntReward(width, max_rate, discount=discount, gradient_penalty=gradient_penalty)
        )

    def _rows(self, steps: Steps) -> np.ndarray:
        parts = [steps["observations"], steps["next_observations"], self._log_probability(steps)[:, None]]
        return np.concatenate(parts, 1, dtype=np.float32)

    def _reward(self, steps: Steps) -> Tensor:
        return self.discriminator.reward(steps["observations"])
