"""An environment's actions, as stable-baselines3 wants them: discrete ones in a row, and counted from 0."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def first(space: spaces.Space[Any]) -> np.ndarray:
    """Return the value that each part of a discrete space counts from, and 0 for any other space."""
    return np.asarray(getattr(space, "start", 0))


class FromZero(gym.ActionWrapper[Any, Any, Any]):
    """Translates between the policy's actions, in ``action_space``, and the environment's."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.own = own = env.action_space
        if isinstance(own, spaces.Discrete):
            self.action_space = spaces.Discrete(own.n)
        elif isinstance(own, spaces.MultiDiscrete):
            self.action_space = spaces.MultiDiscrete(own.nvec.ravel())
        elif isinstance(own, spaces.MultiBinary):
            self.action_space = spaces.MultiBinary(spaces.flatdim(own))
        elif not isinstance(own, spaces.Box):
            raise ValueError(f"PPO cannot act in {type(own).__name__} spaces; flatten the actions")

    def action(self, action: Any) -> Any:
        """Return the policy's action, or rows of them, as the environment's."""
        if isinstance(self.own, spaces.Box):
            return action
        rows = np.shape(action)[: np.ndim(action) - len(self.action_space.shape or ())]
        return (np.reshape(action, (*rows, *(self.own.shape or ()))) + first(self.own)).astype(self.own.dtype)

    def of_policy(self, actions: np.ndarray) -> np.ndarray:
        """Return rows of the environment's actions as the policy's distribution takes them."""
        counted = (actions - first(self.own)).astype(np.float32)
        return counted if isinstance(self.own, spaces.Discrete) else counted.reshape(len(actions), -1)
