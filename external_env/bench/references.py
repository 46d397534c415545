"""What our back ends are measured against."""

import dataclasses
from time import perf_counter
from typing import Any

import numpy as np

from external_env.bench.backends import BenchBackend, config_of, spaces_of
from external_env.bench.least_server import LeastClient, LeastServer
from external_env.bench.loops import ClientLoops, Loop, Timing
from external_env.bench.workloads import Workload
from external_env.env import ExternalEnv


class Stock(BenchBackend):
    """RLlib's own runner, stepping the plain envs. Its connectors count as batch building."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        super().__init__()
        config = config_of(workload, seed).env_runners(num_envs_per_env_runner=workload.episodes)
        if workload.task == "agents":
            self._runner = MultiAgentEnvRunner(config=config.environment(_stepped_team(workload)))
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


def _stepped_team(workload: Workload) -> type:
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class SteppedTeam(MultiAgentEnv):
        def __init__(self, config: Any = None) -> None:
            super().__init__()
            self._team = team = workload.make_env()
            self.possible_agents = self.agents = list(team.agents)
            self.observation_spaces = dict.fromkeys(self.agents, team.observation_space)
            self.action_spaces = dict.fromkeys(self.agents, team.action_space)

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self._team.reset()

        def step(self, actions: Any) -> Any:
            observations, rewards, is_over, _, _ = self._team.step(actions)
            return observations, rewards, {"__all__": is_over}, {"__all__": False}, {}

    return SteppedTeam


class Bare(BenchBackend):
    """The env, torch's own layers and a Gumbel-max draw, with no checks and no training data."""

    def __init__(self, workload: Workload, seed: int) -> None:
        import torch

        from external_env.rllib import ExternalEnvRunner

        super().__init__()
        env = ExternalEnv(*spaces_of(workload)[0])
        config = config_of(
            dataclasses.replace(workload, task="free", agents=0) if workload.agents else workload,
            seed,
        )
        self._torch, self._module = (
            torch,
            ExternalEnvRunner(config=config, env_creator=lambda _: env).module,
        )
        parts = self._module.encoder.actor_encoder, self._module.pi
        layers = [each for part in parts for each in part.modules() if not list(each.children())]
        self._layers = [each.net for each in parts] if workload.task == "images" else layers
        self._state: Any = None
        self._loop = Loop(workload, workload.episodes, seed)
        self._time(self, "choose", "inference")

    def iterate(self, steps: int) -> Timing:
        return self._loop.play(self, steps)

    def start_episode(self) -> object:
        self._state = None
        return object()

    def get_action(self, episode: object, observation: Any) -> Any:
        if isinstance(observation, dict):
            return self.get_actions(observation)
        return self.choose(observation[None])[0]

    def get_actions(self, observations: dict[object, Any]) -> dict[object, int]:
        actions = self.choose(np.array(list(observations.values())))
        return dict(zip(observations, actions, strict=True))

    def log_returns(self, episode: object, reward: float) -> None: ...
    def end_episode(self, episode: object, observation: Any) -> None: ...

    def choose(self, observations: np.ndarray) -> list[int]:
        with self._torch.inference_mode():
            logits = self._torch.from_numpy(observations)
            for layer in self._layers:
                if type(layer) is self._torch.nn.LSTM:
                    logits, self._state = layer(logits, self._state)
                else:
                    logits = layer(logits)
            actions: list[int] = (logits - logits.clone().exponential_().log_()).argmax(1).tolist()
        return actions


class BareNumpy(Bare):
    """The same in NumPy, which is faster on one row. That is the limit for one episode."""

    def __init__(self, workload: Workload, seed: int) -> None:
        from external_env.rllib.runners.new_stack.numpy_networks import mlp_of

        super().__init__(workload, seed)
        self._mlp: Any = mlp_of(self._module)
        self._rng = np.random.default_rng(seed)

    def choose(self, observations: np.ndarray) -> list[int]:
        logits, _ = self._mlp(observations, [])
        actions: list[int] = (logits + self._rng.gumbel(size=logits.shape)).argmax(1).tolist()
        return actions


class Least(BenchBackend):
    def __init__(self, workload: Workload, seed: int) -> None:
        super().__init__()
        self._clients = ClientLoops(workload, seed, LeastClient)
        self._server = LeastServer(BareNumpy(workload, seed).choose)

    def iterate(self, steps: int) -> Timing:
        return self._clients.play(str(self._server.port), steps)
