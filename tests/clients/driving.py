"""Drives a client in any language, and keeps a ledger of what its caller was told.

A driver reads one JSON object a line, such as ``{"call": "get_action", "episode": "a",
"observation": [0, 1]}``, and makes that call. It answers with ``{"result": ...}``, or with the
``kind``, ``code`` and ``message`` of the error. ``"NaN"`` stands for NaN, ``{"bytes": [...]}`` for
the language's own array of bytes, and a timeout above 1e9 for an infinite one.
"""

import json
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass, replace

import pyarrow.parquet


class Refused(Exception):
    def __init__(self, kind, code, message):
        super().__init__(f"{kind} {code}: {message}")


class Driver:
    def __init__(self, command, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._process = subprocess.Popen(command, env=os.environ | variables, **pipes)

    def __call__(self, call, **fields):
        print(json.dumps({"call": call, **fields}), file=self._process.stdin)
        answer = json.loads(self._process.stdout.readline())
        if "code" in answer:
            raise Refused(**answer)
        return answer.get("result")

    def kill(self):
        self._process.kill()
        self._process.communicate()


@dataclass(frozen=True, order=True)
class Step:
    episode: int
    t: int
    agent: str
    action: int
    is_logged: bool
    logp: float | None = None
    reward: float = 0.0
    info: str = "{}"
    ending: str = ""
    is_trained_on: bool = True


def observation(episode, t):
    return [episode, t, *[0] * 62]


class Ledger:
    """Makes calls, and works out the steps that they should leave. Episodes go by numbers."""

    def __init__(self, driver, agents=None):
        self.driver, self.agents = driver, agents
        self._ids, self._is_trained_on, self._times = {}, {}, defaultdict(int)
        self._steps = defaultdict(list)

    @property
    def steps(self):
        return sorted(step for own in self._steps.values() for step in own)

    def start(self, episode, *, is_named=False, **options):
        named = {"episode": f'é "{episode}"'} if is_named else {}
        self._ids[episode] = self.driver("start_episode", **named, **options)
        assert self._ids[episode] == named.get("episode", self._ids[episode])
        self._is_trained_on[episode] = options.get("training_enabled", True)

    def call(self, name, episode, **fields):
        """Makes a call that leaves nothing in the ledger."""
        return self.driver(name, episode=self._ids[episode], **fields)

    def ask(self, episode, **options):
        action = self.call("get_action", episode, observation=self.seen(episode), **options)
        self._note(episode, action, is_logged=action == options.get("fallback"))
        return action

    def ask_all(self, episodes, **options):
        ids, seen = [self._ids[each] for each in episodes], list(map(self.seen, episodes))
        actions = self.driver("get_actions", episodes=ids, observations=seen, **options)
        for episode, action in zip(episodes, actions, strict=True):
            self._note(episode, action, is_logged=False)

    def log(self, episode, action, logp=None):
        known = {} if logp is None else {"action_logp": logp}
        self.call("log_action", episode, observation=self.seen(episode), action=action, **known)
        self._note(episode, action, is_logged=True, logp=logp)

    def pay(self, episode, reward, **more):
        self.call("log_returns", episode, reward=reward, **more)
        for agent, amount in self._by_agent(reward).items():
            own, t = self._steps[episode, agent], more.get("step", -1)
            own[t] = replace(own[t], reward=own[t].reward + amount)
            if info := self._by_agent(more.get("info")).get(agent):
                own[t] = replace(own[t], info=json.dumps(info, sort_keys=True))
        for flag, ending in ("done", "terminated"), ("truncated", "truncated"):
            for agent in more.get(flag, ()):
                self._finish(episode, [agent], ending)

    def end(self, episode, *, truncated=False):
        self.call("end_episode", episode, observation=self.seen(episode), truncated=truncated)
        self._finish(episode, self.agents or [""], "truncated" if truncated else "terminated")

    def abandoned(self, episode):
        """Its last action has no next observation, and so makes no step."""
        self._steps[episode, ""].pop()
        self._finish(episode, [""], "truncated")

    def play(self, episode, steps=3, **options):
        self.start(episode)
        for t in range(steps):
            self.log(episode, 2) if t % 3 == 2 else self.ask(episode, **options)
            self.pay(episode, t + 0.5)
        self.end(episode)

    def seen(self, episode):
        own = observation(episode, self._times[episode])
        return dict.fromkeys(self.agents, own) if self.agents else own

    def _by_agent(self, value):
        return value or {} if self.agents else {"": value}

    def _note(self, episode, actions, *, is_logged, logp=None):
        for agent, action in self._by_agent(actions).items():
            step = Step(episode, self._times[episode], agent, action, is_logged)
            step = replace(step, logp=self._by_agent(logp).get(agent))
            self._steps[episode, agent] += [
                replace(step, is_trained_on=self._is_trained_on[episode])
            ]
        self._times[episode] += 1

    def _finish(self, episode, agents, ending):
        for own in (self._steps[episode, agent] for agent in agents):
            own[-1] = replace(own[-1], ending=own[-1].ending or ending)


def recorded(folder):
    tables = map(pyarrow.parquet.read_table, (folder / "steps").glob("*.parquet"))
    rows = [row for table in tables for row in table.to_pylist()]
    assert all(row["new_obs"][:2] == [row["obs"][0], row["obs"][1] + 1] for row in rows)
    return sorted(
        Step(
            *map(int, row["obs"][:2]),
            json.loads(row.get("agent_id", '""')),
            row["actions"],
            row["action_logged"],
            row["action_logp"] if row["action_logged"] else None,
            row["rewards"],
            json.dumps(json.loads(row["infos"]), sort_keys=True),
            "terminated" * row["terminateds"] + "truncated" * row["truncateds"],
            row["training_enabled"],
        )
        for row in rows
    )
