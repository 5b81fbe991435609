"""VAIL on MuJoCo from two demonstrated episodes, beside behaviour cloning, GAIL and constant rewards.

It needs `pip install gymnasium[mujoco]`. Every case starts from the same cloned policy.
"""

import warnings
from argparse import Namespace
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from benchmarks.common import by_case, options, variants
from pyro_ib.imitation import VAIL, record

EPISODES, JUDGING_SEED = 10, 10_000
CLONING_STEPS, CLONING = 4000, 10.0
LEARNER = {"standardize": True, "unclipped": True, "updates": 10, "replay": 3}
PPO = {
    "learning_rate": lambda left: 1e-3 * left,
    "gamma": 0.99,
    "ent_coef": 0.0,
    "n_epochs": 5,
    "batch_size": 512,
    "policy_kwargs": {"log_std_init": -1.5, "optimizer_kwargs": {"fused": True, "eps": 1e-5}},
}
CONSTANT = {"constant": True, "max_rate": None, "gradient_penalty": 0.0, "updates": 1}
CASES = {
    "cloning": None,
    "constant reward": CONSTANT,
    "constant reward until a fall": {**CONSTANT, "absorbing": False},
    **variants("VAIL", "GAIL", 0.1),
}


def demonstrations(path: Path, every: int) -> tuple[dict[str, np.ndarray], float]:
    """Return one step in ``every``, and the expert's return."""
    with np.load(path) as stored:
        shown = {key: stored[key][:, ::every] for key in ("observation", "action")}
        never = np.zeros(shown["action"].shape[:2])  # The expert never falls.
        return {**shown, "terminated": never}, stored["reward"].sum(1).mean()


@cache
def cloned(path: Path, every: int, seed: int) -> dict[str, torch.Tensor]:
    learner = VAIL(gym.make(path.stem), demonstrations(path, every)[0], seed=seed, ppo=PPO, **LEARNER)
    learner.clone(CLONING_STEPS, progress=False)
    return learner.ppo.policy.state_dict()


def measure(task: str, arguments: Namespace, case: dict | None, seed: int) -> dict[str, float]:
    name, settings = f"{task}-v4", {**LEARNER, **(case or {})}
    path, constant = arguments.data / "mujoco" / f"{name}.npz", settings.pop("constant", False)
    (shown, expert), start = demonstrations(path, arguments.every), cloned(path, arguments.every, seed)
    learner, figures = VAIL(name, shown, seed=seed, ppo=PPO, **settings), {}
    learner.ppo.policy.load_state_dict(start)
    if constant:
        learner.discriminator.reward = lambda rows: torch.ones(len(rows))
    if case is not None:
        last = learner.learn(arguments.steps, cloning=CLONING, progress=False).tail(5).mean()
        figures = {} if constant else {"rate": last["rate"], "β": last["beta"]}
    run = record(gym.make(name), learner.predict, EPISODES, seed=JUDGING_SEED)
    return {
        "share of the expert's return (%)": float(100 * run["returns"].mean() / expert),
        "episode length": len(run["actions"]) / EPISODES,
        **figures,
    }


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--tasks", nargs="+", default=["Hopper", "HalfCheetah"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--every", type=int, default=1, help="keep one demonstrated step in so many")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", ".*out of date")  # The demonstrations are of the v4 environments.
    for task in arguments.tasks:
        # HalfCheetah's episodes have one length, so its two constant rewards are one.
        cases = {k: CASES[k] for k in arguments.cases if task != "HalfCheetah" or "fall" not in k}
        title = f"{task}, 1 demonstrated step in {arguments.every}, {arguments.steps} steps"
        by_case(arguments, "vail_mujoco", title, partial(measure, task), cases)


if __name__ == "__main__":
    main()
