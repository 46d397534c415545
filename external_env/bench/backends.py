"""Our three back ends and the references. Each lives in a process of its own."""

import dataclasses
import functools
import gc
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from external_env.bench.loops import ClientLoops, Loop, Timing, timed
from external_env.bench.workloads import Team, Workload
from external_env.env import ExternalEnv, state_of
from external_env.multi_agent import ExternalMultiAgentEnv

# A learner's pass over a batch, which is the same whatever sampled it.
_EPOCHS, _MINIBATCH = 1, 256


def _config(workload: Workload, seed: int) -> Any:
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
    if workload.task == "images":
        return config
    return config.rl_module(model_config={"fcnet_hiddens": list(workload.hiddens)})


def _spaces(workload: Workload) -> tuple[tuple[Any, Any], dict[str, Any]]:
    """Returns the first two arguments of an env or a server, and those for many agents."""
    model = workload.make_env()
    agents = {"agents": model.agents} if workload.task == "agents" else {}
    return (model.action_space, model.observation_space), agents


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
        from external_env import rllib
        from external_env.rllib.runners.sampling import sampling_of

        is_team = workload.task == "agents"
        kind = rllib.ExternalMultiAgentEnvRunner if is_team else rllib.ExternalEnvRunner
        self._env, self._config = env, _config(workload, seed)
        self._runner: Any = kind(config=self._config, env_creator=lambda _: env)
        self._runner.sample(num_timesteps=0)
        policy = sampling_of(self._runner).policy
        self._time(policy, "compute_actions", "inference")
        self._time(policy, "to_samples", "batch_building")
        self._time(self._runner, "_log_metrics", "batch_building")
        self._time(self._runner, "get_metrics", "batch_building")
        self._thread = ThreadPoolExecutor(1)

    def _sample_while(self, play: Any, steps: int) -> Timing:
        playing = self._thread.submit(play, steps)
        playing.add_done_callback(lambda done: self._env.close() if done.exception() else None)
        self._batch = self._runner.sample(num_timesteps=steps)
        self._runner.get_metrics()
        timing: Timing = playing.result()
        return timing


