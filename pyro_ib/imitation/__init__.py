"""Imitation learning and inverse RL under a rate budget, on gymnasium and stable-baselines3's PPO."""

from importlib.util import find_spec

if not (find_spec("gymnasium") and find_spec("stable_baselines3")):
    raise ImportError(
        "pyro_ib.imitation needs gymnasium and stable-baselines3: "
        "pip install '.[imitation]' in pyro-ib's folder"
    )

from pyro_ib.imitation.demonstrations import record
from pyro_ib.imitation.learners import VAIL, VAIRL
from pyro_ib.imitation.maze import PointMaze

__all__ = ["VAIL", "VAIRL", "PointMaze", "record"]
