"""Any sequence of calls, legal or not, against a model that shares no code with the core."""

import math
import threading
import warnings
from dataclasses import dataclass, field

import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import external_env as ee
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.testing import Rig, strategies
from tests.helpers import NUMBER, PATIENCE_S, broker_of, passive_env

TIMEOUT_S = 10
# Few ids, so that calls often meet an open, an ended or a reused one.
ids = st.sampled_from(["a", "b_1", 0, ("c", 1)])
infos = st.none() | st.just("") | st.dictionaries(st.sampled_from("xy"), st.integers(), max_size=2)
bad_values = st.sampled_from([[math.nan], [1, 2], "text", None])


@dataclass
class ModelEpisode:
    trains: bool
    last_call: float
    # One row for each action: [observation, action, logged, reward, info].
    rows: list = field(default_factory=list)


class Model:
    """The promises, as plainly as they can be put. A method that must fail returns the error."""

    def __init__(self, max_concurrent):
        self.max_concurrent = max_concurrent
        self.now = 0
        self.open = {}
        self.trained = []

    def start(self, episode_id, trains):
        if episode_id in self.open:
            return ee.DuplicateEpisode
        if len(self.open) == self.max_concurrent:
            return ee.TooManyEpisodes
        self.open[episode_id] = ModelEpisode(trains, self.now)
        return None

    def act(self, episode_id, observation, action, logged):
        self.open[episode_id].rows.append([observation, action, logged, 0.0, {}])
        self.open[episode_id].last_call = self.now

    def pay(self, episode_id, reward, info):
        episode = self.open[episode_id]
        episode.last_call = self.now
        if episode.rows:
            episode.rows[-1][3] += float(reward)
            episode.rows[-1][4].update(info or {})

    def end(self, episode_id, observation=None, ending="truncated"):
        """Without an observation the episode is abandoned, and its last action makes no step."""
        episode = self.open.pop(episode_id)
        following = [row[0] for row in episode.rows[1:]]
        following += [] if observation is None else [observation]
        steps = [(*row, after) for row, after in zip(episode.rows, following, strict=False)]
        if episode.trains and steps:
            self.trained.append((steps, "abandoned" if observation is None else ending))

    def wait(self, seconds):
        self.now += seconds
        for episode_id, episode in list(self.open.items()):
            if self.now - episode.last_call >= TIMEOUT_S:
                self.end(episode_id)


