"""Correct loops in several styles, and each of them with each mistake that applies to it."""

import asyncio
import copy
import functools
import itertools
import math
import time
from collections import deque

import gymnasium as gym
import numpy as np
import tree

from external_env import ActionTimeout, ExternalEnv, ExternalMultiAgentEnv
from serving_adapters import MultiServing, PartOffPolicyServing, SimpleServing
from tests.testing.simulators import Drone, Maze, Picker, Shop, Tank

SIMULATORS = [Tank, Shop, Maze, Drone]
GYM_ENVS = [
    *("CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"),
    *("FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v3", "CliffWalking-v1", "Blackjack-v1"),
]


def with_first_number(observation, change):
    leaves = [np.array(leaf, float) for leaf in tree.flatten(observation)]
    leaves[-1].flat[0] = change(leaves[-1].flat[0])
    return tree.unflatten_as(observation, leaves)


def unbounded(space):
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: unbounded(each) for key, each in space.items()})
    return gym.spaces.Box(-np.inf, np.inf, space.shape, np.float64)


class Slot:
    """One simulator, and what a loop remembers about its present episode."""

    def __init__(self, loop, simulator, seed):
        self.loop, self.simulator, self.seed = loop, simulator, seed
        self.is_seeded, self.upcoming = False, None

    def reset(self):
        mistake, simulator = self.loop.mistake, self.simulator
        seeds = {"reseeds": self.seed, "ignores seed": 7, "is unseeded": None}
        seed = seeds.get(mistake, self.seed) if not self.is_seeded or mistake == "reseeds" else None
        left = getattr(simulator, simulator.carried) if self.is_seeded else None
        simulator.reset(seed=seed)
        if mistake == "leaks state" and self.is_seeded:
            setattr(simulator, simulator.carried, left)
        self.is_seeded = True
        return simulator.observe()

    def begin(self):
        self.now = self.before = self.first = self.upcoming[0] if self.upcoming else self.reset()
        self.upcoming, self.t, self.total, self.pending, self.queued = None, 0, 0.0, None, None
        self.cached = self.now

    def shown(self, *, is_last=False):
        mistake = self.loop.mistake
        self.cached = self.now if self.t % 3 == 0 else self.cached
        changes = {
            "has a constant part": lambda x: 0.5,
            "has a huge scale": lambda x: 1e5 * x,
            "has a tiny scale": lambda x: 1e-6 * x,
            "adds unix time": lambda x: 1.7e9 + x,
        }
        if mistake in changes:
            return with_first_number(self.now, changes[mistake])
        if is_last and mistake == "ends with the next start":
            self.upcoming = [self.reset()]
            return self.upcoming[0]
        return {
            "is one step stale": self.before,
            "keeps the first observation": self.first,
            "refreshes seldom": self.cached,
            "ends with the observation before": self.before if is_last else self.now,
        }.get(mistake, self.now)

    def step(self, action):
        """Returns the reward to log, or ``None``, and the two flags."""
        mistake, space = self.loop.mistake, self.simulator.action_space
        is_discrete = isinstance(space, gym.spaces.Discrete)
        neutral = 1 if is_discrete else np.zeros(space.shape)
        if mistake == "delays actions":
            action, self.queued = neutral if self.queued is None else self.queued, action
        elif mistake == "ignores actions":
            action = neutral
        elif mistake == "clips actions":
            action = min(action, space.n - 2) if is_discrete else np.clip(action, -0.5, 0.5)
        self.before, self.t = self.now, self.t + 1
        self.now, reward, terminated, truncated, _ = self.simulator.step(action)
        self.total += reward
        late, self.pending = self.pending, reward
        is_over = terminated or truncated
        reward = {
            "logs no reward": None,
            "logs zeros": 0.0,
            "logs a constant": 1.0 if self.loop.never_terminates else 0.0,
            "logs the total": self.total,
            "logs rewards late": late,
            "drops the last reward": None if is_over else reward,
            "has huge rewards": 1e6 * reward,
        }.get(mistake, reward)
        is_cut = {"terminates at the limit": False, "always truncates": True}.get(
            mistake, not terminated
        )
        return reward, is_over, is_cut


