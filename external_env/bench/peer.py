"""RLlib's own ``ExternalEnv`` and ``PolicyClient``. This runs on Ray 2.38, the last with both."""

import functools
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.env.external_env import ExternalEnv
from ray.rllib.env.policy_client import PolicyClient
from ray.rllib.env.policy_server_input import PolicyServerInput
from ray.rllib.evaluation.rollout_worker import RolloutWorker

from external_env.bench.loops import ClientLoops, Loop, Timing
from external_env.bench.workloads import Workload


class _Passive(ExternalEnv):
    def run(self) -> None:
        threading.Event().wait()


class _Persistent(PolicyClient):
    """With many clients, the server resets connections that it has had no time to accept."""

    def _send(self, data: Any) -> Any:
        for _ in range(20):
            with suppress(OSError):
                return super()._send(data)
        return super()._send(data)


class Peer:
    """Only its callers are timed, and not its last batch."""

    def __init__(self, mode: str, workload: Workload, seed: int) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        model, config = workload.make_env(), PPOConfig().debugging(seed=seed).framework("torch")
        config.env_runners(num_env_runners=0, enable_connectors=False, rollout_fragment_length=200)
        config.environment(
            observation_space=model.observation_space, action_space=model.action_space
        )
        env = None
        if mode == "in-process":
            env = _Passive(model.action_space, model.observation_space)
            self._play: Any = functools.partial(Loop(workload, 1, seed).play, env)
        else:
            clients = ClientLoops(workload, seed, lambda address, _: _Persistent(address, mode))
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            config.offline_data(input_=lambda io: PolicyServerInput(io, "127.0.0.1", port))
            self._play = functools.partial(clients.play, f"http://127.0.0.1:{port}")
        worker = RolloutWorker(
            env_creator=lambda _: env, default_policy_class=PPOTorchPolicy, config=config
        )
        threading.Thread(target=_sample_for_ever, args=(worker,), daemon=True).start()

    def iterate(self, steps: int) -> Timing:
        timing: Timing = self._play(steps)
        return timing


def _sample_for_ever(worker: Any) -> None:
    while True:
        worker.sample()