class Calls(RuleBasedStateMachine):
    def __init__(self, stack, client_mode):
        super().__init__()
        self.stack, self.client_mode = stack, client_mode
        self.rig = None
        self.observations = iter(range(1, 10**6))

    @initialize(
        max_concurrent=st.sampled_from([None, 1, 3]),
        max_backlog=st.integers(1, 4),
        mode=st.sampled_from(["truncate_episodes", "complete_episodes"]),
        fragment_length=st.integers(1, 6),
    )
    def set_up(self, max_concurrent, max_backlog, mode, fragment_length):
        self.model, self.mode, self.fragment_length = Model(max_concurrent), mode, fragment_length
        options = {"max_concurrent": max_concurrent, "max_backlog": max_backlog}
        if self.client_mode:
            self.sampled = ee.PolicyServer(spaces.Discrete(4), NUMBER, port=0, **options)
            self.env = ee.PolicyClient(self.sampled.address, self.client_mode)
        else:
            self.env = self.sampled = passive_env(episode_timeout_s=TIMEOUT_S, **options)
        broker_of(self.sampled).clock = lambda: self.model.now
        policy = PGTorchRLModule if self.client_mode == "local" else "random"
        self.rig = Rig(
            self.sampled,
            self.stack,
            policy=policy,
            batch_mode=mode,
            fragment_length=fragment_length,
        )
        self.batches = []
        self.trainer = threading.Thread(
            target=lambda: self.batches.extend(self.rig.sample_all()), daemon=True
        )
        self.trainer.start()

    def open_ids(self):
        return st.sampled_from(list(self.model.open))

    def has_open(self):
        return bool(self.model.open)

    @rule(episode_id=ids, trains=st.sampled_from([True, True, False]))
    def start_episode(self, episode_id, trains):
        if error := self.model.start(episode_id, trains):
            with pytest.raises(error):
                self.env.start_episode(episode_id, trains)
        else:
            assert self.env.start_episode(episode_id, trains) == episode_id

    @precondition(has_open)
    @rule(data=st.data())
    def get_action(self, data):
        episode_id, observation = data.draw(self.open_ids()), next(self.observations)
        action = self.env.get_action(episode_id, [observation])
        self.model.act(episode_id, observation, action, logged=False)

    @precondition(has_open)
    @rule(data=st.data())
    def get_actions(self, data):
        chosen = data.draw(st.lists(self.open_ids(), min_size=1, unique=True))
        asked = {episode_id: [next(self.observations)] for episode_id in chosen}
        actions = self.env.get_actions(asked)
        assert list(actions) == chosen
        for episode_id, action in actions.items():
            self.model.act(episode_id, asked[episode_id][0], action, logged=False)

    @precondition(has_open)
    @rule(data=st.data(), action=st.integers(0, 3))
    def log_action(self, data, action):
        episode_id, observation = data.draw(self.open_ids()), next(self.observations)
        self.env.log_action(episode_id, [observation], action)
        self.model.act(episode_id, observation, action, logged=True)

    @precondition(has_open)
    @rule(data=st.data(), reward=strategies.rewards(), info=infos)
    def log_returns(self, data, reward, info):
        episode_id = data.draw(self.open_ids())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ee.ExternalEnvWarning)
            self.env.log_returns(episode_id, reward, info)
        self.model.pay(episode_id, reward, info)

    @precondition(has_open)
    @rule(data=st.data(), ending=st.sampled_from(["terminated", "truncated"]))
    def end_episode(self, data, ending):
        episode_id, observation = data.draw(self.open_ids()), next(self.observations)
        self.env.end_episode(episode_id, [observation], truncated=ending == "truncated")
        self.model.end(episode_id, observation, ending)

    # A client sends a reward with the next call, so a server's clock sees other times.
    @precondition(lambda self: self.has_open() and not self.client_mode)
    @rule(seconds=st.sampled_from([1, 5]))
    def time_passes(self, seconds):
        self.model.wait(seconds)

    @precondition(has_open)
    @rule(data=st.data(), stranger=ids, bad=bad_values)
    def call_wrongly(self, data, stranger, bad):
        env, known = self.env, data.draw(self.open_ids())
        stranger = "never used" if stranger in self.model.open else stranger
        calls = [
            (ee.UnknownEpisode, lambda: env.get_action(stranger, [0])),
            (ee.UnknownEpisode, lambda: env.get_actions({known: [0], stranger: [0]})),
            (ee.UnknownEpisode, lambda: env.log_action(stranger, [0], 0)),
            (ee.UnknownEpisode, lambda: env.log_returns(stranger, 1)),
            (ee.UnknownEpisode, lambda: env.end_episode(stranger, [0])),
            (ee.InvalidObservation, lambda: env.get_action(known, bad)),
            (ee.InvalidObservation, lambda: env.get_actions({known: bad})),
            (ee.InvalidObservation, lambda: env.log_action(known, bad, 0)),
            (ee.InvalidObservation, lambda: env.end_episode(known, bad)),
            (ee.InvalidAction, lambda: env.log_action(known, [0], bad)),
            (ee.InvalidAction, lambda: env.log_action(known, [0], 0, action_logp=1)),
            (ee.InvalidReward, lambda: env.log_returns(known, bad, {"x": "lost"})),
            (ee.InvalidInfo, lambda: env.log_returns(known, 1, ["not a dict"])),
        ]
        for error, call in calls:
            with pytest.raises(error):
                call()

    def teardown(self):
        if self.rig is None:
            return
        self.env.close()
        self.sampled.close()
        self.trainer.join(PATIENCE_S)
        self.rig.runner.stop()
        for episode_id in list(self.model.open):
            self.model.end(episode_id)
        self.check_sizes()
        self.check_steps()

    def check_sizes(self):
        for batch in self.batches[:-1]:
            if self.mode == "truncate_episodes":
                assert len(batch) == self.fragment_length
            else:
                assert len(batch) >= self.fragment_length

    def check_steps(self):
        episodes = {}
        for step in (step for batch in self.batches for step in batch):
            episodes.setdefault(step.episode, []).append(step)
        arrived = sorted(episodes.values(), key=lambda steps: steps[0].observation[0])
        expected = sorted(self.model.trained, key=lambda episode: episode[0][0][0])
        assert [
            [(s.observation[0], s.action, s.logged, s.reward, s.info, s.next_observation[0])
             for s in steps]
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
@pytest.mark.parametrize(
    ("stack", "client_mode"), [("new", None), ("old", None), ("new", "remote"), ("new", "local")]
)
def test_the_calls_agree_with_the_model(stack, client_mode):
    run_state_machine_as_test(lambda: Calls(stack, client_mode))
