"""A PPO agent that is paid by a function of ours, and never sees its environment's reward."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from pyro_ib.imitation.actions import FromZero
from pyro_ib.imitation.policy import ScheduledPPO, Standardized

Environment = str | gym.Env[Any, Any] | Callable[[], gym.Env[Any, Any]]
Steps = dict[str, np.ndarray]
"""``observations``, ``actions``, ``next_observations`` and ``terminated``, a row for each step."""

COPIES, ROLLOUT = 16, 2048
PPO_DEFAULTS = {"batch_size": 256, "learning_rate": 1e-3, "gamma": 0.95, "ent_coef": 0.01}


def copies(env: Environment) -> list[gym.Env[Any, Any]]:
    """Return several environments from an id or a function that makes one, and an instance alone."""
    if isinstance(env, gym.Env):
        return [env]
    made = [gym.make(env) if isinstance(env, str) else env() if callable(env) else env for _ in range(COPIES)]
    if not isinstance(made[0], gym.Env):
        raise TypeError(f"env must be a gymnasium Env, its id or a function that makes one, not {made[0]!r}")
    return made[:1] if made[0] is made[1] else made


class Relabelled(VecEnvWrapper):
    """Replaces every reward, drops the ``info`` that could carry the true one, and keeps the steps."""

    def __init__(self, envs: VecEnv, reward: Callable[[Steps], Any], actions: FromZero) -> None:
        super().__init__(envs)
        self.reward, self.translated = reward, actions.action
        self.steps: list[Steps] = []

    def reset(self) -> Any:
        self.observations: Any = self.venv.reset()
        return self.observations

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        observations, _, dones, infos = self.venv.step_wait()
        infos = [{k: i[k] for k in ("terminal_observation", "TimeLimit.truncated") if k in i} for i in infos]
        after = [i.get("terminal_observation", o) for o, i in zip(observations, infos, strict=True)]
        step = {
            "observations": self.observations,
            "actions": self.translated(self.actions.copy()),
            "next_observations": np.array(after),
            "terminated": dones & ~np.array([i["TimeLimit.truncated"] for i in infos]),
        }
        self.steps.append(step)
        self.observations = observations
        return observations, self.reward(step).cpu().numpy(), dones, infos


class _AfterRollout(BaseCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self.call = call

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.call()


class Agent:
    """A policy that is trained on a learnt reward.

    ``ppo`` is stable-baselines3's PPO on flattened observations, scaled by ``typical`` ones if given.
    """

    def __init__(
        self,
        envs: list[gym.Env[Any, Any]],
        reward: Callable[[Steps], Any],
        seed: int,
        ppo: dict[str, Any],
        typical: np.ndarray | None = None,
    ) -> None:
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._actions = FromZero(envs[0])
        makers: Any = [lambda env=env: gym.wrappers.FlattenObservation(FromZero(env)) for env in envs]
        self._envs = Relabelled(DummyVecEnv(makers), reward, self._actions)
        scaled = VecNormalize(self._envs, norm_obs=False, gamma={**PPO_DEFAULTS, **ppo}["gamma"])
        settings: Any = {**PPO_DEFAULTS, "n_steps": ROLLOUT // len(envs), "device": "cpu", **ppo}
        if typical is not None:
            network = settings.get("policy_kwargs") or {}
            if "features_extractor_class" in network:
                raise ValueError(
                    "standardize=True cannot be used with a features_extractor_class of your own"
                )
            settings["policy_kwargs"] = {**network, "features_extractor_class": Standardized}
        self.ppo = ScheduledPPO("MlpPolicy", scaled, seed=seed, **settings)
        for part in self.ppo.policy.modules():
            if isinstance(part, Standardized):
                part.unit.adapt(torch.tensor(typical, device="cpu"))

    def predict(self, observation: Any, deterministic: bool = True) -> Any:
        """Return the policy's action, ready for ``env.step``.

        Args:
            observation: One observation, as the environment gives it.
            deterministic: Whether to take the likeliest action, or else to draw one.

        Example:
            >>> import pyro_ib as ib
            >>> maze = ib.imitation.PointMaze()
            >>> learner = ib.imitation.VAIL(maze, ib.imitation.record(maze, maze.expert, 1))
            >>> learner.predict(maze.reset()[0]).shape
            (2,)
        """
        flat: Any = gym.spaces.flatten(self.observation_space, observation)
        action = self._actions.action(self.ppo.predict(flat, deterministic=deterministic)[0])
        return action.item() if isinstance(self.action_space, gym.spaces.Discrete) else action

    def _train(self, steps: int, on_rollout: Callable[[Steps], Any]) -> None:
        def hand_over() -> None:
            taken, self._envs.steps = self._envs.steps, []
            on_rollout({name: np.concatenate([step[name] for step in taken]) for name in taken[0]})

        self.ppo.learn(steps, _AfterRollout(hand_over), log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]

    def _log_probability(self, steps: Steps) -> np.ndarray:
        observations, actions = (
            torch.tensor(each, device=self.ppo.device)
            for each in (steps["observations"], self._actions.of_policy(steps["actions"]))
        )
        with torch.no_grad():
            return self.ppo.policy.get_distribution(observations).log_prob(actions).cpu().numpy()
