"""VAIL: balance a pole from five demonstrations, without ever seeing the environment's reward."""

import gymnasium as gym

from pyro_ib.imitation import VAIL, record

env = gym.make("CartPole-v1", max_episode_steps=200)
demonstrations = record(env, lambda state: int(state[2] + state[3] > 0), episodes=5)

learner = VAIL("CartPole-v1", demonstrations, max_rate=0.5, seed=0)
print(learner.learn(20_000).tail(3))

accuracy = record(env, learner.predict, episodes=10, seed=100)["returns"].mean() / 200
print(f"share of the episode with the pole up: {accuracy:.1%}")
