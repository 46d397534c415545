"""Random legal calls against a ledger, with batches and recordings taken at random moments."""

import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env._core import buffer
from external_env._core.batching import BatchSize, Unit
from external_env._core.records import NO_VERSION, Ending
from external_env.env import state_of
from tests.core.sampling import Echo, ListRecorder, Step, attach, steps_of, steps_of_fragment
from tests.helpers import NUMBER, collector_of, set_clock

EVERYTHING = BatchSize(10**6, Unit.STEPS)


@dataclass
class Episode:
    trains: bool
    steps: dict = field(default_factory=lambda: defaultdict(list))
    finished: set = field(default_factory=set)
    env_step: int = -1
    in_env_step: set | None = None

    def complete(self, agent, observation, ending=None):
        if steps := self.steps[agent]:
            steps[-1] = steps[-1]._replace(next_observation=observation, ending=ending)

    def abandon(self, agent):
        del self.steps[agent][-1:]
        self.finished.add(agent)


class Listener(Echo):
    """Rebuilds each trajectory's rewards and infos from the events that it is told of."""

    def __init__(self):
        super().__init__(is_stateful=True)
        self.seen, self.env_steps = defaultdict(dict), Counter()

    def commit(self, events, ended):
        for event in events:
            own = self.seen[event.trajectory.episode.id, event.trajectory.agent]
            self.env_steps[event.trajectory.episode.id] += event.completes_env_step
            if event.completes_step:
                own[event.t - 1] = event.reward, event.info, event.observation[0].item()
            elif event.t == 0:
                assert (event.reward, event.info) == (0, {})
            for t, reward, info in event.amended:
                if t in own:
                    own[t] = reward, info, own[t][2]


