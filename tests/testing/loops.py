"""Serving loops for testing the conformance kit: broken in one way each, or right in odd styles."""

import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium as gym
import numpy as np

from external_env import EnvClosed, ExternalEnv, InvalidCall


class Loop(ExternalEnv):
    """A right adapter, in parts that a broken one can replace."""

    def __init__(self, env):
        super().__init__(env.action_space, env.observation_space)
        self.env = env

    def run(self):
        while True:
            self.play()

    def play(self):
        self.episode, self.rewards = self.begin(), []
        self.observation, over = self.reset(), False
        while not over:
            self.before = self.observation
            self.observation, reward, terminated, truncated, _ = self.step(self.choose())
            self.rewards.append(reward)
            self.pay(reward)
            over = terminated or truncated
        self.finish(not terminated)

    def begin(self):
        return self.start_episode()

    def reset(self):
        return self.env.reset()[0]

    def choose(self):
        return self.get_action(self.episode, self.observation)

    def step(self, action):
        return self.env.step(action)

    def pay(self, reward):
        self.log_returns(self.episode, reward)

    def finish(self, truncated):
        self.end_episode(self.episode, self.observation, truncated=truncated)


class Logs(Loop):
    def choose(self):
        self.log_action(self.episode, self.observation, 1)
        return 1


class Pair(ExternalEnv):
    """A right adapter for two envs, which takes turns."""

    def __init__(self, env):
        super().__init__(env.action_space, env.observation_space)
        self.envs = [env, copy.deepcopy(env)]

    def run(self):
        self.seen = [env.reset()[0] for env in self.envs]
        self.ids = [self.start_episode() for _ in self.envs]
        while True:
            for i, env in enumerate(self.envs):
                self.seen[i], reward, terminated, truncated, _ = env.step(self.choose(i))
                self.pay(i, reward)
                if terminated or truncated:
                    self.end_episode(self.ids[i], self.seen[i], truncated=not terminated)
                    self.seen[i], self.ids[i] = env.reset()[0], self.start_episode()

    def choose(self, i):
        return self.get_action(self.ids[i], self.seen[i])

    def pay(self, i, reward):
        self.log_returns(self.ids[i], reward)


# Broken.


class ForgetsSuperInit(Loop):
    def __init__(self, env):
        self.env = env


class Crashes(Loop):
    def finish(self, truncated):
        super().finish(truncated)
        raise OSError("sensor offline")


class CallsAfterTheEnd(Loop):
    def finish(self, truncated):
        super().finish(truncated)
        with suppress(InvalidCall):
            self.log_returns(self.episode, 0)


class PaysBeforeActing(Loop):
    def begin(self):
        episode = self.start_episode()
        self.log_returns(episode, 0)
        return episode


class DeclaresTooSmallASpace(Loop):
    def __init__(self, env):
        ExternalEnv.__init__(self, env.action_space, gym.spaces.Box(0, 5, (2,)))
        self.env = env


class LogsAnActionThatDoesNotExist(Loop):
    def choose(self):
        self.log_action(self.episode, self.observation, 42)
        return 42


class HidesNaNRewards(Loop):
    def pay(self, reward):
        super().pay(reward)
        with suppress(InvalidCall):
            self.log_returns(self.episode, np.nan)


class TrainsOnNothing(Loop):
    def begin(self):
        return self.start_episode(training_enabled=False)


class NeverEnds(Loop):
    def finish(self, truncated):
        pass


class EndsOnlyOnTermination(Loop):
    def finish(self, truncated):
        if not truncated:
            super().finish(truncated)


class CarriesOnAfterReset(NeverEnds):
    episode = None

    def begin(self):
        return self.episode or self.start_episode()


class SwallowsLogs(Logs):
    def log_action(self, episode_id, observation, action):
        self.get_action(episode_id, observation)


class SwallowsClose(Loop):
    def run(self):
        while True:
            with suppress(Exception):
                self.play()


class SwallowsEverything(Loop):
    def run(self):
        threading.current_thread().name = "parked for good by the kit"
        while True:
            with suppress(BaseException):
                self.play()


class ForgetsSuperClose(Loop):
    def close(self):
        self.env.close()


class FailsToClose(Loop):
    def close(self):
        super().close()
        raise OSError("port is gone")


class AsksAndLogs(Loop):
    def choose(self):
        super().choose()
        self.log_action(self.episode, self.observation, 1)
        return 1


class SkipsFrames(Loop):
    def step(self, action):
        result = self.env.step(action)
        return result if any(result[2:4]) else self.env.step(action)


class HidesEpisodes(Loop):
    def reset(self):
        self.env.reset()
        self.env.step(0)
        return super().reset()


class SendsStaleObservations(Loop):
    def choose(self):
        if not self.rewards:
            self.first = self.observation
        return self.get_action(self.episode, self.first)


class IgnoresReset(Loop):
    observation = None

    def reset(self):
        first = super().reset()
        return first if self.observation is None else self.observation


class ScalesObservations(Loop):
    def choose(self):
        return self.get_action(self.episode, self.observation + 0.5)


class ExecutesAnotherAction(Loop):
    def step(self, action):
        return self.env.step(min(action, 1))


