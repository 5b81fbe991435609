"""VAIRL: learn a reward in one maze, and train a new policy on it in the mirror image."""

from functools import partial

from pyro_ib.imitation import VAIRL, PointMaze, record

maze, mirrored = PointMaze(), partial(PointMaze, mirrored=True)
learner = VAIRL(PointMaze, record(maze, maze.expert, episodes=10), max_rate=0.5, seed=0)
learner.learn(40_000)
agent = learner.train_new(mirrored, 60_000)

accuracy = record(mirrored(), agent.predict, episodes=20, seed=100)["successes"].mean()
print(f"episodes that end at the goal of the mirrored maze: {accuracy:.0%}")
