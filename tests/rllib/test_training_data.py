"""What happened is what is trained on."""

import math
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from external_env import ExternalEnvWarning, InvalidObservation, InvalidReward, UnknownEpisode
from external_env._inference.action_scale import ActionScale
from external_env._spaces.layout import Layout
from external_env.rllib import recipe
from external_env.testing._rig import Rig, sampled_steps
from mock_envs import MockEnv
from serving_adapters import PartOffPolicyServing, SimpleServing
from tests.games import Aim
from tests.helpers import Script, all_steps, creator, passive_env, play, transitions


def test_refilled_buffers_are_copied(make_rig):
    observation, action, info = np.zeros(1, np.float32), np.zeros((), np.int64), {"t": [0]}

    def loop(env):
        episode = env.start_episode()
        for t in range(4):
            observation[0] = action[()] = info["t"][0] = t
            env.log_action(episode, observation, action)
            env.log_returns(episode, 0, info)
        observation[0] = 4
        env.end_episode(episode, observation)
        observation[0] = -1

    steps = all_steps(make_rig(Script(loop)))
    assert transitions(steps) == [(t, 0, t + 1) for t in range(4)]
    assert [(step.action, step.info) for step in steps] == [(t, {"t": [t]}) for t in range(4)]
    assert info == {"t": [3]}


def test_the_caller_may_write_into_its_action(make_rig):
    served = []

    def loop(env):
        episode = env.start_episode()
        action = env.get_action(episode, [0])
        served.append(action.copy())
        action[:] = 99
        env.end_episode(episode, [1])

    (step,) = all_steps(make_rig(Script(loop, spaces.Box(-np.inf, np.inf, (2,)))))
    np.testing.assert_array_equal([step.action], served)


def test_rewards_add_up_and_infos_merge_within_their_own_step(make_rig):
    returns = [
        [(1, None)],
        [(2, {"a": 1, "b": 1}), (np.float32(0.5), {"b": 2})],
        [(np.array(3), "")],
        [],
        [(True, {"last": True})],
    ]

    def loop(env):
        episode = env.start_episode()
        for t, calls in enumerate(returns):
            env.get_action(episode, [t])
            for reward, info in calls:
                env.log_returns(episode, reward, info)
        env.end_episode(episode, [5])

    steps = all_steps(make_rig(Script(loop), fragment_length=2))
    assert [step.reward for step in steps] == [1, 2.5, 3, 0, 1]
    assert [step.info for step in steps] == [{}, {"a": 1, "b": 2}, {}, {}, {"last": True}]


def test_truncation_and_termination_are_told_apart(make_rig):
    def loop(env):
        play(env, [1, 1], truncated=True)
        play(env, [1, 1])

    flags = [(step.terminated, step.truncated) for step in all_steps(make_rig(Script(loop)))]
    assert flags == [(False, False), (False, True), (False, False), (True, False)]


def test_episodes_without_an_action_leave_nothing(make_rig):
    def loop(env):
        env.end_episode(env.start_episode(), [7])
        episode = env.start_episode()
        env.log_returns(episode, 100)
        env.end_episode(episode, [8])
        episode = env.start_episode()
        env.log_returns(episode, 100)
        env.get_action(episode, [0])
        env.end_episode(episode, [1])

    with pytest.warns(ExternalEnvWarning, match="belongs to no step"):
        assert transitions(all_steps(make_rig(Script(loop)))) == [(0, 0, 1)]


def test_only_the_episode_with_training_off_is_left_out(make_rig):
    info = {"site": "north"}

    def loop(env):
        for first, training in (0, False), (10, True), (20, True):
            episode = env.start_episode(training_enabled=training)
            env.get_action(episode, [first])
            env.log_returns(episode, 1, info)
            env.end_episode(episode, [first + 1])

    assert transitions(all_steps(make_rig(Script(loop)))) == [(10, 1, 11), (20, 1, 21)]
    assert info == {"site": "north"}


def test_a_refused_call_changes_nothing(make_rig):
    def loop(env):
        episode = env.start_episode()
        env.get_action(episode, [0])
        env.log_returns(episode, 1)
        with pytest.raises(InvalidReward):
            env.log_returns(episode, math.nan, {"lost": True})
        with pytest.raises(InvalidObservation):
            env.get_action(episode, [1, 2])
        with pytest.raises(UnknownEpisode):
            env.get_actions({episode: [99], "nobody": [99]})
        env.log_returns(episode, 2)
        env.end_episode(episode, [1])

    steps = all_steps(make_rig(Script(loop)))
    assert (transitions(steps), steps[0].info) == ([(0, 3, 1)], {})


def test_an_id_used_again_is_a_new_episode_to_rllib(make_rig):
    def loop(env):
        for _ in range(3):
            play(env, [1], episode_id=("line_", 3))

    assert len({step.episode for step in all_steps(make_rig(Script(loop)))}) == 3


def test_episodes_stay_apart_though_the_loop_reseeds_the_global_generator(make_rig):
    def loop(env):
        for _ in range(3):
            random.seed(0)
            play(env, [1])

    assert len({step.episode for step in all_steps(make_rig(Script(loop)))}) == 3


