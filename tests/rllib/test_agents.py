"""Many agents under real algorithms: metrics, callbacks, checkpoints, and the refusals."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import make_multi_agent

from external_env import ConfigurationError, ExternalMultiAgentEnv, PolicyFailed
from external_env.rllib import internals, recipe
from external_env.rllib.runners.sampling import sampling_of
from external_env.testing import Rig, check_serving_env
from mock_envs import CountingAgentsEnv, Life, MockEnv
from serving_adapters import MultiAgentServing, SimpleServing
from tests import games
from tests.helpers import NUMBER, collector_of, creator, policy_of
from tests.networks import use_connectors

pytestmark = pytest.mark.slow

LIVES = {"a": Life(), "b": Life(1, 4, num_actions=2), "c": Life(2, 3, truncated=True)}


class Game:
    def __new__(cls, context):
        return MultiAgentServing(CountingAgentsEnv(LIVES, turn_based=context["turn_based"]))


def by_name(config):
    return config.multi_agent(policies=set(LIVES), policy_mapping_fn=lambda agent, *_, **__: agent)


class Crowd(ExternalMultiAgentEnv):
    """Agents that are not known beforehand, with scaled actions, some of them logged."""

    def __init__(self, context=None):
        super().__init__(gym.spaces.Box(0, 10, (1,)), gym.spaces.Discrete(3))

    def run(self):
        episode = self.start_episode()
        for n in range(10**9):
            self.log_action(episode, {"fixed": 0}, {"fixed": [7.5]})
            actions = self.get_action(episode, {n: 1, n + 1: 2} | ({n - 1: 0} if n else {}))
            assert all(0 <= action <= 10 for action in actions.values())
            self.log_returns(episode, dict.fromkeys(actions, 1), None, {n: True})


@pytest.mark.parametrize("algo_name", ["ppo", "dqn", "appo"])
def test_agents_with_their_own_spaces_train_and_are_reported(build_algo, api_stack, algo_name):
    config = by_name(recipe(algo_name, stack=api_stack, multi_agent=True, seed=0))
    config.environment(Game, env_config={"turn_based": False})
    config.reporting(min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0)
    if algo_name == "dqn":
        config.training(num_steps_sampled_before_learning_starts=0)
    elif algo_name == "ppo":
        config.training(train_batch_size=30, minibatch_size=10, num_epochs=1)
    algo = build_algo(config)
    metrics = [algo.train() for _ in range(3)][-1]["env_runners"]
    returns = metrics["agent_episode_returns_mean" if api_stack == "new" else "policy_reward_mean"]
    assert metrics["episode_len_mean"] == 6
    assert returns.keys() == LIVES.keys()
    assert sum(returns.values()) == pytest.approx(metrics["episode_return_mean"])


def test_a_checkpoint_brings_back_every_policy(build_algo, api_stack, tmp_path):
    config = by_name(recipe("pg", stack=api_stack, multi_agent=True, seed=0))
    algo = build_algo(
        config.environment(Game, env_config={"turn_based": True}).training(train_batch_size=12)
    )
    algo.train()
    algo.save(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        np.testing.assert_equal(restored.get_weights(), algo.get_weights())
        assert restored.train()["env_runners"]["episode_len_mean"] == 6
    finally:
        restored.stop()


@pytest.mark.parametrize("is_direct", [True, False])
def test_agents_may_come_and_go_for_ever(build_algo, api_stack, is_direct, monkeypatch):
    for module in "new_stack.multi_agent_episode", "old_stack.episode":
        monkeypatch.setattr(f"external_env.rllib.runners.{module}.REMEMBERED_AGENTS", 3)
    config = recipe("ppo", stack=api_stack, multi_agent=True).environment(Crowd)
    algo = build_algo(config.training(train_batch_size=40, minibatch_size=20, num_epochs=1))
    if not is_direct:
        use_connectors(algo.env_runner)
    for _ in range(2):
        algo.train()
    (episode,) = collector_of(sampling_of(algo.env_runner).env).episodes.open.values()
    kept = episode.policy_notes if is_direct else policy_of(algo.env_runner)._live[episode]
    if is_direct and api_stack == "new":
        assert len(internals.modules_by_agent(kept.outline)) <= 4 + 3
    else:
        assert len(kept.tracks) <= 4


def test_callbacks_fire_once_for_each_episode_and_env_step(make_rig):
    heard = []

    class Listener(RLlibCallback):
        on_episode_start = lambda self, **_: heard.append("start")  # noqa: E731
        on_episode_step = lambda self, **_: heard.append("step")  # noqa: E731
        on_episode_end = lambda self, **_: heard.append("end")  # noqa: E731

    env = Game({"turn_based": True})
    make_rig(env, fragment_length=12, configure=lambda c: c.callbacks(Listener)).sample()
    assert heard == ["start", *["step"] * 6, "end"] * 2


def test_a_sampled_episode_can_be_split_for_several_learners():
    with Rig(Game({"turn_based": False}), fragment_length=6) as rig:
        (whole,) = rig.runner.sample()
    parts = whole[:2], whole[2:]
    assert [(len(part), part.is_done) for part in parts] == [(2, False), (4, True)]
    assert sum(part.agent_steps() for part in parts) == whole.agent_steps() == 10
    assert sum(part.get_return() for part in parts) == whole.get_return()


@pytest.mark.parametrize(
    "make",
    [
        games.CuesInTurns,
        games.SimultaneousCues,
        lambda: make_multi_agent(lambda _: MockEnv(5))({"num_agents": 2}),
        lambda: CountingAgentsEnv(LIVES, turn_based=True, truncate=True),
    ],
)
def test_the_adapter_conforms_with_every_kind_of_game(make):
    report = check_serving_env(lambda: MultiAgentServing(make(), seed=0))
    assert not [each.rule for each in report.results if each.status.value == "failed"]
    assert report["episodes-fill"].status.value == "passed"
    if isinstance(make, type):  # In these games, two agents must answer one cue in opposite ways.
        assert {report[r].status.value for r in ("rewards-on-time", "actions-matter")} == {"passed"}


class Careless(ExternalMultiAgentEnv):
    def __init__(self):
        super().__init__(games.BIT, {"a": NUMBER, "b": games.BIT})

    def run(self):
        while True:
            episode = self.start_episode()
            self.log_returns(episode, {"a": 1})
            self.log_action(episode, {"a": [0]}, {"a": 1})
            self.get_action(episode, {"b": 2})
            self.end_episode(episode, {"a": [1]})


def test_the_kit_names_the_agent_at_fault():
    report = check_serving_env(Careless)
    failed = {"rewards-present", "observations-in-space"}
    assert {r.rule for r in report.failures} == failed
    assert "Discrete(2)" in report["observations-in-space"].expected
    assert report["logged-actions-kept"].status.value == "passed"


def test_an_unknown_policy_is_named(make_rig):
    def configure(config):
        config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "q")

    with pytest.raises(PolicyFailed, match=r"maps agent 'copier' to 'q'.*\['p'\]"):
        make_rig(MultiAgentServing(games.CuesInTurns(), seed=0), configure=configure).sample()


@pytest.mark.parametrize(
    ("multi_agent", "make", "message"),
    [
        (False, lambda: Game({"turn_based": True}), "Use ExternalMultiAgentEnvRunner"),
        (True, lambda: SimpleServing(MockEnv(1)), "has one agent"),
    ],
)
def test_a_config_that_does_not_fit_the_agents_is_explained(build_algo, multi_agent, make, message):
    env_class = creator(make)
    with pytest.raises(ConfigurationError, match=message):
        build_algo(recipe(multi_agent=multi_agent).environment(env_class))


def test_agents_with_other_spaces_cannot_share_a_policy(build_algo, api_stack):
    config = recipe(stack=api_stack, multi_agent=True)
    with pytest.raises(ValueError, match=r"(other|different observation) spaces"):
        build_algo(config.environment(Game, env_config={"turn_based": True}))
