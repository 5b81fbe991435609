import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from pyro_ib.imitation import VAIL, VAIRL, PointMaze, record
from tests.helpers import assert_same_state, one_line_error, snapshot

QUICK = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}


def shown(episodes=2):
    env = PointMaze()
    return record(env, env.expert, episodes)


@pytest.mark.parametrize("mirrored", [False, True])
def test_each_maze_has_its_gap_and_an_expert_who_finds_it(mirrored):
    env = PointMaze(mirrored)
    check_env(env, skip_render_check=True)
    assert record(env, env.expert, 5)["successes"].all()
    upward = record(env, lambda _: np.array([0.0, 1.0]), 20)["observations"][99::100]
    assert list(upward[:, 1] > 0) == list((-1 if mirrored else 1) * upward[:, 0] > 0.3)


@pytest.mark.parametrize("kind", [VAIL, VAIRL])
def test_the_true_reward_never_reaches_the_learner(kind):
    policies = []
    for paid in (float, lambda _: np.nan):

        def make(paid=paid):
            return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TransformReward(PointMaze(), paid))

        learner = kind(make(), shown(), ppo={**QUICK, "n_steps": 112})
        learner.learn(200, progress=False)
        assert not learner.ppo.ep_info_buffer
        policies += [learner.ppo.policy, learner.train_new(make(), 100, progress=False).ppo.policy]
    for first, second in zip(policies[:2], policies[2:], strict=True):
        assert_same_state(first, snapshot(second))


@pytest.mark.parametrize("state_only", [False, True])
def test_vail_takes_discrete_actions_and_pays_the_experts_steps_more(state_only, tmp_path):
    env = gym.make("CartPole-v1", max_episode_steps=100)
    steps = record(env, lambda state: int(state[2] + state[3] > 0), 3)
    np.savez(tmp_path / "steps.npz", **{k: v for k, v in steps.items() if k != "actions" or not state_only})
    learner = VAIL("CartPole-v1", tmp_path / "steps.npz", state_only=state_only, ppo=QUICK)
    assert len(learner.learn(1500, progress=False)) == 6
    assert learner._reward(steps).mean() > learner._reward(record(env, lambda _: 0, 5)).mean() > 0
    assert learner.predict(env.reset()[0]) in (0, 1)


def test_vairls_logit_is_the_shaped_reward_less_the_log_policy():
    learner = VAIRL(PointMaze(), shown(), ppo={**QUICK, "gamma": 0.5})
    learner.learn(16, progress=False)
    pair, (a, b), log_policy = learner.discriminator, torch.randn(2, 5, 2), torch.randn(5, 1)

    def shaping(before, after):
        return (
            pair._logits(torch.cat([before, after, log_policy], 1)) - pair.reward(before) + log_policy[:, 0]
        )

    def potential(state):
        return shaping(state, state) / (0.5 - 1)

    torch.testing.assert_close(shaping(a, b), 0.5 * potential(b) - potential(a))
    assert shaping(a, b).abs().min() > 0


@pytest.mark.parametrize("kind", [VAIL, VAIRL])
def test_a_restored_learner_has_its_policy_and_beta(kind, tmp_path):
    first, second = (kind(PointMaze(), shown(), 0.01, seed=seed, ppo=QUICK) for seed in (0, 1))
    beta = first.learn(32, progress=False)["beta"].iloc[-1]
    first.save(tmp_path)
    second.restore(tmp_path)
    assert_same_state(second.ppo.policy, snapshot(first.ppo.policy))
    assert second.discriminator.beta["z"] == beta != 0.01
    with one_line_error("other arguments"):
        kind(PointMaze(), shown(), 0.3, ppo=QUICK).restore(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: steps.pop("actions"), "lack actions"),
        (lambda steps: steps.update(actions=steps["actions"][1:]), "200 observations, 199 actions"),
        (lambda steps: steps.update(actions=steps["actions"][:, :1]), r"needs \[steps, 2\]"),
        (lambda steps: steps.update(actions=steps["actions"] * 5), r"actions\[0\] is .* outside"),
        (lambda steps: steps["observations"].__setitem__(7, np.nan), r"observations\[7\] is"),
        (lambda steps: steps.update(actions=steps["actions"].astype(object)), "not an .npz file of plain"),
    ],
)
def test_demonstrations_that_do_not_fit_are_named(change, message, tmp_path):
    steps = shown()
    change(steps)
    np.savez(tmp_path / "steps.npz", **steps)
    with one_line_error(message):
        VAIL(PointMaze(), tmp_path / "steps.npz")


def test_without_the_extra_the_error_says_how_to_install_it():
    program = "import sys; sys.modules['gymnasium'] = None; import pyro_ib.imitation"
    assert b".[imitation]" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