class Loop(ExternalEnv):
    """Steps ``count`` simulators together. With ``logs``, a noisy rule chooses for itself."""

    def __init__(self, simulator, mistake=None, *, count=1, logs=False, seed=0):
        super().__init__(simulator.action_space, unbounded(simulator.observation_space))
        self.mistake, self.logs, self.rng = mistake, logs, np.random.default_rng([seed, 1])
        self.never_terminates = simulator in (Tank, Shop)
        self.slots = [Slot(self, simulator(), 100 * seed + i) for i in range(count)]
        self.ends = itertools.count()

    def run(self):
        ids = [self.begin(slot) for slot in self.slots]
        while True:
            actions = self.choose(ids)
            if self.mistake == "crosses actions":
                actions = actions[1:] + actions[:1]
            outcomes = [slot.step(a) for slot, a in zip(self.slots, actions, strict=True)]
            paid = {"crosses rewards": ids[1:] + ids[:1], "pays one episode": ids[-1:] * len(ids)}
            for episode, (reward, _, _) in zip(paid.get(self.mistake, ids), outcomes, strict=True):
                for _ in range((reward is not None) * (1 + (self.mistake == "logs twice"))):
                    self.log_returns(episode, reward)
            for i, (slot, (_, is_over, is_cut)) in enumerate(
                zip(self.slots, outcomes, strict=True)
            ):
                if is_over:
                    if self.mistake != "leaves episodes open" or next(self.ends) % 3:
                        self.end_episode(ids[i], slot.shown(is_last=True), truncated=is_cut)
                    ids[i] = self.begin(slot)

    def begin(self, slot):
        slot.begin()
        return self.start_episode()

    def choose(self, ids):
        shown = {episode: slot.shown() for episode, slot in zip(ids, self.slots, strict=True)}
        if self.logs:
            return [self.by_rule(*pair) for pair in shown.items()]
        actions = self.get_actions(shown)
        if self.mistake == "asks and logs":
            for episode, observation in shown.items():
                self.log_action(episode, observation, actions[episode])
        return list(actions.values())

    def by_rule(self, episode, observation):
        space, number = self.action_space, tree.flatten(observation)[-1][0]
        if isinstance(space, gym.spaces.Discrete):
            best, n = int(number < 0.5), int(space.n)
            action = int(self.rng.integers(n)) if self.rng.random() < 0.4 else best
            logp, other = math.log(0.4 / n + 0.6 * (action == best)), math.log(0.4 / n)
        else:
            action, logp, other = self.rng.uniform(-1, 1, 2), math.log(0.25), math.log(0.01)
        logp = {"claims certainty": 0.0, "logs a wrong logp": other}.get(self.mistake, logp)
        self.log_action(episode, observation, action, action_logp=logp)
        return action


class Team(ExternalMultiAgentEnv):
    """Two agents, each with a simulator of its own, in one episode."""

    def __init__(self, simulator, mistake=None, *, seed=0):
        super().__init__(simulator.action_space, simulator.observation_space, agents=["a", "b"])
        self.simulators, self.mistake, self.seed = (
            {"a": simulator(), "b": simulator()},
            mistake,
            seed,
        )

    def run(self):
        for i, simulator in enumerate(self.simulators.values()):
            simulator.reset(seed=2 * self.seed + i)
        while True:
            episode, is_over = self.start_episode(), False
            seen = {agent: each.reset()[0] for agent, each in self.simulators.items()}
            while not is_over:
                actions, rewards = self.get_action(episode, seen), {}
                if self.mistake == "ignores one agent":
                    actions["b"] = actions["a"]
                for agent, each in self.simulators.items():
                    seen[agent], rewards[agent], _, is_over, _ = each.step(actions[agent])
                wrong = {
                    "pays one agent": {"a": rewards["a"]},
                    "swaps agents' rewards": {"a": rewards["b"], "b": rewards["a"]},
                }
                self.log_returns(episode, wrong.get(self.mistake, rewards))
            self.end_episode(episode, seen, truncated=True)


class PaysLateOnPurpose(SimpleServing):
    def __init__(self, env, seed):
        super().__init__(env, seed=seed, reward_window=3)

    def run(self):
        self.env.reset(seed=self._seed)
        while True:
            episode, owed, observation = self.start_episode(), deque(), self.env.reset()[0]
            for t in itertools.count():
                action = self.get_action(episode, observation)
                observation, reward, terminated, truncated, _ = self.env.step(action)
                owed.append((t, reward))
                while len(owed) > (0 if terminated or truncated else 3):
                    step, reward = owed.popleft()
                    self.log_returns(episode, reward, step=step)
                if terminated or truncated:
                    break
            self.end_episode(episode, observation, truncated=not terminated)


class FallsBack(SimpleServing):
    def __init__(self, env, seed):
        super().__init__(env, seed=seed, action_timeout_s=0.002)

    def get_action(self, episode_id, observation):
        try:
            return super().get_action(episode_id, observation)
        except ActionTimeout:
            self.log_action(episode_id, observation, 1)
            time.sleep(0.001)
            return 1


