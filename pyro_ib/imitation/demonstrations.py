"""Demonstrations: recording them, and checking a file of them against an environment's spaces."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pyro_ib.utils import checks

Demonstrations = str | os.PathLike[str] | Mapping[str, Any]
SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def record(
    env: gym.Env[Any, Any], policy: Callable[[Any], Any], episodes: int, *, seed: int = 0
) -> dict[str, np.ndarray]:
    """Run a policy and keep what it did, to make demonstrations or to score a learner.

    Args:
        env: The environment to run it in.
        policy: A function from one observation to an action, such as a learner's ``predict``.
        episodes: The number of episodes, each run to its end.
        seed: The first episode's seed; each later one has the next.

    Returns:
        A dict for a learner, or for ``np.savez(path, **result)``. ``observations``, ``actions``,
        ``next_observations`` and ``terminated`` (whether the step ended the episode, a time limit aside)
        have a row for each step. ``returns`` and ``successes`` (the last step's ``info["is_success"]``,
        or NaN) have one for each episode.

    Example:
        >>> import pyro_ib as ib
        >>> maze = ib.imitation.PointMaze()
        >>> shown = ib.imitation.record(maze, maze.expert, episodes=3)
        >>> shown["observations"].shape, shown["returns"].shape
        ((300, 2), (3,))
    """
    space = env.observation_space
    names = ("observations", "actions", "next_observations", "terminated", "returns", "successes")
    kept: dict[str, list[Any]] = {name: [] for name in names}

    def copied(observation: Any) -> Any:
        return np.array(observation) if isinstance(space, SIMPLE) else spaces.flatten(space, observation)

    for episode in range(checks.count("episodes", episodes)):
        observation, _ = env.reset(seed=seed + episode)
        total, over = 0.0, False
        while not over:
            kept["observations"].append(copied(observation))
            action = policy(observation)
            observation, reward, terminated, truncated, info = env.step(action)
            kept["actions"].append(np.array(action))
            kept["next_observations"].append(copied(observation))
            kept["terminated"].append(bool(terminated))
            total += float(reward)
            over = terminated or truncated
        kept["returns"].append(total)
        kept["successes"].append(float(info.get("is_success", np.nan)))
    return {name: np.array(values) for name, values in kept.items()}


def read(
    source: Demonstrations, names: Sequence[str], env: gym.Env[Any, Any], unclipped: bool = False
) -> dict[str, np.ndarray]:
    """Return the named arrays, each of which fits its space. Observations come back flattened.

    Only ``terminated`` may be missing.
    """
    source = _named(source, names)
    if missing := [name for name in names if name not in source and name != "terminated"]:
        raise ValueError(f"the demonstrations lack {', '.join(missing)}; they hold {list(source)}")
    actions = env.action_space
    if unclipped:
        if not isinstance(actions, spaces.Box):
            raise ValueError(f"unclipped=True is for continuous actions, not for {actions}")
        actions = spaces.Box(-np.inf, np.inf, actions.shape)
    seen = env.observation_space
    seen = seen if isinstance(seen, SIMPLE) else spaces.flatten_space(seen)
    given = {
        name: checks.tensor(name, source[name]).detach().cpu().numpy() for name in names if name in source
    }
    layout, arrays = given["observations"].shape, {}
    # Where an observation is a bare number, episodes could not be told from one-hot rows.
    by_episode = len(layout) > 2 and layout[2:] == seen.shape and layout[1] > 1
    for name, values in given.items():
        if by_episode and values.shape[:2] == layout[:2]:
            values = values.reshape(layout[0] * layout[1], *values.shape[2:])
        values = _fitted(name, values, {"actions": actions, "terminated": spaces.Discrete(2)}.get(name, seen))
        arrays[name] = flattened(seen, values) if name.endswith("observations") else values
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{len(values)} {name}" for name, values in arrays.items())
        raise ValueError(f"the demonstrations need a row of each array for every step, but have {lengths}")
    return arrays


def _named(source: Demonstrations, names: Sequence[str]) -> dict[str, Any]:
    """Return the source's entries, with a singular name made plural. Those not in ``names`` are not read."""

    def entries(stored: Mapping[str, Any]) -> dict[str, Any]:
        plural = {key: f"{key}s" if f"{key}s" in names and f"{key}s" not in stored else key for key in stored}
        return {name: stored[key] if name in names else None for key, name in plural.items()}

    if isinstance(source, Mapping):
        return entries(source)
    try:
        with np.load(source) as stored:
            return entries(stored)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{source} is not an .npz file of plain arrays, as np.savez writes") from error


def flattened(space: spaces.Space[Any], values: np.ndarray) -> np.ndarray:
    """Return members of a space as float rows, with a one-hot code for each discrete part."""
    if isinstance(space, spaces.Box):
        return values.reshape(len(values), -1).astype(np.float32)
    return np.array([spaces.flatten(space, value) for value in values], np.float32)


def _fitted(name: str, values: np.ndarray, space: spaces.Space[Any]) -> np.ndarray:
    shape = space.shape or ()
    if values.ndim and np.prod(shape) == 1 and values.size == len(values):
        values = values.reshape(len(values), *shape)
    if not values.ndim or values.shape[1:] != shape or not len(values):
        raise ValueError(
            f"the demonstrations' {name} have shape {list(values.shape)}, but the environment's space "
            f"needs [{', '.join(['steps', *map(str, shape)])}], with at least one step"
        )
    if isinstance(space, spaces.Box):
        slack = 1e-4 * (1 + np.abs(values))  # Room for rounding on the way to the file.
        inside = np.isfinite(values) & (values + slack >= space.low) & (values - slack <= space.high)
        fits = inside.reshape(len(values), -1).all(1)
    else:
        fits = np.array([(v % 1 == 0).all() and space.contains(v.astype(space.dtype)) for v in values])
    if not fits.all():
        step = int(fits.argmin())
        text = (
            f"the demonstrations' {name}[{step}] is {values[step]}, outside the environment's space {space}"
        )
        if name == "actions" and isinstance(space, spaces.Box) and np.isfinite(values).all():
            text += "; if the environment clipped them, give unclipped=True"
        raise ValueError(" ".join(text.split()))
    return values.astype(space.dtype)
