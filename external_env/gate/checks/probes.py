"""Questions put to RLlib itself. They use none of our runners, and run from Ray 2.38 on."""

import importlib
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

from external_env.gate.checks import Verdict, expect
from external_env.gate.results import CheckResult, CheckStatus
from mock_envs import MockEnv, MockPolicy


def stock_external_env() -> None:
    with _failing_on_error():
        from ray.rllib.env.external_env import ExternalEnv
        from ray.rllib.evaluation.rollout_worker import RolloutWorker

        class Serving(ExternalEnv):
            def run(self) -> None:
                for _ in range(3):
                    episode = self.start_episode()
                    for _ in range(25):
                        self.get_action(episode, np.ones(1, np.float32))
                        self.log_returns(episode, 1.0)
                    self.end_episode(episode, np.ones(1, np.float32))

        config = _on_stack(AlgorithmConfig(), new=False)
        config.env_runners(rollout_fragment_length=40, batch_mode="complete_episodes")
        config.enable_connectors = False  # The only way that it ever worked; later, no setting.
        spaces = MockEnv(1)
        worker = RolloutWorker(
            env_creator=lambda _: Serving(spaces.action_space, spaces.observation_space),
            default_policy_class=MockPolicy,
            config=config,
        )
        steps = worker.sample().count
    expect("the steps in a batch", steps, 50)


def policy_server() -> None:
    wanted = {"policy_server_input": "PolicyServerInput", "policy_client": "PolicyClient"}
    with _failing_on_error():
        for module, name in wanted.items():
            getattr(importlib.import_module(f"ray.rllib.env.{module}"), name)


def old_stack_dqn() -> None:
    with _failing_on_error():
        config = _on_stack(DQNConfig(), new=False).environment("CartPole-v1")
        config.training(replay_buffer_config={"type": "MultiAgentPrioritizedReplayBuffer"})
        _build(config).stop()


def episode_return_mean() -> CheckResult:
    config = _on_stack(PPOConfig(), new=True).environment(_NumberedEpisodes)
    algo = _build(config.training(train_batch_size=10, minibatch_size=10, num_epochs=1))
    try:
        mean = [algo.train()["env_runners"]["episode_return_mean"] for _ in range(2)][-1]
    finally:
        algo.stop()
    if not 5.5 < mean < 15.6:
        raise Verdict(f"two iterations with the returns 1 to 10 and 11 to 20 gave {mean:g}")
    exact = {10.5: "a window", 15.5: "one iteration"}
    meaning = exact.get(round(mean, 3), "a window, unevenly")
    return CheckResult(CheckStatus.PASSED, values={"averages": meaning})


def offline_estimators() -> None:
    """Two-step episodes, uniform behaviour, reward = action: P(a=1) = 0.9 is worth 1.8."""
    if not hasattr(AlgorithmConfig(), "offline_evaluation_type"):
        raise Verdict("this release has no offline policy evaluation", CheckStatus.UNSUPPORTED)
    with tempfile.TemporaryDirectory() as folder, _failing_on_error():
        rows = _uniform_episodes(128)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{folder}/steps.parquet")
        for kind in "is", "pdis":
            if abs((value := _estimate(folder, kind, len(rows))) - 1.8) > 0.2:
                raise Verdict(f"the true value is 1.8, but {kind} gives {value:.1f}")


class _NumberedEpisodes(MockEnv):
    """The n-th episode has one step, which pays n."""

    def __init__(self, config: Any = None) -> None:
        super().__init__(1)
        self._number = 0

    def step(self, action: Any) -> Any:
        self._number += 1
        return np.ones(1, np.float32), float(self._number), True, False, {}


def _uniform_episodes(count: int) -> list[dict[str, Any]]:
    return [
        {
            "eps_id": f"e{number}",
            "obs": [1.0],
            "actions": action,
            "rewards": float(action),
            "new_obs": [1.0],
            "terminateds": t == 1,
            "truncateds": False,
            "action_logp": math.log(0.5),
        }
        for number in range(count)
        for t, action in enumerate(divmod(number % 4, 2))
    ]


def _estimate(folder: str, kind: str, num_rows: int) -> float:
    config = _on_stack(PPOConfig(), new=True).environment(_NumberedEpisodes).debugging(seed=0)
    config.offline_data(map_batches_kwargs={"concurrency": 1})
    config.reporting(metrics_num_episodes_for_smoothing=num_rows).evaluation(
        evaluation_config={"input_": [folder]},
        offline_evaluation_interval=1,
        offline_evaluation_type=kind,
        offline_eval_batch_size_per_runner=num_rows,
        dataset_num_iters_per_offline_eval_runner=1,
    )
    algo = _build(config)
    try:
        weights = algo.learner_group.get_weights()
        head = weights["default_policy"]
        head["pi.net.mlp.0.weight"] *= 0
        head["pi.net.mlp.0.bias"][:] = np.log([0.1, 0.9])
        algo.learner_group.set_weights(weights)
        (results,) = algo.evaluate_offline().values()
        return float(results["episode_return_mean"])
    finally:
        algo.stop()


def _on_stack(config: Any, *, new: bool) -> Any:
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    return config.environment(disable_env_checking=True).env_runners(num_env_runners=0)


def _build(config: Any) -> Any:
    return (getattr(config, "build_algo", None) or config.build)()


@contextmanager
def _failing_on_error() -> Iterator[None]:
    """An error from RLlib counts as the probe's result, and not as a fault of the probe."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        raise Verdict(f"{type(error).__name__}: {error}") from error