def test_a_logged_action_is_stored_with_its_own_log_probability(make_rig):
    def loop(env):
        episode = env.start_episode()
        env.log_action(episode, [0], 0, action_logp=math.log(0.5))
        env.log_action(episode, [0], 1)
        env.get_action(episode, [0])
        env.end_episode(episode, [0])

    # On this observation the policy takes action 1 with probability 0.99.
    steps = all_steps(make_rig(Script(loop, spaces.Discrete(2)), policy="scripted"))
    assert [(step.action, step.logged) for step in steps] == [(0, True), (1, True), (1, False)]
    assert [step.action_logp for step in steps] == pytest.approx(np.log([0.01, 0.99, 0.99]), 1e-4)
    behavior = [step.behavior_logp for step in steps]
    assert behavior == pytest.approx([math.log(0.5), None, math.log(0.99)], abs=1e-5)


def test_an_action_that_does_not_exist_has_probability_zero(make_rig):
    env = passive_env()
    with pytest.warns(ExternalEnvWarning):
        env.log_action(env.start_episode("e"), [0], 42)
    env.end_episode("e", [0])
    (step,) = make_rig(env, policy="scripted", fragment_length=1).sample()
    assert (step.action, step.action_logp) == (42, -math.inf)


def test_a_log_density_may_be_positive(make_rig):
    env = passive_env(spaces.Box(0, 0.1, (1,)))
    env.log_action(env.start_episode("e"), [0], [0.05], action_logp=2.0)
    env.end_episode("e", [0])
    assert make_rig(env, fragment_length=1).sample()[0].behavior_logp == 2.0


@pytest.mark.parametrize(("normalize", "stored"), [(True, 0.5), (False, 7.5)])
def test_logged_and_chosen_actions_share_one_scale(make_rig, normalize, stored):
    executed = []

    def loop(env):
        episode = env.start_episode()
        executed.append(env.get_action(episode, [0]))
        env.log_action(episode, [1], [7.5])
        executed.append([7.5])
        executed.append(env.get_action(episode, [2]))
        env.end_episode(episode, [3])

    rig = make_rig(
        Script(loop, spaces.Box(0, 10, (1,))),
        configure=lambda config: config.environment(normalize_actions=normalize),
    )
    actions = np.array([step.action for step in all_steps(rig)])
    assert actions[1] == stored
    np.testing.assert_allclose(5 + 5 * actions if normalize else actions, executed, atol=1e-5)


@pytest.mark.parametrize(
    ("space", "action", "stored"),
    [
        (spaces.Box(-2, 2, (1,)), [1.5], [0.75]),
        (spaces.Box(-2, 2, (1,)), [4], [2]),
        (spaces.Box(-np.inf, np.inf, (1,)), [1.5], [1.5]),
        (spaces.Box(np.float32([0, 0]), np.float32([4, np.inf])), [3, 3], [3, 3]),
        (spaces.Box(np.float32([0, 5]), np.float32([4, 5])), [3, 5], [0.5, 0]),
        (spaces.Box(3, 9, (1,), np.int32), [4], [1]),
        (spaces.Box(0, 4, (1,), np.float16), [3], [3]),
        (spaces.Discrete(3, start=-1), -1, 0),
        (spaces.MultiDiscrete([2, 2], start=[1, 5]), [2, 5], [1, 0]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
    ],
    ids=str,
)
def test_a_logged_action_is_put_on_the_policys_scale(space, action, stored):
    layout = Layout(space, "action")
    (on_scale,) = ActionScale(layout, normalize=True).to_policy(layout.batch(action))
    np.testing.assert_array_equal(on_scale, [stored])


def test_an_observation_out_of_bounds_passes_the_old_stacks_preprocessors():
    space = spaces.Dict(level=spaces.Box(0, 1, (1,)))
    env = passive_env(observation_space=space)
    with pytest.warns(ExternalEnvWarning):
        env.log_action(env.start_episode("e"), {"level": [5]}, 0)
    env.end_episode("e", {"level": [6]})

    def preprocess(config):
        config.experimental(_disable_preprocessor_api=False)

    with Rig(env, "old", fragment_length=1, configure=preprocess) as rig:
        assert transitions(rig.sample()) == [(5, 0, 6)]


def test_random_actions_replace_the_policys():
    with Rig(SimpleServing(MockEnv(1000)), "new", policy="scripted", fragment_length=200) as rig:
        steps = sampled_steps(rig.runner.sample(random_actions=True))
    assert 70 < sum(step.action for step in steps) < 130
    assert {(step.logged, step.behavior_logp) for step in steps} == {(False, None)}


def test_the_same_seed_gives_the_same_data(make_rig):
    def data(seed):
        env = PartOffPolicyServing(gym.make("Pendulum-v1"), 0.5, seed=seed)
        rig = make_rig(env, seed=seed)
        steps = rig.sample() + rig.sample()
        return [(*step.observation, *step.action, step.reward, step.logged) for step in steps]

    assert data(1) == data(1) != data(2)


def test_behavior_logp_is_a_density_on_the_envs_scale_whoever_chose(build_algo, api_stack):
    env_class = creator(lambda: SimpleServing(Aim(), seed=0))
    config = recipe("ppo", stack=api_stack).environment(env_class)
    algo = build_algo(config.training(train_batch_size=4, minibatch_size=4))
    steps = sampled_steps(algo.env_runner.sample())
    assert [s.action_logp - s.behavior_logp for s in steps] == pytest.approx([np.log(5)] * 4)
