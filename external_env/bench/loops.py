"""The simulator's side, which is the same for every back end. It runs on Ray 2.38 too."""

import multiprocessing
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from external_env.bench.workloads import Workload


@dataclass
class Timing:
    latencies: list[float] = field(default_factory=list)
    env_s: float = 0.0
    inference_s: float = 0.0
    peak_mb: float = 0.0


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timed(owner: Any, name: str, add: Callable[[float], object]) -> None:
    """Has each call of a method report how long it took."""
    method = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            add(perf_counter() - start)

    setattr(owner, name, call)


class Loop:
    def __init__(self, workload: Workload, num_envs: int, seed: int) -> None:
        self._envs = [workload.make_env() for _ in range(num_envs)]
        for i, env in enumerate(self._envs):
            env.reset(seed=seed + i)

    def play(self, calls: Any, steps: int) -> Timing:
        """Exactly so many steps, in episodes that all end. 2.38 knows no truncation."""
        timing = Timing()
        observations = {calls.start_episode(): env.reset()[0] for env in self._envs}
        envs = dict(zip(observations, self._envs, strict=True))
        for left in reversed(range(steps // len(envs))):
            start = perf_counter()
            if len(envs) > 1:
                actions = calls.get_actions(observations)
            else:
                actions = {key: calls.get_action(key, each) for key, each in observations.items()}
            timing.latencies.append(perf_counter() - start)
            for episode, action in actions.items():
                start = perf_counter()
                observation, reward, terminated, truncated, _ = envs[episode].step(action)
                timing.env_s += perf_counter() - start
                calls.log_returns(episode, reward)
                observations[episode] = observation
                if terminated or truncated or not left:
                    calls.end_episode(episode, observations.pop(episode))
                    env = envs.pop(episode)
                    if left:
                        episode = calls.start_episode()
                        envs[episode], observations[episode] = env, env.reset()[0]
        return timing


class ClientLoops:
    """Client processes. Make them before any thread, since they are forked."""

    def __init__(
        self, workload: Workload, seed: int, connect: Callable[[str, Timing], Any]
    ) -> None:
        context, self._pipes = multiprocessing.get_context("fork"), []
        for i in range(workload.clients):
            ours, theirs = context.Pipe()
            loop = Loop(workload, workload.episodes // workload.clients, seed + 1000 * i)
            context.Process(target=_client, args=(theirs, loop, connect), daemon=True).start()
            theirs.close()
            self._pipes.append(ours)

    def play(self, address: str, steps: int) -> Timing:
        """Times are the mean of the clients', and memory is that of the largest."""
        for pipe in self._pipes:
            pipe.send((address, steps // len(self._pipes)))
        parts: list[Timing] = [pipe.recv() for pipe in self._pipes]
        return Timing(
            [latency for part in parts for latency in part.latencies],
            sum(part.env_s for part in parts) / len(parts),
            sum(part.inference_s for part in parts) / len(parts),
            max(part.peak_mb for part in parts),
        )


def _client(pipe: Any, loop: Loop, connect: Callable[[str, Timing], Any]) -> None:
    client, own, parent = None, Timing(), os.getppid()
    while True:
        while not pipe.poll(1):  # Its siblings hold the pipe open, so it never sees the end.
            if os.getppid() != parent:
                return
        address, steps = pipe.recv()
        client, own.inference_s = client or connect(address, own), 0.0
        timing = loop.play(client, steps)
        timing.inference_s, timing.peak_mb = own.inference_s, peak_mb()
        pipe.send(timing)
