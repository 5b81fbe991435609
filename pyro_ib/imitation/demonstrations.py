"""Demonstrations: recording them, and checking a file of them against an environment's spaces."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pyro_ib import checks

Demonstrations = str | os.PathLike[str] | Mapping[str, Any]
SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def record(
    env: gym.Env[Any, Any], policy: Callable[[Any], Any], episodes: int, *, seed: int = 0
) -> dict[str, np.ndarray]:
    """Run ``policy``, a function from an observation to an action, for ``np.savez(path, **result)``.

    Returns:
        ``observations``, ``actions`` and ``next_observations``, a row for each step; and for each
        episode its ``returns``, and ``successes``, the last step's ``info["is_success"]`` or NaN.
    """
    space = env.observation_space
    steps, returns, successes = [], [], []

    def kept(observation: Any) -> Any:
        return np.array(observation) if isinstance(space, SIMPLE) else spaces.flatten(space, observation)

    for episode in range(checks.count("episodes", episodes)):
        observation, total, over = env.reset(seed=seed + episode)[0], 0.0, False
        while not over:
            before, action = kept(observation), policy(observation)
            observation, reward, terminated, truncated, info = env.step(action)
            steps.append((before, np.array(action), kept(observation)))
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
        successes.append(float(info.get("is_success", np.nan)))
    names = ("observations", "actions", "next_observations", "returns", "successes")
    return dict(zip(names, map(np.array, (*zip(*steps, strict=True), returns, successes)), strict=True))


def read(source: Demonstrations, names: Sequence[str], env: gym.Env[Any, Any]) -> dict[str, np.ndarray]:
    """Return the named arrays, each of which fits its space. Observations come back flattened."""
    if not isinstance(source, Mapping):
        try:
            with np.load(source) as stored:
                source = {name: stored[name] if name in names else None for name in stored}
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{source} is not an .npz file of plain arrays, as np.savez writes") from error
    if missing := [name for name in names if name not in source]:
        raise ValueError(f"the demonstrations lack {', '.join(missing)}; they hold {list(source)}")
    arrays = {}
    for name in names:
        space = env.action_space if name == "actions" else env.observation_space
        space = space if isinstance(space, SIMPLE) else spaces.flatten_space(space)
        values = _fitted(name, checks.tensor(name, source[name]).detach().cpu().numpy(), space)
        arrays[name] = values if name == "actions" else flattened(space, values)
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{len(values)} {name}" for name, values in arrays.items())
        raise ValueError(f"the demonstrations need a row of each array for every step, but have {lengths}")
    return arrays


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
        raise ValueError(" ".join(text.split()))
    return values.astype(space.dtype)
