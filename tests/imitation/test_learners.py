import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import pyro_ib as ib
from pyro_ib.imitation import VAIL, VAIRL, PointMaze, record
from tests.cases import assert_same_state, one_line_error, snapshot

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
    assert learner._reward(steps).mean() > learner._reward(record(env, lambda _: 0, 5)).mean()
    assert learner.predict(env.reset()[0]) in (0, 1)


def test_vairls_logit_is_the_shaped_reward_less_the_log_policy():
    learner = VAIRL(PointMaze(), shown(), ppo={**QUICK, "gamma": 0.5}, absorbing=False)
    learner.learn(16, progress=False)
    pair, (a, b), log_policy = learner.discriminator, torch.randn(2, 5, 2), torch.randn(5, 1)

    def shaping(before, after):
        return (
            pair._logit_at_mean(torch.cat([before, after, log_policy], 1))
            - pair.reward(before)
            + log_policy[:, 0]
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


@pytest.mark.parametrize(("steps", "left"), [(10, [1]), (32, [1, 1 / 2]), (33, [1, 2 / 3, 1 / 3])])
def test_schedules_stay_above_zero_and_run_once_over_each_call(steps, left):
    clips = []
    learner = VAIL(
        PointMaze(), shown(), updates=1, ppo={**QUICK, "clip_range": lambda x: clips.append(x) or x}
    )
    rates, optimizer = [], learner.ppo.policy.optimizer
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    for _ in range(2):
        learner.learn(steps, progress=False)
    assert rates == pytest.approx([1e-3 * share for share in 2 * left])
    assert clips == pytest.approx(2 * left)
    assert learner._optimizer.param_groups[0]["lr"] == 1e-3


class Echo(gym.Env):
    """Observations are random members of the space, and the expert repeats them."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.observation_space.sample(), 0.0, False, self.steps == 40, {}


@pytest.mark.parametrize("kind", [VAIL, VAIRL])
@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Discrete(3, start=1),
        gym.spaces.Discrete(3, start=-5),
        gym.spaces.MultiDiscrete([2, 3], start=[4, -1]),
        gym.spaces.MultiDiscrete([[2, 2], [2, 2]], start=[[1, 2], [3, -4]]),
        gym.spaces.MultiBinary([2, 2]),
    ],
    ids=str,
)
def test_discrete_spaces_count_from_their_start(kind, space):
    steps = record(Echo(space), lambda seen: seen, 4)
    learner = kind(Echo(space), steps, updates=1, ppo={**QUICK, "learning_rate": 1e-9})
    learner.clone(150, progress=False)
    learner.learn(16, progress=False)
    for seen in steps["observations"][:10]:
        np.testing.assert_array_equal(learner.predict(seen), seen)
    assert learner._log_probability(learner._shown).min() > np.log(0.8)
    taken = learner._recent[0]
    assert (
        np.mean([gym.spaces.flatten(space, each) for each in taken["actions"]] == taken["observations"]) > 0.9
    )


def test_a_reward_is_not_carried_to_spaces_that_count_otherwise():
    env, other = (Echo(gym.spaces.Discrete(3, start=start)) for start in (1, 0))
    learner = VAIL(env, record(env, lambda seen: seen, 1), ppo=QUICK)
    with one_line_error("learnt for observations in"):
        learner.train_new(other, 16)
    other.observation_space = env.observation_space
    with one_line_error("learnt for actions in"):
        learner.train_new(other, 16)


def test_vairl_is_at_its_budget_after_a_short_run():
    learner = VAIRL("Pendulum-v1", record(gym.make("Pendulum-v1"), lambda _: [0.0], 2), 0.2, ppo=QUICK)
    assert learner.learn(15 * 256, progress=False)["rate"].tail(4).mean() == pytest.approx(0.2, rel=0.15)


def test_a_learner_saved_with_another_step_for_beta_and_no_absorbing_state_is_restored(tmp_path):
    old, new = (VAIL(PointMaze(), shown(), ppo=QUICK) for _ in range(2))
    old._play_against(ib.VDB(4, hidden=(64, 64), gradient_penalty=0.1))
    old.save(tmp_path)
    new.restore(tmp_path)
    assert_same_state(new.discriminator, snapshot(old.discriminator))
    assert new._reward(shown()).equal(old._reward(shown()))
    VAIRL(PointMaze(), shown(), ppo=QUICK, absorbing=False).save(tmp_path)
    new = VAIRL(PointMaze(), shown(), ppo=QUICK)
    new.restore(tmp_path)
    new.learn(16, progress=False)
    assert not new.discriminator.absorbing


def test_singular_names_and_arrays_by_episode_are_read(tmp_path):
    steps, names = shown(), ("observations", "actions", "next_observations")
    np.savez(tmp_path / "steps.npz", **{name[:-1]: steps[name].reshape(2, 100, 2) for name in names})
    read = VAIRL(PointMaze(), tmp_path / "steps.npz")._shown
    for name in names:
        np.testing.assert_array_equal(read[name], steps[name])


def test_unclipped_actions_are_cloned_as_they_are_and_judged_clipped():
    steps = record(PointMaze(), lambda _: np.array([3.0, -0.5]), 1)
    with one_line_error("give unclipped=True"):
        VAIL(PointMaze(), steps)
    learner = VAIL(PointMaze(), steps, unclipped=True)
    learner.clone(200, progress=False)
    mean = learner.ppo.policy.get_distribution(torch.tensor(steps["observations"])).mode().mean(0)
    assert mean.tolist() == pytest.approx([3, -0.5], abs=0.1)
    assert (learner._drawn(learner._shown)[:, 2:4] == [1, -0.5]).all()


def test_a_standardised_policy_is_the_same_in_any_unit_and_keeps_its_unit_when_saved(tmp_path):
    def learner(unit, steps):
        env = gym.wrappers.TransformObservation(PointMaze(), None, gym.spaces.Box(-1e4, 1e4, (2,)))
        return VAIL(env, {**steps, "observations": unit * steps["observations"]}, standardize=True)

    steps, unit, place = shown(), np.array([1e3, 1e-2]), np.array([0.3, -0.6])
    plain, scaled = (learner(each, steps) for each in (1, unit))
    np.testing.assert_allclose(scaled.predict(unit * place), plain.predict(place), rtol=1e-3)
    scaled.save(tmp_path)
    plain.restore(tmp_path)
    np.testing.assert_array_equal(plain.predict(unit * place), scaled.predict(unit * place))


def test_a_cloning_term_draws_the_policy_to_the_expert_for_that_call_alone():
    steps = record(PointMaze(), lambda _: np.array([0.8, -0.8]), 1)
    errors = []
    for cloning in (0.0, 100.0):
        learner = VAIL(PointMaze(), steps, updates=1, ppo={**QUICK, "n_epochs": 20})
        learner.learn(64, cloning=cloning, progress=False)
        errors.append(learner._cloning()().item())
    assert errors[1] < 0.1 * errors[0]
    assert not learner.ppo.policy.optimizer._optimizer_step_pre_hooks


@pytest.mark.covers("imitation.VAIL:absorbing", "imitation.VAIRL:absorbing")
@pytest.mark.parametrize("kind", [VAIL, VAIRL])
def test_by_default_a_constant_reward_pays_nothing_for_lasting(kind):
    steps, rewards = record(gym.make("CartPole-v1"), lambda _: 0, 3), []
    for options in ({}, {"absorbing": False}):
        learner = kind("CartPole-v1", steps, **options)
        for name, parameter in learner.discriminator.model.head.named_parameters():
            parameter.detach().fill_(name.endswith("bias"))
        rewards.append(learner._reward(steps))
    assert rewards[0].abs().max() < 1e-6
    assert rewards[1].min() >= 1


@pytest.mark.parametrize("kind", [VAIL, VAIRL])
@pytest.mark.parametrize("expert_ends", [False, True])
def test_lasting_pays_only_if_the_expert_lasts(expert_ends, kind):
    env = gym.make("CartPole-v1", max_episode_steps=100)
    steps = record(env, lambda state: int((state[2] + state[3] > 0) != expert_ends), 5)
    assert steps["terminated"].sum() == 5 * expert_ends
    learner = kind("CartPole-v1", steps, ppo={**QUICK, "n_steps": 32, "batch_size": 512})
    learner.learn(2500, progress=False)
    assert (learner._reward(learner._recent[-1]).mean() < 0) == expert_ends


@pytest.mark.parametrize("kind", [VAIL, VAIRL])
def test_the_experts_endings_are_asked_for_only_where_episodes_end(kind):
    def without_endings(steps):
        return {name: values for name, values in steps.items() if name != "terminated"}

    options = {"ppo": {**QUICK, "n_steps": 112, "gamma": 1.0}, "updates": 1}
    kind(PointMaze(), without_endings(shown()), **options).learn(112, progress=False)
    env = gym.make("CartPole-v1")
    with one_line_error("lack `terminated`"):
        kind(env, without_endings(record(env, lambda _: 0, 1)), **options).learn(112, progress=False)


def test_what_a_learner_cannot_use_is_named():
    steps = shown()
    with one_line_error("cloning needs the demonstrated actions"):
        VAIL(PointMaze(), steps, state_only=True).clone()
    with one_line_error("for continuous actions"):
        VAIL("CartPole-v1", steps, unclipped=True)
    with one_line_error("features_extractor_class"):
        VAIL(PointMaze(), steps, standardize=True, ppo={"policy_kwargs": {"features_extractor_class": dict}})
