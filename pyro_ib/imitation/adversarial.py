"""What VAIL and VAIRL share: after each rollout, a discriminator learns to tell it from the expert."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm, trange

from pyro_ib.imitation.actions import first
from pyro_ib.imitation.agent import Agent, Environment, Steps, copies
from pyro_ib.imitation.demonstrations import Demonstrations, read
from pyro_ib.imitation.policy import Cloning
from pyro_ib.methods.discriminator import Discriminator, loss_terms
from pyro_ib.storage import saving as storage
from pyro_ib.utils import checks
from pyro_ib.utils.files import pack, write_atomically

BATCH, LEARNING_RATE = 128, 1e-3
"""The discriminator's rows of each kind in a step, and its rate."""
CLONING_RATE = 3e-3
FAR_SIGHTED = {"gamma": 0.99, "gae_lambda": 1.0}
"""A new agent needs a long horizon, or it settles on a lesser peak of the reward along the expert's way."""
POLICY = "policy.safetensors"
LONGEST_HORIZON = 1000
"""The most steps that an ended episode counts for, which it reaches as the discount nears 1."""


class Learner(Agent, ABC):
    """An agent that is paid by a discriminator, and trains it.

    With an absorbing state (Kostrikov and others, 2019), an episode that ends stays for ever in one more
    state, which a flag marks. The discriminator sees that state as often as it is occupied, and so learns
    whether the expert seeks it or shuns it. PPO pays 0 after an episode's end, so the state's reward is taken
    off every step's instead, which comes to the same.
    """

    discriminator: Discriminator

    def __init__(
        self,
        env: Environment,
        demonstrations: Demonstrations,
        names: list[str],
        seed: int,
        ppo: dict[str, Any],
        updates: int,
        replay: int,
        standardize: bool,
        unclipped: bool,
    ) -> None:
        envs = copies(env)
        self._demonstrated = read(demonstrations, names, envs[0], unclipped)
        self._shown = dict(self._demonstrated)
        if unclipped and "actions" in names:
            # The discriminator sees the policy's actions clipped, and would know the expert by their size.
            space: Any = envs[0].action_space
            self._shown["actions"] = self._shown["actions"].clip(space.low, space.high)
        self._recent: deque[Steps] = deque(maxlen=checks.count("replay", replay))
        self._updates = checks.count("updates", updates)
        self._ppo_settings = ppo
        self._typical = self._shown["observations"] if standardize else None
        super().__init__(envs, self._reward, checks.count("seed", seed, least=0), ppo, self._typical)

    def _play_against(self, discriminator: Discriminator) -> None:
        self.discriminator = discriminator.to(self.ppo.device)
        self._optimizer = torch.optim.Adam(discriminator.parameters(), LEARNING_RATE, fused=True)

    @abstractmethod
    def _rows(self, steps: Steps) -> np.ndarray:
        """Return steps as the discriminator's rows."""

    @abstractmethod
    def _reward(self, steps: Steps) -> Tensor:
        """Return what the policy is paid for each step."""

    @property
    @abstractmethod
    def _absorbing(self) -> bool:
        """Whether the discriminator's rows have the flag of the absorbing state."""

    @abstractmethod
    def _end_row(self, generated: np.ndarray) -> np.ndarray:
        """Return the row of a step in the absorbing state, [1, columns], given some of the policy's rows."""

    @abstractmethod
    def _continues(self, saved: Discriminator) -> bool:
        """Whether a saved discriminator is this learner's own but for its weights and its absorbing state."""

    def clone(self, steps: int = 3000, *, progress: bool = True) -> pd.DataFrame:
        """Fit the policy to the demonstrated actions by supervised learning, which is behaviour cloning.

        It needs no step of the environment, and gives ``learn`` a far better start than random weights.
        A continuous policy keeps its noise, which ``ppo={"policy_kwargs": {"log_std_init": ...}}`` sets.

        Args:
            steps: The number of gradient steps.
            progress: Whether to show a progress bar.

        Returns:
            A row for each step, with its ``loss``. That is the squared error of continuous actions, or minus
            the log-probability of discrete ones.

        Example:
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> learner = ib.imitation.VAIL(maze, ib.imitation.record(maze, maze.expert, 2))
            >>> learner.clone(20, progress=False).shape
            (20, 1)
        """
        steps, error, losses = checks.count("steps", steps), self._cloning(), []
        self.ppo.policy.set_training_mode(True)
        optimizer = torch.optim.Adam(self.ppo.policy.parameters(), CLONING_RATE, fused=True)
        for step in trange(steps, disable=not progress, unit="step"):
            optimizer.param_groups[0]["lr"] = CLONING_RATE * (1 - step / steps)
            optimizer.zero_grad()
            (loss := error()).backward()
            optimizer.step()
            losses.append(loss.detach())
        return pd.DataFrame({"loss": torch.stack(losses).tolist()})

    def learn(self, steps: int, *, cloning: float = 0.0, progress: bool = True) -> pd.DataFrame:
        """Train the policy and the discriminator in turn, going on from where they are.

        Args:
            steps: The number of steps of the environment, rounded up to whole rollouts. A schedule in
                ``ppo``, such as VAIL's falling learning rate, runs once over each call.
            cloning: The weight of ``clone``'s loss in each of PPO's updates. It keeps the policy near the
                demonstrated actions while the reward teaches it what to do elsewhere.
            progress: Whether to show a progress bar.

        Returns:
            A row for each rollout, with ``steps`` so far, and the discriminator's ``distortion``, ``rate``
            and ``beta``.

        Example:
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> shown = ib.imitation.record(maze, maze.expert, 2)
            >>> learner = ib.imitation.VAIL(maze, shown, ppo={"n_steps": 32, "batch_size": 32})
            >>> learner.learn(50, progress=False)["steps"].tolist()
            [32, 64]
        """
        rows = []

        def on_rollout(taken: Steps) -> None:
            rows.append({"steps": self.ppo.num_timesteps, **self._discriminate(taken)})

        with ExitStack() as hooks:
            if weight := checks.number("cloning", cloning):
                error, optimizer = self._cloning(), self.ppo.policy.optimizer
                hooks.enter_context(
                    optimizer.register_step_pre_hook(lambda *_: (weight * error()).backward())
                )
            _run(self, steps, progress, on_rollout)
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
        """Train a new policy on the learnt reward alone, which stays as it is.

        This is how a reward is carried to an environment where the demonstrated actions would fail.

        Args:
            env: The new environment, given as to the constructor. Its observations and actions must mean
                what they did; its dynamics may differ.
            steps: The number of its steps to train for, rounded up to whole rollouts.
            seed: The new policy's seed.
            progress: Whether to show a progress bar.
            ppo: Arguments for ``PPO`` that replace this learner's. The default horizon is longer.

        Returns:
            An agent with ``predict`` and ``ppo``.

        Example:
            >>> import pyro_ib as ib
            >>> maze, mirrored = ib.imitation.PointMaze(), ib.imitation.PointMaze(mirrored=True)
            >>> shown = ib.imitation.record(maze, maze.expert, 2)
            >>> learner = ib.imitation.VAIRL(maze, shown, ppo={"n_steps": 32, "batch_size": 32})
            >>> history = learner.learn(32, progress=False)
            >>> learner.train_new(mirrored, 32, progress=False).predict(mirrored.reset()[0]).shape
            (2,)
        """
        envs = copies(env)
        self._check_alike(envs[0])
        settings = {**FAR_SIGHTED, **self._ppo_settings, **(ppo or {})}
        agent = Agent(envs, self._reward, seed, settings, self._typical)
        _run(agent, steps, progress, lambda _: None)
        return agent

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the discriminator with its β, as ``ib.save`` does, and the policy's weights beside it.

        Args:
            folder: Where to write. It is made if need be.

        Example:
            >>> import tempfile
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> learner = ib.imitation.VAIL(maze, ib.imitation.record(maze, maze.expert, 1))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     learner.save(folder)
            ...     type(ib.load(folder)).__name__
            'VDB'
        """
        storage.save(self.discriminator, folder)
        write_atomically(Path(folder) / POLICY, pack(self.ppo.policy.state_dict()))

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Take up a saved policy and discriminator, to act or to learn further. Adam starts afresh.

        Args:
            folder: What ``save`` wrote, for a learner with the same arguments. ``absorbing`` may differ, and
                becomes that of the saved learner.

        Example:
            >>> import tempfile
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> shown = ib.imitation.record(maze, maze.expert, 1)
            >>> saved, new = (ib.imitation.VAIL(maze, shown, seed=seed) for seed in (0, 1))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     saved.save(folder)
            ...     new.restore(folder)
            >>> start = maze.reset()[0]
            >>> bool((new.predict(start) == saved.predict(start)).all())
            True
        """
        saved = storage.load(folder)
        if not self._continues(saved):
            raise ValueError(f"the learner saved in {folder} had other arguments or other spaces")
        try:
            self.ppo.policy.load_state_dict(safetensors.torch.load_file(Path(folder) / POLICY))
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise ValueError(f"{POLICY} in {folder} is damaged, or is of another network") from error
        self._play_against(saved)

    def _check_alike(self, env: gym.Env[Any, Any]) -> None:
        shapes = [(gym.spaces.flatdim(e.observation_space), e.action_space.shape) for e in (self, env)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"the reward was learnt for observations and actions {shapes[0]}, not {shapes[1]}"
            )
        if np.any(first(self.observation_space) != first(env.observation_space)):
            raise ValueError(
                f"the reward was learnt for observations in {self.observation_space}, "
                f"not in {env.observation_space}"
            )

    def _cloning(self) -> Cloning:
        shown = self._demonstrated
        if "actions" not in shown:
            raise ValueError("cloning needs the demonstrated actions, which state_only=True leaves out")
        return Cloning(self.ppo.policy, shown["observations"], self._actions.of_policy(shown["actions"]))

    def _drawn(self, steps: Steps) -> np.ndarray:
        """Return the rows of one kind for the discriminator's steps after a rollout."""
        rows = torch.randint(len(steps["observations"]), (self._updates * BATCH,), device="cpu").numpy()
        return self._rows({name: values[rows] for name, values in steps.items()})

    def _ended_share(self, steps: Steps) -> float:
        """Return the share of the discounted time that is spent in the absorbing state."""
        ends = float(steps["terminated"].mean()) if "terminated" in steps else 0.0
        return ends / (ends + max(1 - self.ppo.gamma, 1 / LONGEST_HORIZON))

    def _both_kinds(self, replay: Steps) -> tuple[Tensor, Tensor]:
        """Draw the expert's rows and the policy's. The first that are drawn set the discriminator's scale."""
        real, generated = self._drawn(self._shown), self._drawn(replay)
        end = self._end_row(generated) if self._absorbing else real[:0]
        if not self.discriminator.trained:
            self.discriminator.adapt(torch.from_numpy(np.concatenate([real, generated, end])))
        if self._absorbing:
            if "terminated" not in self._shown and replay["terminated"].any():
                raise ValueError(
                    "episodes can end here, but the demonstrations lack `terminated`, which says at which "
                    "steps the expert's did; add it, with False throughout if only a time limit ended them"
                )
            for rows, steps in ((real, self._shown), (generated, replay)):
                rows[torch.rand(len(rows), device="cpu").numpy() < self._ended_share(steps)] = end
        return torch.from_numpy(real), torch.from_numpy(generated)

    def _discriminate(self, taken: Steps) -> dict[str, float]:
        """Train the discriminator after a rollout, and return the means of its terms."""
        self._recent.append(taken)
        replay = {name: np.concatenate([each[name] for each in self._recent]) for name in taken}
        real, generated = self._both_kinds(replay)
        pair, entries = self.discriminator.train(), []
        for batch in zip(real.split(BATCH), generated.split(BATCH), strict=True):
            terms = loss_terms(pair, *batch)
            self._optimizer.zero_grad()
            terms.loss.backward()
            self._optimizer.step()
            figures = {
                "loss": terms.loss,
                "distortion": terms.distortion,
                "rate": terms.rates["z"],
                **terms.figures,
            }
            entries.append(torch.stack(list(figures.values())).detach())
        means = torch.stack(entries).mean(0).tolist()
        return {**dict(zip(figures, means, strict=True)), "beta": pair.beta["z"]}


def _run(agent: Agent, steps: int, progress: bool, on_rollout: Callable[[Steps], None]) -> None:
    with tqdm(total=checks.count("steps", steps), disable=not progress, unit="step") as bar:

        def advance(taken: Steps) -> None:
            on_rollout(taken)
            bar.update(min(len(taken["actions"]), steps - bar.n))

        agent._train(steps, advance)
