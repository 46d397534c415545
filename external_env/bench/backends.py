"""Our three back ends and the references. Each lives in a process of its own."""

import dataclasses
import functools
import gc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from external_env.bench.loops import Clients, Loop, Timing, timed
from external_env.bench.workloads import Workload
from external_env.env import ExternalEnv

# A learner's pass over a batch, which is the same whatever sampled it.
_EPOCHS, _MINIBATCH = 1, 256


def _config(workload: Workload, seed: int) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().debugging(seed=seed).env_runners(num_env_runners=0)
    if workload.has_images:
        return config
    return config.rl_module(model_config={"fcnet_hiddens": list(workload.hiddens)})


class _Backend:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def iterate(self, steps: int) -> Timing:
        raise NotImplementedError

    def _time(self, owner: Any, name: str, phase: str) -> None:
        def add(seconds: float) -> None:
            self.seconds[phase] += seconds

        timed(owner, name, add)


class _Ours(_Backend):
    def _serve(self, env: ExternalEnv, workload: Workload, seed: int) -> None:
        from external_env.rllib import ExternalEnvRunner

        self._env, self._config = env, _config(workload, seed)
        self._runner: Any = ExternalEnvRunner(config=self._config, env_creator=lambda _: env)
        self._runner.sample(num_timesteps=0)
        bridge: Any = self._runner._bridge
        fast_path = bridge._fast_path
        self._time(fast_path, "decide", "inference")
        self._time(fast_path, "hand_over", "batch_building")
        self._time(bridge, "_log_metrics", "batch_building")
        self._time(self._runner, "get_metrics", "batch_building")
        self._thread = ThreadPoolExecutor(1)

    def _sample_while(self, play: Any, steps: int) -> Timing:
        playing = self._thread.submit(play, steps)
        playing.add_done_callback(lambda done: done.exception() and self._env.close())
        self._batch = self._runner.sample(num_timesteps=steps)
        self._runner.get_metrics()
        timing: Timing = playing.result()
        return timing


class InProcess(_Ours):
    def __init__(self, workload: Workload, seed: int) -> None:
        super().__init__()
        model = workload.make_env()
        env = ExternalEnv(model.action_space, model.observation_space, max_backlog=20_000)
        self._serve(env, workload, seed)
        for _ in range(workload.idle_episodes):
            env.log_action(env.start_episode(), model.reset()[0], 0)
        self._play = functools.partial(Loop(workload, workload.episodes, seed).play, env)

    def iterate(self, steps: int) -> Timing:
        return self._sample_while(self._play, steps)

    @functools.cached_property
    def _learner(self) -> Any:
        return self._config.build_learner(env=self._runner.env)

    def learn(self) -> float:
        """Trains a copy, so that every back end goes on with the same weights."""
        learner, start = self._learner, perf_counter()
        learner.update(episodes=self._batch, num_epochs=_EPOCHS, minibatch_size=_MINIBATCH)
        return perf_counter() - start

    def soak(self, rounds: int, steps: int) -> list[float]:
        """The resident memory after each round, in MB. No episode has more than ten steps."""
        sizes = []
        for _ in range(rounds):
            for _ in range(steps // 640):
                self._sample_while(self._play, 640)
            gc.collect()
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
        return sizes


class Uncrowded(InProcess):
    def __init__(self, workload: Workload, seed: int) -> None:
        super().__init__(dataclasses.replace(workload, idle_episodes=0), seed)


class OverNetwork(_Ours):
    def __init__(self, mode: str, workload: Workload, seed: int) -> None:
        from external_env.net.server import PolicyServer

        super().__init__()
        clients = Clients(workload, seed, functools.partial(_connect, mode, seed))
        model = workload.make_env()
        server = PolicyServer(model.action_space, model.observation_space, port=0)
        self._serve(server, workload, seed)
        self._play = functools.partial(clients.play, server.address)

    def iterate(self, steps: int) -> Timing:
        return self._sample_while(self._play, steps)


def _connect(mode: str, seed: int, address: str, timing: Timing) -> Any:
    from external_env.net.client import PolicyClient
    from external_env.net.local_policy import LocalPolicy

    def add(seconds: float) -> None:
        timing.inference_s += seconds

    timed(LocalPolicy, "choose", add)
    return PolicyClient(address, mode, seed=seed)


class Stock(_Backend):
    """RLlib's own runner, stepping the plain envs. Its connectors count as batch building."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        super().__init__()
        config = _config(workload, seed).env_runners(num_envs_per_env_runner=workload.episodes)
        env = type(workload.make_env()) if workload.has_images else "CartPole-v1"
        self._runner = SingleAgentEnvRunner(config=config.environment(env))
        self._time(self._runner.module, "forward_exploration", "inference")
        self._time(self._runner.env, "step", "env")

    def iterate(self, steps: int) -> Timing:
        start = perf_counter()
        self._runner.sample(num_timesteps=steps)
        self._runner.get_metrics()
        self.seconds["batch_building"] += perf_counter() - start - sum(self.seconds.values())
        return Timing()


class Bare(_Backend):
    """The network and the env alone, with no checks and no training data: the limit."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from external_env.rllib import ExternalEnvRunner, _network

        super().__init__()
        model, self._draw = workload.make_env(), _network.draw_categorical
        env = ExternalEnv(model.action_space, model.observation_space)
        runner = ExternalEnvRunner(config=_config(workload, seed), env_creator=lambda _: env)
        self._network = _network.network_of(runner.module)
        self._loop = Loop(workload, workload.episodes, seed)
        self._time(self, "get_actions", "inference")

    def iterate(self, steps: int) -> Timing:
        return self._loop.play(self, steps)

    def start_episode(self) -> object:
        return object()

    def get_action(self, episode: object, observation: Any) -> int:
        return self.get_actions({episode: observation})[episode]

    def get_actions(self, observations: dict[object, Any]) -> dict[object, int]:
        actions, _ = self._draw(self._network(np.array(list(observations.values()), np.float32)))
        return dict(zip(observations, actions.tolist(), strict=True))

    def log_returns(self, episode: object, reward: float) -> None: ...
    def end_episode(self, episode: object, observation: Any) -> None: ...