class InProcess(_Ours):
    def __init__(self, workload: Workload, seed: int, **options: Any) -> None:
        super().__init__()
        model, (spaces, agents) = workload.make_env(), _spaces(workload)
        kind: Any = ExternalMultiAgentEnv if agents else ExternalEnv
        env = kind(*spaces, max_backlog=20_000, **agents, **options)
        self._serve(env, workload, seed)
        self._learns = workload.algo == "ppo" and workload.task in ("cartpole", "images")
        for _ in range(workload.idle_episodes):
            env.log_action(env.start_episode(), model.reset()[0], 0)
        self._play = functools.partial(Loop(workload, workload.episodes, seed).play, env)

    def iterate(self, steps: int) -> Timing:
        return self._sample_while(self._play, steps)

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

    def soak(self, rounds: int, steps: int) -> tuple[list[float], float]:
        """Returns the resident memory after each round in MB, and the longest pause in ms.

        No episode has more than ten steps. A pause is one pass of Python's garbage collector.
        """
        sizes, times = [], []
        gc.callbacks.append(lambda *_: times.append(perf_counter()))
        for _ in range(rounds):
            for _ in range(steps // 640):
                self._sample_while(self._play, 640)
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
        gc.callbacks.pop()
        pauses = [stop - start for start, stop in zip(times[::2], times[1::2], strict=True)]
        return sizes, 1000 * max(pauses, default=0.0)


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
        spaces, agents = _spaces(workload)
        server = PolicyServer(*spaces, port=0, **agents)
        self._serve(server, workload, seed)
        self._play = functools.partial(clients.play, server.address)

    def iterate(self, steps: int) -> Timing:
        return self._sample_while(self._play, steps)


def _connect(mode: str, seed: int, address: str, timing: Timing) -> Any:
    from external_env._inference.actor import Actor
    from external_env.net.client import PolicyClient

    def add(seconds: float) -> None:
        timing.inference_s += seconds

    timed(Actor, "act", add)
    return PolicyClient(address, mode, seed=seed)


class Stock(_Backend):
    """RLlib's own runner, stepping the plain envs. Its connectors count as batch building."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        super().__init__()
        config = _config(workload, seed).env_runners(num_envs_per_env_runner=workload.episodes)
        if workload.task == "agents":
            self._runner = MultiAgentEnvRunner(config=config.environment(_stepped_team()))
        else:
            env: Any = (
                "CartPole-v1" if workload.task == "cartpole" else lambda _: workload.make_env()
            )
            self._runner = SingleAgentEnvRunner(config=config.environment(env))
        self._time(self._runner.module, "forward_exploration", "inference")
        self._time(self._runner.env, "step", "env")

    def iterate(self, steps: int) -> Timing:
        start = perf_counter()
        self._runner.sample(num_timesteps=steps)
        self._runner.get_metrics()
        self.seconds["batch_building"] += perf_counter() - start - sum(self.seconds.values())
        return Timing()


def _stepped_team() -> type:
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class SteppedTeam(MultiAgentEnv):
        def __init__(self, config: Any = None) -> None:
            super().__init__()
            self._team, self.agents = Team(), list(Team.agents)
            self.possible_agents = self.agents
            self.observation_spaces = dict.fromkeys(self.agents, Team.observation_space)
            self.action_spaces = dict.fromkeys(self.agents, Team.action_space)

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self._team.reset()

        def step(self, actions: Any) -> Any:
            observations, rewards, is_over, _, _ = self._team.step(actions)
            return observations, rewards, {"__all__": is_over}, {"__all__": False}, {}

    return SteppedTeam


class Bare(_Backend):
    """The env, torch's own layers and a Gumbel-max draw, with no checks and no training data."""

    def __init__(self, workload: Workload, seed: int) -> None:
        import torch

        from external_env.rllib import ExternalEnvRunner

        super().__init__()
        env = ExternalEnv(*_spaces(workload)[0])
        runner = ExternalEnvRunner(config=_config(workload, seed), env_creator=lambda _: env)
        self._torch, self._module = torch, runner.module
        parts = runner.module.encoder.actor_encoder, runner.module.pi
        layers = [each for part in parts for each in part.modules() if not list(each.children())]
        self._layers = (
            torch.nn.Sequential(*layers)
            if workload.task != "images"
            else torch.nn.Sequential(*(p.net for p in parts))
        )
        self._loop = Loop(workload, workload.episodes, seed)
        self._time(self, "_choose", "inference")

    def iterate(self, steps: int) -> Timing:
        return self._loop.play(self, steps)

    def start_episode(self) -> object:
        return object()

    def get_action(self, episode: object, observation: Any) -> int:
        return self._choose(observation[None])[0]

    def get_actions(self, observations: dict[object, Any]) -> dict[object, int]:
        actions = self._choose(np.array(list(observations.values())))
        return dict(zip(observations, actions, strict=True))

    def log_returns(self, episode: object, reward: float) -> None: ...
    def end_episode(self, episode: object, observation: Any) -> None: ...

    def _choose(self, observations: np.ndarray) -> list[int]:
        with self._torch.inference_mode():
            logits = self._layers(self._torch.from_numpy(observations))
            actions: list[int] = (logits - logits.clone().exponential_().log_()).argmax(1).tolist()
        return actions


class BareNumpy(Bare):
    """The same in NumPy, which is faster on one row. That is the limit for one episode."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from external_env.rllib.runners.new_stack.numpy_networks import mlp_of

        super().__init__(workload, seed)
        self._mlp: Any = mlp_of(self._module)
        self._rng = np.random.default_rng(seed)

    def _choose(self, observations: np.ndarray) -> list[int]:
        logits, _ = self._mlp(observations, [])
        actions: list[int] = (logits + self._rng.gumbel(size=logits.shape)).argmax(1).tolist()
        return actions
