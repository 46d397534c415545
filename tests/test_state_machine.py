"""Any sequence of calls, legal or not, against a model that shares no code with the core.

Besides the data, it checks that untrained episodes change nothing that is learned, that one
episode never harms another, that a bad call changes nothing, and that memory stays bounded.
"""

import math
import threading
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

import external_env as ee
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.testing import Rig, strategies
from tests.helpers import LONG_WAIT_S, collector_of, policy_of, set_clock, wait_until

pytestmark = pytest.mark.slow

TIMEOUT_S = 10
# The number of an observation is unique. A mode of 2 does not exist, and makes a network fail.
OBSERVATIONS = spaces.Dict(mode=spaces.Discrete(2), number=spaces.Box(-np.inf, np.inf, (1,)))
# Few ids, so that calls often meet an open, an ended or a reused one.
ids = st.sampled_from(["a", "b_1", 0, ("c", 1)])
# The protocol carries integers of up to 64 bits. `call_wrongly` tries a longer one.
integers = st.integers(-(2**63), 2**64 - 1)
infos = st.none() | st.just("") | st.dictionaries(st.sampled_from("xy"), integers, max_size=2)
bad_values = st.sampled_from([[math.nan], [1, 2], "text", None])


@dataclass
class ModelEpisode:
    trains: bool
    last_call: float
    rows: dict = field(default_factory=dict)
    """By agent, one row for each action: [observation, action, logged, reward, info]."""
    gone: set = field(default_factory=set)


class Model:
    """The promises, as plainly as they can be put. A method that must fail returns the error."""

    def __init__(self, max_concurrent):
        self.max_concurrent = max_concurrent
        self.now = 0
        self.open = {}
        self.trained = []
        self.seen_in_training = 0

    def start(self, episode_id, trains):
        if episode_id in self.open:
            return ee.DuplicateEpisode
        if len(self.open) == self.max_concurrent:
            return ee.TooManyEpisodes
        self.open[episode_id] = ModelEpisode(trains, self.now)
        return None

    def act(self, episode_id, agent, observation, action, logged):
        episode = self.open[episode_id]
        episode.rows.setdefault(agent, []).append([observation, action, logged, 0.0, {}])
        episode.last_call = self.now
        self.seen_in_training += episode.trains

    def pay(self, episode_id, agent, reward, info, step=-1):
        episode = self.open[episode_id]
        episode.last_call = self.now
        if rows := episode.rows.get(agent):
            rows[step][3] += float(reward)
            rows[step][4].update(info or {})

    def finish(self, episode, agent, observation, ending):
        """Without an observation the agent is abandoned, and its last action makes no step."""
        rows = episode.rows.pop(agent, [])
        episode.gone.add(agent)
        following = [row[0] for row in rows[1:]] + ([] if observation is None else [observation])
        steps = [(*row, after) for row, after in zip(rows, following, strict=False)]
        if episode.trains and steps:
            self.trained.append((steps, "abandoned" if observation is None else ending))
            self.seen_in_training += observation is not None

    def end(self, episode_id, observations=None, ending="truncated"):
        episode = self.open.pop(episode_id)
        for agent in list(episode.rows):
            self.finish(episode, agent, observations and observations[agent], ending)

    def wait(self, seconds):
        self.now += seconds
        for episode_id, episode in list(self.open.items()):
            if self.now - episode.last_call >= TIMEOUT_S:
                self.end(episode_id)


def observation(number, mode=0):
    return {"mode": mode, "number": [number]}


