"""Clients keep a ledger while a schedule drawn by Hypothesis does harm to them and their server.

``make faults`` runs 200 schedules. The recording stands for what has arrived.
"""

import itertools
import json
import multiprocessing
import signal
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, example, given, note, seed, settings
from hypothesis import strategies as st

import external_env as ee
from tests.helpers import LONG_WAIT_S, wait_until
from tests.net.process import SAFE_ACTION, ServerProcess, observation
from tests.net.proxy import Proxy

DEADLINE_S = 0.05
# A call is given this much more on a busy machine. One that waited for a frozen server would
# never return, since the server is thawed only after further calls have.
SLACK_S = 5.0
FAULTS = ["cut", "delay", "freeze", "stop", "kill", "fork", "oversize", "full_disk"]
CLIENTS = [("remote", None), ("remote", DEADLINE_S), ("local", None), ("local", DEADLINE_S)]


@dataclass
class Episode:
    """What a client knows: the steps that were acknowledged."""

    number: int
    steps: list = field(default_factory=list)


class Controller:
    """Plays episodes of three steps, and falls back on the safe action."""

    def __init__(self, client, timeout_s, first_number):
        self.client, self.timeout_s = client, timeout_s
        self.episodes, self.num_calls, self.longest_s = [], 0, 0.0
        self._numbers = itertools.count(first_number)

    def play(self, count=1, is_oversize=False):
        """Plays so many episodes side by side."""
        episodes = [Episode(next(self._numbers)) for _ in range(count)]
        self.episodes += episodes
        for episode in episodes:
            self._call("start_episode", episode.number)
        for t in range(3):
            episodes = self._step(episodes, t, is_oversize)
        for episode in episodes:
            with suppress(ee.EpisodeEnded):
                self._call("end_episode", episode.number, observation(episode.number, 3))

    def _step(self, episodes, t, is_oversize):
        observations = {each.number: observation(each.number, t) for each in episodes}
        try:
            actions = self._call("get_actions", observations)
        except ee.ActionTimeout:
            actions = {}
        except ee.EpisodeEnded as error:
            others = [each for each in episodes if each.number != error.episode_id]
            assert len(others) < len(episodes)
            return self._step(others, t, is_oversize)
        going_on = []
        for episode in episodes:
            n, action = episode.number, int(actions.get(episode.number, SAFE_ACTION))
            with suppress(ee.EpisodeEnded):
                if n not in actions:
                    self._call("log_action", n, observations[n], action)
                if is_oversize:
                    with pytest.raises((ee.InvalidInfo, ee.EpisodeEnded)):
                        self._call("log_returns", n, 100, {"text": "x" * 10**5})
                episode.steps.append((n, t, action, t + 1, t + 1, t == 2))
                self._call("log_returns", n, t + 1)
                going_on.append(episode)
        return going_on

    def _call(self, name, *arguments):
        started = time.monotonic()
        try:
            return getattr(self.client, name)(*arguments)
        finally:
            self.longest_s = max(self.longest_s, time.monotonic() - started)
            self.num_calls += 1


