"""A room with one wall, and its mirror image."""

from typing import Any

import gymnasium as gym
import numpy as np

STARTS, GOAL = np.array([[-0.9, -0.9], [0.9, -0.3]]), np.array([0.0, 0.6])
WALL_END, STRIDE, NEAR, STEPS = 0.3, 0.15, 0.2, 100


class PointMaze(gym.Env[np.ndarray, np.ndarray]):
    """A small gymnasium environment, to test whether a learnt reward survives a change of dynamics.

    A point in [-1, 1]² must get from anywhere under y = -0.3 to (0, 0.6), round a wall along y = 0.
    The wall runs from the left side to x = 0.3, or if ``mirrored`` from the right side to x = -0.3.
    An action is a velocity. Episodes last 100 steps, the reward is minus the distance to the goal, and
    ``info["is_success"]`` says whether that distance is under 0.2.

    Args:
        mirrored: Whether the gap in the wall is on the left. The goal stays where it is.

    Example:
        >>> import pyro_ib as ib
        >>> maze = ib.imitation.PointMaze()
        >>> ib.imitation.record(maze, maze.expert, episodes=2)["successes"].shape
        (2,)
    """

    def __init__(self, mirrored: bool = False) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self._side = -1.0 if mirrored else 1.0
        self._position, self._steps = STARTS[0], 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode at a random place under the wall, and return that place and an empty ``info``.

        Args:
            seed: The seed of the starts and of the expert's noise.
            options: Part of gymnasium's interface. The maze has none, and refuses any.

        Example:
            >>> import pyro_ib as ib
            >>> ib.imitation.PointMaze().reset(seed=0)[0].shape
            (2,)
        """
        if options:
            raise ValueError(f"the maze takes no options, not {options!r}")
        super().reset(seed=seed)
        self._position, self._steps = self.np_random.uniform(*STARTS), 0
        return self._position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move the point, and return gymnasium's observation, reward, terminated, truncated and ``info``.

        Args:
            action: A velocity along x and y, each clipped to [-1, 1].

        Example:
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> start, info = maze.reset(seed=0)
            >>> maze.step([0.0, 1.0])[2:]
            (False, False, {'is_success': False})
        """
        x, y = self._position.tolist()
        dx, dy = (STRIDE * min(max(float(speed), -1.0), 1.0) for speed in action)
        if (y > 0) != (y + dy > 0) and self._side * (x - dx * y / dy) < WALL_END:
            dy = 0.0
        self._position, self._steps = np.array([x + dx, y + dy]).clip(-1, 1), self._steps + 1
        distance = float(np.hypot(*(self._position - GOAL)))
        info = {"is_success": distance < NEAR}
        return self._position.astype(np.float32), -distance, False, self._steps >= STEPS, info

    def expert(self, observation: np.ndarray) -> np.ndarray:
        """Return the action of a scripted expert, who heads for the gap and then for the goal.

        It has noise of standard deviation 0.5, since inverse RL takes its expert to be stochastic.

        Args:
            observation: The point's place.

        Example:
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> maze.expert(maze.reset(seed=0)[0]).shape
            (2,)
        """
        x, y = observation
        gap = np.array([self._side * (WALL_END + 0.2), 0.1 if self._side * x > WALL_END + 0.05 else -0.1])
        heading = ((GOAL if y > 0 else gap) - observation) / STRIDE
        action = heading / max(1.0, np.abs(heading).max()) + 0.5 * self.np_random.normal(size=2)
        return action.clip(-1, 1).astype(np.float32)
