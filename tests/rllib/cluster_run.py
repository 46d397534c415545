"""APPO on two Ray nodes, with a runner killed midway. ``test_cluster`` runs this and judges it."""

import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import ray
from ray.cluster_utils import Cluster

from external_env.rllib import private_ray, recipe
from serving_adapters import SimpleServing

FOLDER, SEED = Path(sys.argv[1]), int(sys.argv[2])


class Witnessed(gym.Wrapper):
    """Writes a byte for each step, so that the count outlives its process."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self._file = os.open(FOLDER / f"steps-{os.getpid()}", os.O_CREAT | os.O_WRONLY)

    def step(self, action):
        result = super().step(action)
        os.write(self._file, b"|" if result[2] or result[3] else b".")
        return result


class Creator:
    def __new__(cls, context):
        return SimpleServing(Witnessed(), seed=SEED + context.worker_index)


def witnessed():
    return [file.read_text() for file in FOLDER.glob("steps-*")]


def mean_return():
    recent = [len(each) + 1 for steps in witnessed() for each in steps.split("|")[:-1][-25:]]
    return sum(recent) / max(len(recent), 100)


def look(algo, result):
    """Each runner answers once its samples are done, and is not asked for more meanwhile."""
    group = algo.env_runner_group
    runners = group.foreach_env_runner(
        lambda runner: (
            os.getpid(),
            ray.get_runtime_context().get_node_id(),
            runner._weights_seq_no,
        ),
        local_env_runner=False,
    )
    fetched = group.fetch_ready_async_reqs(tags="sample_get_state_and_metrics", timeout_seconds=60)
    return {
        "runners": runners,
        "counted": result["env_runners"]["num_env_steps_sampled_lifetime"],
        "in_flight": sum(len(e) for _, (episodes, *_) in fetched for e in ray.get(episodes)),
        "produced": sum(map(len, witnessed())),
    }


def train(algo, is_done):
    for _ in range(150):
        result = algo.train()
        if is_done():
            break
    return look(algo, result) | {"mean_return": mean_return()}


cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 3, "include_dashboard": False})
try:
    cluster.add_node(num_cpus=3)
    with private_ray(cluster.address):
        config = recipe("appo", seed=SEED).environment(Creator).env_runners(num_env_runners=4)
        algo = config.learners(num_aggregator_actors_per_learner=2).build_algo()
        before = train(algo, lambda: sum(map(len, witnessed())) > 4000)
        algo.train()
        os.kill(before["runners"][0][0], signal.SIGKILL)
        after = train(
            algo, lambda: sum(len(s) > 500 for s in witnessed()) == 5 and mean_return() >= 80
        )
        algo.stop()
finally:
    cluster.shutdown()
(FOLDER / "outcome.json").write_text(json.dumps([before, after]))
