"""What a stateless policy may ask of the core: merged agents, and whole episodes."""

import pytest
from gymnasium.spaces import Discrete

import external_env as ee
from external_env._core.batching import BatchSize, Unit
from external_env._core.policy import choose_by_group
from external_env._core.records import PolicyOutput
from tests.core.sampling import ONE_EPISODE, Echo, attach, log_episode, steps_of, steps_of_fragment
from tests.helpers import LONG_WAIT_S, NUMBER, passive_env


class ByFirstLetter(Echo):
    merges_agents = True

    def group_of(self, trajectory):
        return trajectory.agent[0]

    def compute_actions(self, observations):
        self.entries = [[own.agent for own in each.trajectories] for each in observations]
        return super().compute_actions(observations)


def test_neighbours_of_one_group_share_an_entry_and_each_gets_its_own_action(in_thread):
    env, policy = ee.ExternalMultiAgentEnv(Discrete(9), NUMBER), ByFirstLetter()
    sampling = in_thread(attach(env, policy).sample, ONE_EPISODE)
    numbers = {"a1": 3, "a2": 1, "b1": 4, "a3": 2}
    seen, episode = {agent: [number] for agent, number in numbers.items()}, env.start_episode()
    assert env.get_action(episode, seen) == numbers
    env.end_episode(episode, seen)
    (part,) = sampling.result(LONG_WAIT_S)
    assert policy.entries == [["a1", "a2"], ["b1"], ["a3"]]
    assert {step.agent: step.action for step in steps_of(part)} == numbers
    assert part.length == 1


class OnePassForEachLetter(ByFirstLetter):
    def compute_actions(self, observations):
        self.passes = []
        return choose_by_group(
            observations, lambda e: self.group_of(e.trajectories[0]), self.choose
        )

    def choose(self, letter, values, trajectories):
        self.passes.append((letter, [each.agent for each in trajectories]))
        return PolicyOutput([values[0][:, 0].astype(int)], version=0)


def test_a_group_gets_one_forward_pass_wherever_its_entries_stand(in_thread):
    env, policy = ee.ExternalMultiAgentEnv(Discrete(9), NUMBER), OnePassForEachLetter()
    sampling = in_thread(attach(env, policy).sample, ONE_EPISODE)
    numbers = {"a1": 3, "a2": 1, "b1": 4, "a3": 2}
    seen, episode = {agent: [number] for agent, number in numbers.items()}, env.start_episode()
    assert env.get_action(episode, seen) == numbers
    assert policy.passes == [("a", ["a1", "a2", "a3"]), ("b", ["b1"])]
    assert env.get_action(episode, {"b1": [7]}) == {"b1": 7}
    env.end_episode(episode, seen)
    sampling.result(LONG_WAIT_S)


class Remembering(Echo):
    needs_whole_episodes = True

    def commit(self, events, ended):
        if ended:
            self.heard = [step.observation for step in steps_of_fragment(events[0].all_steps)]
            raise KeyError("from a callback")


def test_a_whole_episode_has_the_steps_that_have_left_and_an_error_loses_none():
    env, policy = passive_env(), Remembering()
    sampler, two_steps = attach(env, policy), BatchSize(2, Unit.STEPS)
    log_episode(env, "e", 4)
    (first,) = sampler.sample(two_steps)
    with pytest.raises(KeyError, match="from a callback"):
        sampler.sample(two_steps)
    (second,) = sampler.sample(two_steps)
    assert policy.heard == [0, 1, 2, 3]
    assert [step.t for part in (first, second) for step in steps_of(part)] == [0, 1, 2, 3]
