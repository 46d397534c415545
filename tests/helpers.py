"""Small things that many tests need."""

import threading
import time

import psutil
from gymnasium import spaces

from external_env import ExternalEnv
from external_env.env import state_of
from external_env.testing.scripts import NUMBER, Script, all_steps, creator, play

__all__ = ["NUMBER", "Script", "all_steps", "creator", "play"]

# Long enough for a busy machine; a passing test never waits this long.
LONG_WAIT_S = 60


def passive_env(action_space=None, observation_space=NUMBER, **options):
    """An env without a loop, for the test itself to call."""
    return ExternalEnv(action_space or spaces.Discrete(4), observation_space, **options)


def transitions(steps):
    """(observation, reward, next observation) as plain numbers."""
    return [(s.observation.item(), s.reward, s.next_observation.item()) for s in steps]


def serving_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("external-env")]


def assert_one_line(result, message):
    """How a command refuses bad arguments."""
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line


def gcs_server():
    """The head daemon of the Ray that this process started."""
    (server,) = [child for child in psutil.Process().children() if child.name() == "gcs_server"]
    return server


def collector_of(env):
    return state_of(env).collector


def set_clock(env, clock):
    collector_of(env).episodes.clock = clock


def policy_of(runner):
    """The object that chooses a runner's actions."""
    from external_env.rllib.runners.sampling import sampling_of

    return sampling_of(runner).policy


def wait_until(condition):
    deadline = time.monotonic() + LONG_WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def wait_until_queued(env, count):
    """Orders threads without guessing at a delay: a blocked call shows only in the queue."""
    wait_until(lambda: collector_of(env).backlog == count)


def wait_until_slowed(env, callers=1):
    wait_until(lambda: len(collector_of(env)._has_room._waiters) == callers)


def as_executed(space, action):
    """What an action in a batch means to the env, worked out without the package's own code."""
    if isinstance(space, spaces.Dict):
        return {key: as_executed(child, action[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(as_executed, space, action))
    if not isinstance(space, spaces.Box):
        return action + getattr(space, "start", 0)
    if not space.is_bounded():
        return action
    if space.dtype.kind == "i":
        return space.low + action
    return space.low + (action + 1) / 2 * (space.high - space.low)
