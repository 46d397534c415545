"""Our back ends. Each lives in a process of its own."""

import dataclasses
import functools
import gc
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

from external_env.bench.loops import ClientLoops, Loop, Timing, timed
from external_env.bench.workloads import Workload
from external_env.env import ExternalEnv, state_of
from external_env.multi_agent import ExternalMultiAgentEnv

# A learner's pass over a batch, which is the same whatever sampled it.
_EPOCHS, _MINIBATCH = 1, 256


def config_of(workload: Workload, seed: int) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig

    from external_env.rllib import DQNConfig, recipes

    config = (DQNConfig if workload.algo == "dqn" else PPOConfig)()
    config.debugging(seed=seed).env_runners(num_env_runners=0)
    if workload.task == "dict":
        config.env_runners(env_to_module_connector=recipes.flatten_unless_box)
    if workload.task == "agents":
        config.multi_agent(
            policies={recipes.SHARED_POLICY}, policy_mapping_fn=recipes.shared_policy
        )
    if workload.variant == "callback":
        config.callbacks(on_episode_end=_note_length)
    if workload.task == "images":
        return config
    model = {"fcnet_hiddens": list(workload.hiddens), "use_lstm": workload.variant == "lstm"}
    return config.rl_module(model_config=model)


def _note_length(*, episode: Any, metrics_logger: Any, **_: Any) -> None:
    metrics_logger.log_value("length", len(episode))


def spaces_of(workload: Workload) -> tuple[tuple[Any, Any], dict[str, Any]]:
    """Returns the first two arguments of an env or a server, and those for many agents."""
    model = workload.make_env()
    agents = {"agents": model.agents} if workload.task == "agents" else {}
    return (model.action_space, model.observation_space), agents


class BenchBackend:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def iterate(self, steps: int) -> Timing:
        raise NotImplementedError

    def _time(self, owner: Any, name: str, phase: str) -> None:
        def add(seconds: float) -> None:
            self.seconds[phase] += seconds

        timed(owner, name, add)


class _Ours(BenchBackend):
    _play: Any

    def _serve(self, env: ExternalEnv, workload: Workload, seed: int) -> None:
        from external_env import rllib
        from external_env.rllib.runners.sampling import sampling_of

        is_team = workload.task == "agents"
        kind = rllib.ExternalMultiAgentEnvRunner if is_team else rllib.ExternalEnvRunner
        self._env, self._config = env, config_of(workload, seed)
        self._runner: Any = kind(config=self._config, env_creator=lambda _: env)
        self._runner.sample(num_timesteps=0)
        self._watch(sampling_of(self._runner).policy)
        self._time(self._runner, "_log_metrics", "batch_building")

    def iterate(self, steps: int) -> Timing:
        return self._sample_while(self._play, steps)

    def _watch(self, policy: Any) -> None:
        self._time(policy, "compute_actions", "inference")
        self._time(policy, "to_samples", "batch_building")
        self._time(self._runner, "get_metrics", "batch_building")
        self._thread = ThreadPoolExecutor(1)

    def _sample(self, steps: int) -> Any:
        return self._runner.sample(num_timesteps=steps)

    def _sample_while(self, play: Any, steps: int) -> Timing:
        playing = self._thread.submit(play, steps)
        playing.add_done_callback(lambda done: self._env.close() if done.exception() else None)
        self._batch = self._sample(steps)
        self._runner.get_metrics()
        timing: Timing = playing.result()
        return timing


class InProcess(_Ours):
    def __init__(self, workload: Workload, seed: int, **options: Any) -> None:
        super().__init__()
        model, (spaces, agents) = workload.make_env(), spaces_of(workload)
        kind: Any = ExternalMultiAgentEnv if agents else ExternalEnv
        env = kind(*spaces, max_backlog=20_000, **agents, **options)
        self._serve(env, workload, seed)
        self._learns = workload.algo == "ppo" and workload.task in ("cartpole", "images")
        for _ in range(workload.idle_episodes):
            env.log_action(env.start_episode(), model.reset()[0], 0)
        self._play = functools.partial(Loop(workload, workload.episodes, seed).play, env)

    @functools.cached_property
    def _learner(self) -> Any:
        return self._config.build_learner(env=self._runner.env)

    def learn(self) -> float | None:
        """Trains a copy, so that every back end goes on with the same weights."""
        if not self._learns:
            return None
        learner, start = self._learner, perf_counter()
        learner.update(episodes=self._batch, num_epochs=_EPOCHS, minibatch_size=_MINIBATCH)
        return perf_counter() - start

    def soak(self, rounds: int, steps: int, batch: int) -> tuple[list[float], float]:
        """Returns the resident memory after each round in MB, and the longest pause in ms.

        A pause is one pass of Python's garbage collector.
        """
        sizes, times = [], []
        gc.callbacks.append(lambda *_: times.append(perf_counter()))
        for _ in range(rounds):
            for _ in range(steps // batch):
                self._sample_while(self._play, batch)
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
        gc.callbacks.pop()
        pauses = [stop - start for start, stop in zip(times[::2], times[1::2], strict=True)]
        return sizes, 1000 * max(pauses, default=0.0)


class OnRolloutWorker(_Ours):
    def __init__(self, workload: Workload, seed: int) -> None:
        from ray.rllib.algorithms.ppo import PPOTorchPolicy

        from external_env.rllib import ExternalRolloutWorker
        from external_env.rllib.runners.sampling import sampling_of

        super().__init__()
        self._env = env = ExternalEnv(*spaces_of(workload)[0])
        config = config_of(workload, seed).env_runners(rollout_fragment_length=workload.steps)
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
        self._runner = ExternalRolloutWorker(
            env_creator=lambda _: env, config=config, default_policy_class=PPOTorchPolicy
        )
        self._watch(sampling_of(self._runner).policy)
        self._play = functools.partial(Loop(workload, workload.episodes, seed).play, env)

    def _sample(self, steps: int) -> Any:
        return self._runner.sample()


class Recorded(InProcess):
    """Each iteration lasts until its steps are on the disk."""

    def __init__(self, workload: Workload, seed: int) -> None:
        super().__init__(workload, seed, record_to=tempfile.mkdtemp(dir="."))

    def iterate(self, steps: int) -> Timing:
        timing = super().iterate(steps)
        state_of(self._env).collector.flush_recorder()
        return timing


class Uncrowded(InProcess):
    def __init__(self, workload: Workload, seed: int) -> None:
        super().__init__(dataclasses.replace(workload, idle_episodes=0), seed)


class OverNetwork(_Ours):
    def __init__(self, mode: str, workload: Workload, seed: int) -> None:
        from external_env.net.server import PolicyServer

        super().__init__()
        clients = ClientLoops(workload, seed, functools.partial(_connect, mode, seed))
        spaces, agents = spaces_of(workload)
        server = PolicyServer(*spaces, port=0, **agents)
        self._serve(server, workload, seed)
        self._play = functools.partial(clients.play, server.address)


def _connect(mode: str, seed: int, address: str, timing: Timing) -> Any:
    from external_env._inference.actor import Actor
    from external_env.net.client import PolicyClient

    def add(seconds: float) -> None:
        timing.inference_s += seconds

    timed(Actor, "act", add)
    return PolicyClient(address, mode, seed=seed).__enter__()  # As in a `with` block.