class UsesAsyncio(SimpleServing):
    def run(self):
        async def main():
            await asyncio.gather(*(self.play(copy.deepcopy(self.env), i) for i in range(4)))

        asyncio.run(main())

    async def play(self, env, number):
        env.reset(seed=10 * self._seed + number)
        while True:
            episode, observation, is_over = self.start_episode(), env.reset()[0], False
            while not is_over:
                action = await asyncio.to_thread(self.get_action, episode, observation)
                observation, reward, terminated, truncated, _ = env.step(action)
                self.log_returns(episode, reward)
                is_over = terminated or truncated
            self.end_episode(episode, observation, truncated=not terminated)


class PaysOnlyAtTheGoal(SimpleServing):
    def log_returns(self, episode_id, reward, info=None):
        if reward > 0:
            super().log_returns(episode_id, reward)


class LongTank(Tank):
    limit = 1000


def gym_env(name):
    return gym.make(name, max_episode_steps=200 if name.startswith("Cliff") else None)


def correct_loops():
    """Returns factories by name. Each takes ``seed``."""
    loops = {
        "masks": lambda seed: SimpleServing(Picker(), seed=seed),
        "sparse rewards": lambda seed: PaysOnlyAtTheGoal(Maze(), seed=seed),
        "fleet of 100": lambda seed: MultiServing(LongTank, 100, 100, seed=seed),
    }
    for name in GYM_ENVS:
        loops[name] = lambda seed, name=name: SimpleServing(gym_env(name), seed=seed)
    for each in SIMULATORS:
        styles = {
            "alone": functools.partial(Loop, each),
            "in a fleet": functools.partial(Loop, each, count=3),
            "logged": functools.partial(Loop, each, logs=True),
            "half logged": lambda seed, each=each: PartOffPolicyServing(each(), 0.5, seed=seed),
            "late on purpose": lambda seed, each=each: PaysLateOnPurpose(each(), seed),
            "asyncio": lambda seed, each=each: UsesAsyncio(each(), seed=seed),
        }
        if each is not Tank:
            styles["fallback"] = lambda seed, each=each: FallsBack(each(), seed)
        if each in (Tank, Shop):
            styles["team"] = functools.partial(Team, each)
        loops |= {f"{each.__name__} {style}": make for style, make in styles.items()}
    return loops


# Each mistake, and the rules that may report it.
MISTAKES = {
    "logs no reward": "rewards-present",
    "logs zeros": "rewards-present",
    "logs a constant": "rewards-vary rewards-present",
    "logs the total": "rewards-per-step",
    "logs twice": "rewards-per-step",
    "logs rewards late": "rewards-on-time",
    "drops the last reward": "rewards-present",
    "has huge rewards": "scales-learnable",
    "has a constant part": "observations-vary",
    "has a huge scale": "scales-learnable",
    "has a tiny scale": "scales-learnable",
    "adds unix time": "observations-precise",
    "is one step stale": "observations-fresh",
    "keeps the first observation": "observations-fresh",
    "refreshes seldom": "observations-fresh",
    "ends with the observation before": "last-observation",
    "ends with the next start": "last-observation",
    "terminates at the limit": "time-limit-truncates",
    "always truncates": "time-limit-truncates",
    "leaves episodes open": "episodes-closed",
    "asks and logs": "one-call-per-step",
    "claims certainty": "logp-matches",
    "logs a wrong logp": "logp-matches",
    "ignores actions": "actions-matter",
    "clips actions": "actions-matter",
    "delays actions": "actions-on-time",
    "reseeds": "seeds-differ",
    "ignores seed": "seeds-differ",
    "is unseeded": "seed-repeats",
    "leaks state": "episodes-reset",
    "crosses actions": "effects-stay-home",
    "crosses rewards": "effects-stay-home",
    "pays one episode": "rewards-reach-all effects-stay-home",
    "pays one agent": "rewards-reach-all",
    "swaps agents' rewards": "effects-stay-home",
    "ignores one agent": "actions-matter",
}
_OF_TEAMS = ("pays one agent", "swaps agents' rewards", "ignores one agent")
_OPTIONS = {
    **dict.fromkeys(["crosses actions", "crosses rewards", "pays one episode"], {"count": 3}),  # noqa: RUF024
    **dict.fromkeys(["claims certainty", "logs a wrong logp"], {"logs": True}),  # noqa: RUF024
}


def wrong_loops():
    """Returns factories by simulator and mistake."""
    loops = {}
    for simulator, mistake in itertools.product(SIMULATORS, MISTAKES):
        terminates = simulator in (Maze, Drone)
        if mistake in _OF_TEAMS and not terminates:
            loops[simulator.__name__, mistake] = functools.partial(Team, simulator, mistake)
        elif mistake not in _OF_TEAMS and (terminates or mistake != "always truncates"):
            options = _OPTIONS.get(mistake, {})
            loops[simulator.__name__, mistake] = functools.partial(
                Loop, simulator, mistake, **options
            )
    return loops