class ExecutesWhatItDidNotLog(Logs):
    def step(self, action):
        return self.env.step(0)


class DropsTheLastReward(Loop):
    def step(self, action):
        observation, reward, terminated, *rest = self.env.step(action)
        return observation, 0 if terminated else reward, terminated, *rest


class DoublesRewards(Loop):
    def pay(self, reward):
        super().pay(reward)
        super().pay(reward)


class PaysLate(Loop):
    def pay(self, reward):
        if len(self.rewards) > 1:
            super().pay(self.rewards[-2])


class PaysRunningTotals(Loop):
    def pay(self, reward):
        super().pay(sum(self.rewards))


class EndsWithTheObservationBefore(Loop):
    def finish(self, truncated):
        self.end_episode(self.episode, self.before, truncated=truncated)


class EndsWithTheNextEpisodesObservation(Loop):
    upcoming = None

    def reset(self):
        return super().reset() if self.upcoming is None else self.upcoming

    def finish(self, truncated):
        self.upcoming = self.env.reset()[0]
        self.end_episode(self.episode, self.upcoming, truncated=truncated)


class ReportsTruncationAsTermination(Loop):
    def finish(self, truncated):
        super().finish(False)


class ReportsTerminationAsTruncation(Loop):
    def finish(self, truncated):
        super().finish(True)


class PassesTruncatedAsItIs(Loop):
    def step(self, action):
        result = self.env.step(action)
        self.was_truncated = result[3]
        return result

    def finish(self, truncated):
        super().finish(self.was_truncated)


class RoundsRewards(Loop):
    def pay(self, reward):
        super().pay(int(reward))


class DropsSigns(Loop):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return np.abs(observation), *rest


class Reseeds(Loop):
    def reset(self):
        return self.env.reset(seed=3)[0]


class CrossesObservations(Pair):
    def choose(self, i):
        is_first_turn = abs(self.seen[i][1]) < 1
        return self.get_action(self.ids[i], self.seen[i if is_first_turn else 1 - i])


class CrossesRewards(Pair):
    last_reward = None

    def pay(self, i, reward):
        super().pay(i, self.last_reward or reward)
        self.last_reward = reward


# Right.


class PaysInParts(Loop):
    def pay(self, reward):
        self.log_returns(self.episode, np.float32(reward - 1), "")
        self.log_returns(self.episode, 1, {"part": 2})


class ReusesItsIdAndBuffer(Loop):
    buffer = None

    def begin(self):
        return self.start_episode(0)

    def choose(self):
        self.buffer = self.buffer or [0, 0]
        self.buffer[:] = self.observation.tolist()
        return self.get_action(observation=self.buffer, episode_id=self.episode)


class HoldsSomeOut(Loop):
    count = 0

    def begin(self):
        self.count += 1
        return self.start_episode(object(), training_enabled=self.count % 3 > 0)


class CutsEpisodesShort(Loop):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        is_cut = len(self.rewards) == 2 and not terminated
        return observation, reward, terminated, truncated or is_cut, info


class Finishes(Loop):
    def run(self):
        for _ in range(3):
            self.play()


class TidiesUp(Loop):
    def run(self):
        try:
            super().run()
        except EnvClosed:
            with suppress(EnvClosed):
                self.end_episode(self.episode, self.observation, truncated=True)


class LogsWholeEpisodesAfterwards(Loop):
    def play(self):
        observation, steps, over = self.reset(), [], False
        while not over:
            steps.append((observation, *self.env.step(2)))
            observation, over = steps[-1][1], any(steps[-1][3:5])
        episode = self.start_episode()
        for before, _, reward, *_ in steps:
            self.log_action(episode, before, 2)
            self.log_returns(episode, reward)
        self.end_episode(episode, observation, truncated=not steps[-1][3])


class ConvertsLoggedActions(Logs):
    def log_action(self, episode_id, observation, action):
        super().log_action(episode_id, observation, float(action), action_logp=0.0)


class BindsItsCallsEarly(Loop):
    def __init__(self, env):
        super().__init__(env)
        self.ask, self.first_episodes = self.get_action, [self.start_episode()]

    def begin(self):
        return self.first_episodes.pop() if self.first_episodes else self.start_episode()

    def choose(self):
        return self.ask(self.episode, self.observation)


def drive(serving, env):
    while True:
        episode, observation, over = serving.start_episode(), env.reset()[0], False
        while not over:
            action = serving.get_action(episode, observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            serving.log_returns(episode, reward)
            over = terminated or truncated
        serving.end_episode(episode, observation, truncated=not terminated)


class UsesThreads(Loop):
    def run(self):
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(drive, self, copy.deepcopy(self.env)) for _ in range(3)]:
                future.result()


def called_from_elsewhere(env):
    serving = ExternalEnv(env.action_space, env.observation_space)

    def outside():
        with suppress(EnvClosed):
            drive(serving, env)

    threading.Thread(target=outside, daemon=True).start()
    return serving


class WaitsForAMessage(Loop):
    """Its feed never delivers; only close() gets it out."""

    def __init__(self, env):
        super().__init__(env)
        self.feed = queue.Queue()

    def step(self, action):
        self.feed.get()
        return super().step(action)

    def close(self):
        self.feed.put(None)
        super().close()