class Trial:
    def __init__(self, server, in_thread, cuts):
        self.server = server
        self._cuts, self._num_cuts, self._delay_s = cuts, 0, 0.0
        self.proxy = Proxy(server.port, self._meddle)
        self.controllers = [
            Controller(
                ee.PolicyClient(self.proxy.address, mode, 0.1, timeout_s=timeout_s),
                timeout_s,
                10**5 * n,
            )
            for n, (mode, timeout_s) in enumerate(CLIENTS)
        ]
        self.forked, self.at_risk, self.num_restarts = [], set(), 0
        self._is_over, self._is_oversize = threading.Event(), False
        for each in self.controllers:
            wait_until(lambda each=each: self._has_weights(each.client))
        self._loops = [in_thread(self._loop, each) for each in self.controllers]

    def cut(self):
        self._num_cuts = self._cuts
        self._await(lambda: self._num_cuts <= 0)

    def delay(self):
        self._delay_s = 1.5 * DEADLINE_S
        self._await_calls(self.controllers, 3)
        self._delay_s = 0.0

    def freeze(self):
        self.server.freeze()
        self._await_calls([each for each in self.controllers if each.timeout_s], 10)
        self.server.thaw()

    def stop(self):
        counts = self.server.stop()
        assert counts["sampled"] == counts["recorded"]
        self._restart()

    def kill(self):
        """The manual allows the loss of what was not yet written, but of nothing before that."""
        safe = {e.number for c in self.controllers for e in c.episodes[:-10]}
        self._await_delivery()
        for _ in range(2):  # The second file was begun after those episodes had arrived.
            count = self.server.metric("steps_recorded_total")
            self._await(lambda count=count: self.server.metric("steps_recorded_total") > count)
        self._await_calls(self.controllers, 10)
        self.server.stop(signal.SIGKILL)
        # An episode that begins from now on can never have reached the killed server.
        self.at_risk |= {e.number for c in self.controllers for e in list(c.episodes)} - safe
        self._restart()

    def fork(self):
        parent, file = self.controllers[0], self.server.folder / "ledger"

        def work():
            child = Controller(parent.client, None, 10**6 + len(self.forked))
            child.play(2)
            parent.client.close()
            file.write_text(json.dumps([vars(each) for each in child.episodes]))

        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join(LONG_WAIT_S)
        worker.kill()
        assert worker.exitcode == 0
        for each in json.loads(file.read_text()):
            self.forked.append(Episode(**each | {"steps": list(map(tuple, each["steps"]))}))

    def oversize(self):
        self._is_oversize = True
        counts = [len(each.episodes) for each in self.controllers]
        self._await(
            lambda: all(
                len(c.episodes) > n + 10 for c, n in zip(self.controllers, counts, strict=True)
            )
        )
        self._is_oversize = False

    def full_disk(self):
        (self.server.folder / "full").touch()
        self._await(lambda: self.server.metric('failing{part="recorder"}'))
        self._await_calls(self.controllers, 10)
        (self.server.folder / "full").unlink()
        self._await(lambda: not self.server.metric('failing{part="recorder"}'))

    def finish(self):
        self._is_over.set()
        for loop in self._loops:
            loop.result(LONG_WAIT_S)
        for each in self.controllers:
            sender = each.client._external_env.backend.sender
            wait_until(lambda sender=sender: not sender.is_behind)

    def close(self):
        self._is_over.set()
        for each in self.controllers:
            each.client.close()
        self.proxy.__exit__()

    def _restart(self):
        self.num_restarts += 1
        self._await_calls(self.controllers[1:], 10)  # All but the first go on without a server.
        self.server.start()
        # What was under way at the stop has now been refused, and not by a later restart.
        self._await_delivery()
        self._await_calls(self.controllers, 10)

    def _await_delivery(self):
        for each in self.controllers:
            self._await(lambda each=each: not each.client._external_env.backend.sender.is_behind)

    def _loop(self, controller):
        while not self._is_over.wait(0.005):
            # Ten observations take more than the server's message_bytes.
            controller.play(10, True) if self._is_oversize else controller.play()

    def _meddle(self, is_reply):
        time.sleep(self._delay_s)
        self._num_cuts -= 1
        return self._num_cuts >= 0 and self._num_cuts % 3 == 0

    def _await_calls(self, controllers, count):
        goals = [(each, each.num_calls + count) for each in controllers]
        self._await(lambda: all(each.num_calls >= goal for each, goal in goals))

    def _await(self, condition):
        wait_until(lambda: any(loop.done() for loop in self._loops) or condition())
        for loop in self._loops:
            assert not loop.done(), loop.result()

    @staticmethod
    def _has_weights(client):
        with suppress(ee.ActionTimeout):
            client.update_policy_weights()
            return True


def check(trial):
    arrived = defaultdict(list)
    for step in trial.server.steps():
        arrived[step[0]].append(step)
    groups = [(c.episodes, c.client.lost_episodes) for c in trial.controllers]
    for episodes, num_counted in [*groups, (trial.forked, 0)]:
        short = []
        for episode in episodes:
            steps = arrived.pop(episode.number, [])
            assert steps == episode.steps[: len(steps)]
            if len(steps) < 3 and episode.number not in trial.at_risk:
                short.append(episode)
        assert len(short) <= num_counted, short
        # A restart cuts short only the episodes that were open, at most ten for each client.
        assert num_counted <= 10 * trial.num_restarts
    assert not arrived
    remote = trial.controllers[0].episodes
    assert all(step[2] != SAFE_ACTION for episode in remote for step in episode.steps)
    assert all(c.longest_s < c.timeout_s + SLACK_S for c in trial.controllers if c.timeout_s)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.extended("1", "2", "3")
def test_every_acknowledged_step_arrives_once_or_is_counted_as_lost(
    exported_policy, in_thread, learning_seed, part
):
    longest = []

    @seed(4 * learning_seed + part)
    @settings(
        max_examples=50 if settings().max_examples >= 200 else 2,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.sampled_from(FAULTS), min_size=1, max_size=5), st.integers(1, 30))
    def run(schedule, cuts):
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "policy").write_bytes(exported_policy)
            with ServerProcess(Path(name), limits={"message_bytes": 2000}) as server:
                trial = Trial(server, in_thread, cuts)
                try:
                    for fault in schedule:
                        note(fault)
                        getattr(trial, fault)()
                    trial.finish()
                finally:
                    trial.close()
                assert server.stop()["problem"] is None
                check(trial)
        longest.append(max(c.longest_s for c in trial.controllers if c.timeout_s))

    (example(FAULTS, 12)(run) if part == 0 else run)()
    print(f"{len(longest)} schedules passed. No call with a deadline took over {max(longest)} s.")
