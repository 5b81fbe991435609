"""What we change in stable-baselines3's PPO: its schedules, its inputs' unit, and a loss for cloning."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import Tensor

from pyro_ib.nn.scaling import Standardize

CLONED_ROWS = 256


class ScheduledPPO(PPO):
    """In a ``learn`` of n rollouts, schedules are read at 1, 1 − 1/n, ..., 1/n.

    PPO itself reads them after the rollout and against the steps asked for, so at 0 or below it for the
    last update, and part of the way down at the start of a second call.
    """

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        rollout, start = self.n_steps * self.n_envs, self._num_timesteps_at_start
        before = (num_timesteps - start) // rollout - 1
        self._current_progress_remaining = 1 - before / math.ceil((total_timesteps - start) / rollout)


class Standardized(FlattenExtractor):
    """Shifts and scales observations. The shift and scale are saved with the policy."""

    def __init__(self, observation_space: gym.Space[Any]) -> None:
        super().__init__(observation_space)
        self.unit = Standardize([self.features_dim])

    def forward(self, observations: Tensor) -> Tensor:
        return self.unit(super().forward(observations))


class Cloning:
    """How far a policy is from demonstrated actions, on a new batch of them at each call.

    For continuous actions that is the squared error of the mean, which leaves the policy's noise, and
    so its exploration, alone. For discrete ones it is minus the log-probability.
    """

    def __init__(self, policy: ActorCriticPolicy, observations: np.ndarray, actions: np.ndarray) -> None:
        self.policy = policy
        self.observations, self.actions = (
            torch.tensor(each, device=policy.device) for each in (observations, actions)
        )

    def __call__(self) -> Tensor:
        rows = torch.randint(len(self.actions), (CLONED_ROWS,), device=self.actions.device)
        distribution = self.policy.get_distribution(self.observations[rows])
        if isinstance(self.policy.action_space, gym.spaces.Box):
            return (distribution.mode() - self.actions[rows]).square().mean()
        return -distribution.log_prob(self.actions[rows]).mean()