class Calls(RuleBasedStateMachine):
    """With one agent, that agent is ``None``."""

    def __init__(self, stack, client_mode, agents):
        super().__init__()
        self.stack, self.client_mode, self.agents = stack, client_mode, agents
        self.has_many = agents != [None]
        self.rig = None
        self.numbers = iter(range(1, 10**6))

    @initialize(
        max_concurrent=st.sampled_from([None, 1, 3]),
        max_backlog=st.integers(1, 4),
        mode=st.sampled_from(["truncate_episodes", "complete_episodes"]),
        fragment_length=st.integers(1, 6),
        window=st.integers(0, 2),
        has_filter=st.booleans(),
    )
    def set_up(self, max_concurrent, max_backlog, mode, fragment_length, window, has_filter):
        self.model, self.mode, self.fragment_length = Model(max_concurrent), mode, fragment_length
        self.window = window
        self.has_filter = has_filter and self.stack == "new" and not self.has_many
        options = {"max_concurrent": max_concurrent, "max_backlog": max_backlog}
        options |= {"reward_window": window} | ({"agents": self.agents} if self.has_many else {})
        both = spaces.Discrete(4), OBSERVATIONS
        if self.client_mode:
            self.sampled = ee.PolicyServer(*both, port=0, **options)
            self.env = ee.PolicyClient(self.sampled.address, self.client_mode)
        else:
            kind = ee.ExternalMultiAgentEnv if self.has_many else ee.ExternalEnv
            self.env = self.sampled = kind(*both, episode_timeout_s=TIMEOUT_S, **options)
        set_clock(self.sampled, lambda: self.model.now)
        self.rig = Rig(
            self.sampled,
            self.stack,
            policy=PGTorchRLModule if self.stack == "new" else "random",
            batch_mode=mode,
            fragment_length=fragment_length,
            configure=self.configure,
        )
        self.batches = []
        self.trainer = threading.Thread(target=self.sample_all, daemon=True)
        self.trainer.start()

    def configure(self, config):
        config.multi_agent(count_steps_by="agent_steps")
        if self.has_filter:  # It only counts, and changes no observation.
            counter = MeanStdFilter(de_mean_to_zero=False, de_std_to_one=False, clip_by_value=1e9)
            config.env_runners(env_to_module_connector=lambda *_: [FlattenObservations(), counter])

    def sample_all(self):
        self.batches.extend(self.rig.sample_all())

    def wrap(self, by_agent):
        return by_agent if self.has_many else by_agent[None]

    def unwrap(self, value):
        return value if self.has_many else {None: value}

    def has_open(self):
        return bool(self.model.open)

    def draw_episode(self, data):
        return data.draw(st.sampled_from(list(self.model.open)))

    def present(self, episode_id):
        return [agent for agent in self.agents if agent not in self.model.open[episode_id].gone]

    def draw_numbers(self, data, episode_id):
        some = st.lists(st.sampled_from(self.present(episode_id)), min_size=1, unique=True)
        return {agent: next(self.numbers) for agent in data.draw(some)}

    def observed(self, numbers):
        return self.wrap({agent: observation(number) for agent, number in numbers.items()})

    def note_actions(self, episode_id, numbers, actions, logged):
        assert list(self.unwrap(actions)) == list(numbers)
        for agent, action in self.unwrap(actions).items():
            self.model.act(episode_id, agent, numbers[agent], action, logged)

    @rule(episode_id=ids, trains=st.sampled_from([True, True, False]))
    def start_episode(self, episode_id, trains):
        if error := self.model.start(episode_id, trains):
            with pytest.raises(error):
                self.env.start_episode(episode_id, trains)
        else:
            assert self.env.start_episode(episode_id, trains) == episode_id

    @precondition(has_open)
    @rule(data=st.data(), times=st.sampled_from([1, 1, 20]))
    def get_action(self, data, times):
        episode_id = self.draw_episode(data)
        agents = self.draw_numbers(data, episode_id)
        for _ in range(times):
            numbers = {agent: next(self.numbers) for agent in agents}
            actions = self.env.get_action(episode_id, self.observed(numbers))
            self.note_actions(episode_id, numbers, actions, logged=False)

    @precondition(has_open)
    @rule(data=st.data())
    def get_actions(self, data):
        chosen = data.draw(
            st.lists(st.sampled_from(list(self.model.open)), min_size=1, unique=True)
        )
        numbers = {episode_id: self.draw_numbers(data, episode_id) for episode_id in chosen}
        actions = self.env.get_actions({e: self.observed(own) for e, own in numbers.items()})
        assert list(actions) == chosen
        for episode_id in chosen:
            self.note_actions(episode_id, numbers[episode_id], actions[episode_id], logged=False)

    @precondition(has_open)
    @rule(data=st.data(), action=st.integers(0, 3))
    def log_action(self, data, action):
        episode_id = self.draw_episode(data)
        numbers = self.draw_numbers(data, episode_id)
        actions = self.wrap(dict.fromkeys(numbers, action))
        self.env.log_action(episode_id, self.observed(numbers), actions)
        self.note_actions(episode_id, numbers, actions, logged=True)

    @precondition(has_open)
    @rule(data=st.data(), reward=strategies.rewards(), info=infos)
    def log_returns(self, data, reward, info):
        episode_id = self.draw_episode(data)
        agent = data.draw(st.sampled_from(self.present(episode_id)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ee.ExternalEnvWarning)
            self.env.log_returns(episode_id, self.wrap({agent: reward}), self.wrap({agent: info}))
        self.model.pay(episode_id, agent, reward, info)

    @precondition(has_open)
    @rule(data=st.data(), reward=strategies.rewards(), info=infos, delay=st.integers(0, 3))
    def log_a_late_reward(self, data, reward, info, delay):
        episode_id = self.draw_episode(data)
        agent = data.draw(st.sampled_from(self.present(episode_id)))
        step = len(self.model.open[episode_id].rows.get(agent, ())) - 1 - delay
        arguments = episode_id, self.wrap({agent: reward}), self.wrap({agent: info})
        if step < 0 or delay > self.window:
            with pytest.raises(ee.InvalidReward if step < 0 else ee.StepGone):
                self.env.log_returns(*arguments, step=step)
        else:
            self.env.log_returns(*arguments, step=step)
            self.model.pay(episode_id, agent, reward, info, step)

    @precondition(lambda self: self.has_open() and self.has_many)
    @rule(data=st.data(), ending=st.sampled_from(["terminated", "truncated"]))
    def one_agent_leaves(self, data, ending):
        episode_id, agent, last = self.draw_episode(data), self.agents[0], next(self.numbers)
        episode = self.model.open[episode_id]
        if agent not in episode.gone:
            flag = "truncated_dict" if ending == "truncated" else "multiagent_done_dict"
            self.env.log_returns(episode_id, {}, **{flag: {agent: True}})
            assert self.env.get_action(episode_id, self.observed({agent: last})) == {}
            self.model.finish(episode, agent, last, ending)
            episode.last_call = self.model.now

    @precondition(has_open)
    @rule(data=st.data(), ending=st.sampled_from(["terminated", "truncated"]))
    def end_episode(self, data, ending):
        episode_id = self.draw_episode(data)
        numbers = {agent: next(self.numbers) for agent in self.present(episode_id)}
        self.env.end_episode(episode_id, self.observed(numbers), truncated=ending == "truncated")
        self.model.end(episode_id, numbers, ending)

    # A client sends a reward with the next call, so a server's clock sees other times.
    @precondition(lambda self: self.has_open() and not self.client_mode)
    @rule(seconds=st.sampled_from([1, 5]))
    def time_passes(self, seconds):
        self.model.wait(seconds)

    # A filter would count the observation, which the model does not.
    @precondition(lambda self: self.has_open() and not (self.client_mode or self.has_filter))
    @rule(data=st.data())
    def the_caller_gives_up_during_the_forward_pass(self, data):
        """The policy does choose, but its action is never received, and so is not trained on."""
        episode_id, collector = self.draw_episode(data), collector_of(self.env)
        wait_until(lambda: collector.is_sampled and not collector._busy_thread)
        policy = policy_of(self.rig.runner)

        def time_out_first(observations):
            del policy.compute_actions
            collector.time_out(collector._queue[0])
            return policy.compute_actions(observations)

        policy.compute_actions = time_out_first
        with pytest.raises(ee.ActionTimeout):
            self.env.get_action(episode_id, self.observed(self.draw_numbers(data, episode_id)))
        self.model.open[episode_id].last_call = self.model.now

    @precondition(lambda self: self.has_open() and self.stack == "new" and not self.client_mode)
    @rule(data=st.data())
    def the_policy_fails_for_one_episode(self, data):
        episode_id = self.draw_episode(data)
        unknown = self.wrap({self.present(episode_id)[-1]: observation(0, mode=2)})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ee.ExternalEnvWarning)
            with pytest.raises(ee.PolicyFailed):
                self.env.get_action(episode_id, unknown)
        self.model.open[episode_id].last_call = self.model.now

    @precondition(has_open)
    @rule(data=st.data(), stranger=ids, bad=bad_values)
    def call_wrongly(self, data, stranger, bad):
        env, known = self.env, self.draw_episode(data)
        stranger = "never used" if stranger in self.model.open else stranger

        def own(value):
            return self.wrap({self.agents[-1]: value})

        good, malformed = own(observation(0)), own({"mode": 0, "number": bad})
        calls = [
            (ee.UnknownEpisode, lambda: env.get_action(stranger, good)),
            (ee.UnknownEpisode, lambda: env.get_actions({known: good, stranger: good})),
            (ee.UnknownEpisode, lambda: env.log_action(stranger, good, own(0))),
            (ee.UnknownEpisode, lambda: env.log_returns(stranger, own(1))),
            (ee.UnknownEpisode, lambda: env.end_episode(stranger, good)),
            (ee.InvalidObservation, lambda: env.get_action(known, malformed)),
            (ee.InvalidObservation, lambda: env.get_actions({known: malformed})),
            (ee.InvalidObservation, lambda: env.log_action(known, malformed, own(0))),
            (ee.InvalidObservation, lambda: env.end_episode(known, malformed)),
            (ee.InvalidAction, lambda: env.log_action(known, good, own(bad))),
            (ee.InvalidAction, lambda: env.log_action(known, good, own(0), action_logp=own(1))),
            (ee.InvalidReward, lambda: env.log_returns(known, own(bad), own({"x": "lost"}))),
            (ee.InvalidInfo, lambda: env.log_returns(known, own(1), own(["not a dict"]))),
        ]
        if self.client_mode:
            with pytest.raises(ee.InvalidInfo, match="info holds a number of more than 64 bits"):
                env.log_returns(known, own(1), own({"x": 2**64}))
        for error, call in calls:
            with pytest.raises(error) as raised:
                call()
            assert raised.value.episode_id == (stranger if error is ee.UnknownEpisode else known)

    @invariant()
    def an_episode_holds_few_steps_however_long_it_is(self):
        """Only whole episodes must be kept until their end."""
        collector = collector_of(self.sampled)
        most = self.fragment_length + len(self.agents) * 3 + self.window + 2

        def is_bounded():
            with collector.lock:
                return all(
                    len(trajectory.rows) <= most
                    for episode in collector.episodes.open.values()
                    if self.mode == "truncate_episodes" or not episode.training_enabled
                    for trajectory in episode.trajectories.values()
                )

        wait_until(is_bounded)

    def teardown(self):
        if self.rig is None:
            return
        self.env.close()
        self.sampled.close()
        self.trainer.join(LONG_WAIT_S)
        self.rig.runner.stop()
        for episode_id in list(self.model.open):
            self.model.end(episode_id)
        self.check_sizes()
        self.check_steps()
        for table in collector_of(self.sampled).buffer._tables.values():
            assert len(table._free) == table.capacity
        if self.has_filter and self.model.seen_in_training:
            seen = self.rig.runner._env_to_module[MeanStdFilter][0]._filters[None]
            assert seen.running_stats.n == self.model.seen_in_training

    def check_sizes(self):
        for batch in self.batches[:-1]:
            if self.mode == "truncate_episodes":
                assert len(batch) == self.fragment_length
            else:
                assert len(batch) >= self.fragment_length

    def check_steps(self):
        def number(value):
            return value["number"][0] if isinstance(value, dict) else value[-1]

        trajectories = {}
        for step in (step for batch in self.batches for step in batch):
            trajectories.setdefault((step.episode, step.agent), []).append(step)
        arrived = sorted(trajectories.values(), key=lambda steps: number(steps[0].observation))
        expected = sorted(self.model.trained, key=lambda trajectory: trajectory[0][0][0])
        assert [
            [(number(s.observation), s.action, s.logged, s.reward, s.info,
              number(s.next_observation)) for s in steps]
            for steps in arrived
        ] == [rows for rows, _ in expected]  # fmt: skip
        for (*earlier, last), (_, ending) in zip(arrived, expected, strict=True):
            assert not any(step.terminated or step.truncated for step in earlier)
            assert last.terminated == (ending == "terminated")
            # In fragments, the last step may have left before anyone knew that it was the last.
            if ending != "abandoned" or self.mode == "complete_episodes":
                assert last.truncated == (ending != "terminated")


# It is RLlib, on the trainer's thread, that draws from the random module.
@pytest.mark.filterwarnings("ignore:Do not use the `random` module")
@pytest.mark.parametrize("agents", [[None], ["x", "y"]], ids=["one agent", "two agents"])
@pytest.mark.parametrize(
    ("stack", "client_mode"), [("new", None), ("old", None), ("new", "remote"), ("new", "local")]
)
def test_the_calls_agree_with_the_model(stack, client_mode, agents):
    run_state_machine_as_test(lambda: Calls(stack, client_mode, agents))
