"""Writes the samples of Ray 2.38. Run it there: ``python tests/compat/ray_2_38.py FOLDER``."""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import ray
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.external_env import ExternalEnv
from ray.rllib.env.policy_client import PolicyClient
from ray.rllib.env.policy_server_input import PolicyServerInput
from ray.tune import register_env

NEST = Dict(level=Box(0, 100, (2,)), mode=Discrete(3))
VECTOR = Box(40, 80, (3,))


def loop(calls, space):
    while True:
        episode = calls.start_episode()
        for _ in range(5):
            calls.log_returns(episode, float(np.sum(calls.get_action(episode, space.sample()))))
        calls.end_episode(episode, space.sample())


class Plant(ExternalEnv):
    def run(self):
        loop(self, NEST)


def save(config, space, folder, start=lambda: None):
    config.training(train_batch_size=50, minibatch_size=25, lr=0.05, model={"fcnet_hiddens": [4]})
    algo = config.env_runners(num_env_runners=0, observation_filter="MeanStdFilter").build()
    start()
    algo.train()
    algo.save(str(folder))
    observations = [space.sample() for _ in range(20)]
    flatten, scale = (
        algo.env_runner.preprocessors["default_policy"],
        algo.env_runner.filters["default_policy"],
    )
    inputs = [scale(flatten.transform(each), update=False) for each in observations]
    actions = [algo.get_policy().compute_single_action(each, explore=False)[0] for each in inputs]
    document = {"observations": observations, "actions": actions}
    (folder / "outputs.json").write_text(json.dumps(document, default=lambda each: each.tolist()))


if __name__ == "__main__":
    ray.init(num_cpus=1, include_dashboard=False)
    register_env("plant", lambda _: Plant(Discrete(4), NEST))
    base = PPOConfig().env_runners(enable_connectors=False)
    save(base.copy().environment("plant"), NEST, Path(sys.argv[1], "external-env"))
    server = base.environment(None, observation_space=VECTOR, action_space=Box(-1, 1, (2,)))
    server.offline_data(input_=lambda context: PolicyServerInput(context, "127.0.0.1", 19938))

    def start_client():
        client = PolicyClient("http://127.0.0.1:19938", inference_mode="remote")
        threading.Thread(target=loop, args=(client, VECTOR), daemon=True).start()

    save(server, VECTOR, Path(sys.argv[1], "policy-server"), start_client)