class Run:
    """Makes the calls on one thread, and notes in the ledger what should come of each."""

    def __init__(self, seed, agents, policy):
        self.random, self.agents, self.has_many = random.Random(seed), agents, agents != [None]
        self.window, self.lookback = seed % 3, seed // 3 % 3
        kind = ee.ExternalMultiAgentEnv if self.has_many else ee.ExternalEnv
        self.env = kind(spaces.Discrete(10**6), NUMBER, reward_window=self.window)
        self.collector = collector_of(self.env)
        self.recorder = ListRecorder(self.env, 10**6) if seed % 2 else None
        set_clock(self.env, lambda: 0 if self.collector.backlog else 1)  # Time is up once idle.
        self.sampler = attach(self.env, policy, self.lookback, counts_agent_steps=True)
        self.numbers, self.ledger, self.open, self.parts = itertools.count(1), {}, [], []

    def play(self):
        moves = [self.log] * 4 + [self.ask] * 4 + [self.pay] * 6 + [self.take, self.end]
        for _ in range(150):
            if not self.open or self.random.random() < 0.07:
                self.start()
            self.random.choice(moves)(self.random.choice(self.open))
        while self.open:
            self.end(self.open[0])
        self.serve()
        self.parts += self.sampler.take(EVERYTHING)
        self.env.close()
        return self

    def wrap(self, by_agent):
        return by_agent if self.has_many else by_agent[None]

    def serve(self):
        if self.collector.backlog:
            self.sampler.gather(EVERYTHING, 0.5)

    def playing(self, episode_id):
        return [agent for agent in self.agents if agent not in self.ledger[episode_id].finished]

    def some_of(self, agents):
        return self.random.sample(agents, self.random.randint(1, len(agents)))

    def start(self):
        episode_id, trains = next(self.numbers), self.random.random() < 0.8
        self.ledger[self.env.start_episode(episode_id, trains)] = Episode(trains)
        self.open.append(episode_id)

    def act(self, episode_id, logp, version):
        """Returns new observations, each of which is also the action that follows it."""
        episode = self.ledger[episode_id]
        seen = {agent: next(self.numbers) for agent in self.some_of(self.playing(episode_id))}
        if episode.in_env_step is None or episode.in_env_step & seen.keys():
            episode.env_step, episode.in_env_step = episode.env_step + 1, set()
        episode.in_env_step |= seen.keys()
        env_step = episode.env_step if self.has_many else None
        for agent, n in seen.items():
            episode.complete(agent, n)
            steps = episode.steps[agent]
            steps.append(Step(agent, len(steps), n, n, logp, version, 0, {}, None, None, env_step))
        return seen

    def observations(self, numbers):
        return self.wrap({agent: [n] for agent, n in numbers.items()})

    def log(self, episode_id):
        seen = self.act(episode_id, -2.0, NO_VERSION)
        logps = self.wrap(dict.fromkeys(seen, -2.0))
        self.env.log_action(episode_id, self.observations(seen), self.wrap(seen), action_logp=logps)

    def ask(self, _):
        seen = {each: self.act(each, -0.5, 0) for each in self.some_of(self.open)}
        calls = state_of(self.env).calls
        call = calls.observed_in_many(list(seen), list(map(self.observations, seen.values())))
        self.collector.submit(call)
        self.serve()
        assert calls.actions(call) == {each: self.wrap(own) for each, own in seen.items()}

    def pay(self, episode_id):
        episode = self.ledger[episode_id]
        agent, reward = self.random.choice(self.playing(episode_id)), float(next(self.numbers))
        if not (steps := episode.steps[agent]):
            return
        step = self.random.choice([None, None, *range(len(steps))[-1 - self.window :]])
        info = self.random.choice([{}, {"x": reward}, {"y": reward}])
        self.env.log_returns(
            episode_id, self.wrap({agent: reward}), self.wrap({agent: info}), step=step
        )
        old = steps[-1 if step is None else step]
        steps[old.t] = old._replace(reward=old.reward + reward, info=old.info | info)
        if step is None:
            episode.in_env_step = None
        if len(self.playing(episode_id)) > 1 and self.random.random() < 0.1:
            self.leave(episode_id, agent)

    def leave(self, episode_id, agent):
        episode, ending = self.ledger[episode_id], self.random.choice(list(Ending))
        flags = "truncated_dict" if ending is Ending.TRUNCATED else "multiagent_done_dict"
        self.env.log_returns(episode_id, {}, **{flags: {agent: True}})
        episode.complete(agent, last := next(self.numbers), ending)
        episode.finished.add(agent)
        episode.in_env_step = None
        call = state_of(self.env).calls.observed("get_action", episode_id, {agent: [last]})
        self.collector.submit(call)
        assert call.is_done

    def end(self, episode_id):
        episode, ending = self.ledger[episode_id], self.random.choice([*Ending, None])
        self.open.remove(episode_id)
        last = {agent: next(self.numbers) for agent in self.playing(episode_id)}
        if ending is None:
            self.collector.abandon(episode_id, "was left")
        else:
            truncated = ending is Ending.TRUNCATED
            self.env.end_episode(episode_id, self.observations(last), truncated=truncated)
        for agent, n in last.items():
            episode.complete(agent, n, ending) if ending else episode.abandon(agent)

    def take(self, _):
        untaken, amount = self.collector.count_untaken(), self.random.randint(1, 12)
        self.serve()
        parts = self.sampler.take(BatchSize(amount, Unit.STEPS))
        sizes = [each.stop - each.start for part in parts for each in part.fragments]
        assert sum(sizes) == min(amount, untaken)
        self.parts += parts
        if self.random.random() < 0.5:
            self.collector.flush_recorder()

    def expected(self, *, only_trained):
        return {
            (episode_id, agent): steps
            for episode_id, episode in self.ledger.items()
            for agent, steps in episode.steps.items()
            if steps and (episode.trains or not only_trained)
        }


def assert_same_steps(fragments, expected):
    found = defaultdict(list)
    for each in fragments:
        found[each.trajectory.episode.id, each.trajectory.agent] += steps_of_fragment(each)
    assert found.keys() == expected.keys()
    for key, steps in found.items():
        if expected[key][-1].ending is None:  # It was abandoned, perhaps after its last batch.
            assert steps[-1].ending in (None, Ending.TRUNCATED)
            steps[-1] = steps[-1]._replace(ending=None)
        assert steps == expected[key]


