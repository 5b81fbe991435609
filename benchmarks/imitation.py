"""VAIL on Pendulum, VAIRL in a maze and its mirror image, and both where episodes can end."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import by_case, options, variants
from pyro_ib.imitation import VAIL, VAIRL, PointMaze, record

PENDULUM = "Pendulum-v1"
EPISODES, JUDGING_SEED = 50, 10_000


def pendulum_demonstrations(folder: Path) -> dict[str, np.ndarray]:
    """Return 10 episodes of an expert trained on the true reward, and its and a random policy's returns."""
    path = folder / "pendulum.npz"
    if not path.exists():
        settings = {"n_steps": 128, "batch_size": 256, "gamma": 0.95, "learning_rate": 1e-3}
        ppo = PPO("MlpPolicy", make_vec_env(PENDULUM, 16, 0), seed=0, device="cpu", **settings).learn(300_000)
        env = gym.make(PENDULUM)
        env.action_space.seed(0)
        policies = {
            "expert": lambda state: ppo.predict(state, deterministic=True)[0],
            "random": lambda state: env.action_space.sample(),
        }
        ends = {k: record(env, f, EPISODES, seed=JUDGING_SEED)["returns"].mean() for k, f in policies.items()}
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path, **record(env, policies["expert"], 10), **ends)
    return dict(np.load(path))


def pendulum(
    arguments: Namespace, settings: dict, seed: int, kept: slice = slice(None), steps: int = 200_000
) -> dict[str, float]:
    shown = pendulum_demonstrations(arguments.results / "imitation")
    learner = VAIL(PENDULUM, {k: shown[k][kept] for k in ("observations", "actions")}, seed=seed, **settings)
    last = learner.learn(steps, progress=False).tail(10).mean()
    score = record(gym.make(PENDULUM), learner.predict, EPISODES, seed=JUDGING_SEED)["returns"].mean()
    share = (score - shown["random"]) / (shown["expert"] - shown["random"])
    return {
        "return": score,
        "from random to expert (%)": 100 * share,
        "distortion": last["distortion"],
        "rate": last["rate"],
        "β": last["beta"],
    }


def maze(arguments: Namespace, settings: dict, seed: int) -> dict[str, float]:
    settings, env, mirrored = dict(settings), PointMaze(), partial(PointMaze, mirrored=True)
    learner = settings.pop("method", VAIRL)(PointMaze, record(env, env.expert, 10), seed=seed, **settings)
    last = learner.learn(40_000, progress=False).tail(10).mean()
    new = learner.train_new(mirrored, 60_000, seed=seed, progress=False)
    runs = {"same maze (%)": (env, learner.predict), "mirrored maze (%)": (mirrored(), new.predict)}
    reached = {
        k: 100 * record(*run, EPISODES, seed=JUDGING_SEED)["successes"].mean() for k, run in runs.items()
    }
    return {**reached, "rate": last["rate"], "β": last["beta"]}


class MazeWithAnExit(PointMaze):
    """An episode ends at the goal."""

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, info["is_success"], truncated, info


def ending(task: str, arguments: Namespace, settings: dict, seed: int) -> dict[str, float]:
    """On CartPole the expert never ends an episode. In the maze it ends each as soon as it can."""
    make = MazeWithAnExit if task == "exit" else partial(gym.make, "CartPole-v1", max_episode_steps=200)
    env, settings = make(), dict(settings)
    expert = env.expert if task == "exit" else lambda state: int(state[2] + state[3] > 0)
    shown = record(env, expert, 10)
    learner = settings.pop("method")(make, shown, seed=seed, **settings)
    learner.learn(40_000, progress=False)
    run = record(env, learner.predict, 20, seed=JUDGING_SEED)
    return {
        "episode length": len(run["actions"]) / 20,
        "the expert's": len(shown["actions"]) / 10,
        "episodes ended early (%)": 100 * run["terminated"].sum() / 20,
    }


ENDINGS = {
    f"{method.__name__}{suffix}": {"method": method, "absorbing": absorbing}
    for method in (VAIL, VAIRL)
    for suffix, absorbing in (("", True), (", absorbing=False", False))
}
VAIL_AS_VAIRL = {"method": VAIL, "gradient_penalty": 0.01, "ppo": {"ent_coef": 0.05}}
TASKS = {
    "pendulum": (pendulum, variants("VAIL", "GAIL", 0.1)),
    # Every fourth step of one episode, and five times the discriminator's steps.
    "strong": (
        partial(pendulum, kept=slice(0, 200, 4), steps=120_000),
        {name: {**case, "updates": 100} for name, case in variants("VAIL", "GAIL", 0.1).items()},
    ),
    "maze": (maze, {**variants("VAIRL", "AIRL", 0.01), "VAIL-GP": VAIL_AS_VAIRL}),
    "cartpole": (partial(ending, "cartpole"), ENDINGS),
    "exit": (partial(ending, "exit"), ENDINGS),
}


def main() -> None:
    parser = options(__doc__, seeds=3, data=False)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for task in arguments.tasks:
        measure, cases = TASKS[task]
        by_case(arguments, "imitation", task, measure, cases)
        if task == "pendulum":
            shown = pendulum_demonstrations(arguments.results / "imitation")
            print(
                f"\nReturns of the expert and a random policy: {shown['expert']:.0f}, {shown['random']:.0f}"
            )


if __name__ == "__main__":
    main()
