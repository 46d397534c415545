"""Samples an env with no RLlib behind it, and reads the fragments as steps."""

import textwrap
from typing import NamedTuple

import numpy as np
import pytest

import external_env as ee
from external_env._core import buffer
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.policy import BasePolicy
from external_env._core.records import PolicyOutput
from external_env._core.sampler import Sampler
from external_env.env import start_loop
from tests.helpers import collector_of

ONE_STEP, ONE_EPISODE = BatchSize(1, Unit.STEPS), BatchSize(1, Unit.EPISODES)


class Echo(BasePolicy):
    """Answers the observation ``[n]`` with the action ``n``, and notes what it hears."""

    def __init__(self, before_each_pass=lambda: None, *, is_stateful=False):
        self.heard, self.is_stateful = [], is_stateful
        self._before_each_pass = before_each_pass

    def compute_actions(self, observations):
        self._note("compute", [id_ for each in observations for id_ in each.episode_ids])
        self._before_each_pass()
        return [PolicyOutput([self.choose(each.values[0])], -0.5, 0) for each in observations]

    def choose(self, rows):
        return rows[:, 0].astype(np.int64)

    def observe(self, events):
        self._note("observe", map(_name, events))
        if any(event.logged for event in events):
            self._before_each_pass()

    def commit(self, events, ended):
        self._note("commit", [*map(_name, events), *([f"end {ended.id}"] if ended else [])])

    def rollback(self, events):
        self._note("rollback", map(_name, events))

    def forget(self, episode):
        self._note("forget", [episode.id])

    def _note(self, what, names):
        if text := ", ".join(map(str, names)):
            self.heard.append(f"{what} {text}")


class Ones(Echo):
    def choose(self, rows):
        return np.ones(len(rows), np.int64)


def _name(event):
    return f"{'last ' if event.ending else ''}{event.trajectory.episode.id}"


def attach(env, policy=None, lookback=0, **rules):
    sampler = Sampler(collector_of(env), policy or Echo(), BatchRules(**rules), lookback)
    start_loop(env)
    return sampler


class Step(NamedTuple):
    agent: object
    t: int
    observation: float
    action: object
    logp: float
    version: int
    reward: float
    info: dict
    next_observation: float
    ending: object
    env_step: int | None


def steps_of(part):
    """The steps of a stateless policy, agent by agent. Observations are their first number."""
    return [step for fragment in part.fragments for step in steps_of_fragment(fragment)]


def steps_of_fragment(fragment):
    columns = fragment.columns
    observations = columns[buffer.OBSERVATION, 0].reshape(len(columns[buffer.REWARD]), -1)[:, 0]
    for row, t in enumerate(range(fragment.start, fragment.stop), fragment.offset):
        row += fragment.lookback
        yield Step(
            fragment.trajectory.agent,
            t,
            observations[row],
            *(columns[key][row] for key in ((buffer.ACTION, 0), buffer.LOGP, buffer.VERSION)),
            columns[buffer.REWARD][row],
            fragment.infos.get(t, {}),
            observations[row + 1],
            fragment.ending if t == fragment.stop - 1 else None,
            columns[buffer.ENV_STEP][row] if buffer.ENV_STEP in columns else None,
        )


class ListRecorder:
    """Writes to a list when it is flushed, and counts how often it is woken."""

    def __init__(self, env, steps_per_file):
        self.steps_per_file, self.collector = steps_per_file, collector_of(env)
        self.fragments, self.refusals, self.wakes = [], [], 0
        self.collector.record_with(self)

    @property
    def written(self):
        return [step.t for each in self.fragments for step in steps_of_fragment(each)]

    def check(self):
        if self.refusals:
            raise self.refusals.pop()

    def wake(self):
        self.wakes += 1

    def flush(self):
        self.fragments += self.collector.take_unrecorded()

    close = flush


def log_episode(env, episode_id, length=1, **start_options):
    env.start_episode(episode_id, **start_options)
    for t in range(length):
        env.log_action(episode_id, [t], 0, action_logp=-1)
    env.end_episode(episode_id, [length])


def says(function, *arguments, **options):
    """Prints the error or the warning that a call raises, and checks the id that it carries."""
    with pytest.raises((ee.ExternalEnvError, ee.ExternalEnvWarning)) as raised:
        function(*arguments, **options)
    if isinstance(raised.value, ee.ExternalEnvError) and "(episode " in str(raised.value):
        assert f"(episode {raised.value.episode_id!r}" in str(raised.value)
    print(textwrap.fill(f"{raised.typename}: {raised.value}", 100, subsequent_indent="    "))


def raising(*errors):
    left = list(errors)

    def raise_next():
        if left:
            raise left.pop(0)

    return raise_next