@pytest.fixture(params=[[None], ["a", "b", 7]], ids=["one agent", "three agents"])
def runs(request):
    return lambda policy: (Run(seed, request.param, policy).play() for seed in range(9))


def test_every_step_of_a_training_episode_is_in_one_batch(runs):
    for run in runs(Echo()):
        expected = run.expected(only_trained=True)
        assert_same_steps([each for part in run.parts for each in part.fragments], expected)
        assert run.collector.batcher.num_taken == sum(map(len, expected.values()))
        assert run.collector.batcher.num_discarded == run.collector.count_untaken() == 0


def test_a_fragment_begins_with_the_steps_before_it(runs):
    for run in runs(Echo()):
        for each in (each for part in run.parts for each in part.fragments):
            steps = run.ledger[each.trajectory.episode.id].steps[each.trajectory.agent]
            begin = max(0, each.start - run.lookback)
            rows = slice(each.offset, each.offset + each.size)
            assert each.columns[buffer.ACTION, 0][rows].tolist() == [
                step.action for step in steps[begin : each.stop]
            ]
            infos = {s.t: s.info for s in steps[max(0, begin - 1) : each.stop] if s.info}
            assert each.infos == infos


def test_an_episode_is_summed_up_once_whether_it_trains_or_not(runs):
    for run in runs(Echo()):
        totals = {True: {}, False: {}}
        for episode_id, episode in run.ledger.items():
            if steps := [step for own in episode.steps.values() for step in own]:
                totals[episode.trains][episode_id] = sum(step.reward for step in steps)
        ended = [part.episode for part in run.parts if part.is_last]
        assert sorted((each.id, each.total_reward) for each in ended) == [*totals[True].items()]
        count, results = run.sampler.take_untrained()
        assert count == len(results)
        assert sorted(total for _, total in results) == sorted(totals[False].values())
        for episode in ended:
            parts = [part for part in run.parts if part.episode is episode]
            if not any(each.is_abandoned for each in episode.trajectories.values()):
                env_steps = {
                    s.env_step if run.has_many else s.t for p in parts for s in steps_of(p)
                }
                assert episode.length == sum(part.length for part in parts) == len(env_steps)


def test_the_recorder_gets_every_step_with_its_place_and_time(runs):
    started = time.time()
    for run in filter(lambda run: run.recorder, runs(Echo())):
        fragments = run.recorder.fragments
        assert_same_steps(fragments, run.expected(only_trained=False))
        keys = (buffer.ACTION, 0), buffer.ORDER, buffer.TIME
        _, order, times = np.transpose(
            sorted(
                [each.columns[key][row] for key in keys]
                for each in fragments
                for row in range(each.offset, each.offset + each.size)
            )
        )
        assert (order[0] >= 0, set(np.sign(np.diff(order)))) == (True, {1})
        assert started <= times.min() <= times.max() <= time.time()


def test_no_row_stays_once_everything_has_been_taken(runs):
    for run in runs(Echo()):
        (table,) = run.collector.buffer._tables.values()
        assert sorted(table._free) == list(range(table.capacity))
        assert run.collector.buffer.num_unrecorded == 0


@pytest.mark.parametrize("agents", [[None], ["a", "b", 7]])
def test_a_stateful_policy_hears_of_every_step_and_of_late_rewards(agents):
    for seed in range(9):
        run = Run(seed, agents, policy := Listener()).play()
        assert {key: list(own.values()) for key, own in policy.seen.items() if own} == {
            key: [(step.reward, step.info, step.next_observation) for step in steps]
            for key, steps in run.expected(only_trained=False).items()
        }
        for episode in (part.episode for part in run.parts if part.is_last):
            if not any(each.is_abandoned for each in episode.trajectories.values()):
                assert policy.env_steps[episode.id] == episode.length
