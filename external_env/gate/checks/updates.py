"""What a few updates make of fixed weights and fixed data. The two sides' values are compared."""

import tempfile
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer, PrioritizedReplayBuffer

from external_env.gate.checks import Verdict, expect_close
from external_env.gate.checks._fixed_data import STEPS, fixed_config, with_falling_rate, with_filter
from external_env.gate.checks._repeatable import Training, in_one_batch, training
from external_env.gate.checks._targets import built
from external_env.gate.results import CheckResult, CheckStatus
from external_env.rllib import internals

_COLUMNS = ("advantages", "value_targets", "rewards", "new_obs", "terminateds", "action_logp")
_ITERATIONS = 2
_MOST_ITERATIONS_TO_SYNC = 300


def update(stack: str, algo: str, variant: str) -> CheckResult:
    config = in_one_batch(fixed_config(stack, algo, variant), STEPS)
    if (algo, variant) in (("ppo", "continuous"), ("dqn", "simple")):
        with_falling_rate(with_filter(config))
    if (algo, variant) == ("appo", "continuous"):
        with_falling_rate(config)
    return CheckResult(CheckStatus.PASSED, values=fingerprint(config))


def fingerprint(config: Any) -> dict[str, Any]:
    """Trains, saves, and trains on. Then it resumes from the checkpoint and does the same."""
    with tempfile.TemporaryDirectory() as folder:
        with training(config) as run:
            values: dict[str, Any] = {"targets start as copies": _targets_are_copies(run)}
            run.fix_weights()
            fixed = run.weights()
            _iterate(run)
            if run.weights() == fixed:
                raise Verdict("the weights did not change")
            values |= _first_batch(run) | _held(run, "after two updates")
            run.algo.save(folder)
            _iterate(run)
            values |= {f"term {name}": each for name, each in run.terms.items()}
            values |= _held(run, "after four updates")
        with training(config) as resumed:
            resumed.algo.restore(folder)
            _iterate(resumed)
            return values | _held(resumed, "after resuming")


def _iterate(run: Training) -> None:
    for _ in range(_ITERATIONS):
        run.train()


def _targets_are_copies(run: Training) -> bool:
    return set(run.weights(of_targets=True)) <= set(run.weights())


def _first_batch(run: Training) -> dict[str, Any]:
    if not run.batches:
        raise Verdict("no batch reached the loss")
    batch = run.batches[0]
    rows = np.flatnonzero(np.ravel(batch.get("loss_mask", np.ones(len(batch["rewards"])))))
    # The rows may have been shuffled, so each column is sorted on its own.
    return {
        name: sorted(
            np.reshape(batch[name], (np.size(batch["rewards"]), -1))[rows].sum(axis=1).tolist()
        )
        for name in _COLUMNS
        if isinstance(batch.get(name), np.ndarray)
    }


def _held(run: Training, when: str) -> dict[str, Any]:
    values = {
        f"weights {when}": run.weights(),
        f"target weights {when}": run.weights(of_targets=True),
    }
    if run.is_new and not getattr(run.algo.config, "vtrace", False):
        values[f"runner's weights {when}"] = _numbers(_weights_of(run.algo.env_runner))
    return {name: _thinned(each) for name, each in values.items() if each}


def _thinned(numbers: list[float]) -> list[float]:
    """Keeps a report small, however large a team's network is."""
    return numbers[:: len(numbers) // 500 + 1]


def _weights_of(runner: Any) -> dict[str, Any]:
    if hasattr(runner, "policy_map"):
        return dict(runner.get_policy().get_weights())
    return dict(runner.module.get_state(inference_only=True))


def _numbers(nest: Any) -> list[float]:
    return [number for leaf in tree.flatten(nest) for number in np.ravel(leaf).tolist()]


def _filter_of(runner: Any) -> list[float]:
    if hasattr(runner, "policy_map"):
        stats = runner.filters["default_policy"].running_stats
    else:
        connectors = internals.learning_filters(internals.env_to_module(runner).connectors)
        stats = internals.filter_of(connectors[0], None).running_stats
    return [float(stats.n), *stats.mean.tolist(), *stats.std.tolist()]


def remote(stack: str, algo_name: str) -> CheckResult:
    """What a runner in another process holds after the trainer has synced with it."""
    config = in_one_batch(fixed_config(stack, algo_name, "discrete"), STEPS)
    if algo_name == "impala":
        return _remote_in_time(config.training(broadcast_interval=1))
    with training(with_filter(config).env_runners(num_env_runners=1)) as run:
        run.fix_weights()
        for _ in range(3):
            run.train()
        group = run.algo.env_runner_group
        (held,) = group.foreach_env_runner(_weights_of, local_env_runner=False)
        trained = (
            run.learner.module["default_policy"].get_state()
            if run.is_new
            else run.algo.get_policy().get_weights()
        )
        for name in held.keys() & trained.keys():
            expect_close(f"the remote runner's {name}", held[name], trained[name])
        (seen,) = group.foreach_env_runner(_filter_of, local_env_runner=False)
        return CheckResult(
            CheckStatus.PASSED, values={"weights": run.weights(), "remote filter": seen}
        )


def _remote_in_time(config: Any) -> CheckResult:
    """IMPALA syncs whenever its learner's thread gets to it, so only the arrival is checked."""
    with built(config.env_runners(num_env_runners=1)) as algo:

        def held() -> list[float]:
            return _numbers(
                algo.env_runner_group.foreach_env_runner(_weights_of, local_env_runner=False)
            )

        algo.train()
        first = held()
        for _ in range(_MOST_ITERATIONS_TO_SYNC):
            algo.train()
            if held() != first:
                return CheckResult(CheckStatus.PASSED)
    raise Verdict(f"the remote runner got no new weights in {_MOST_ITERATIONS_TO_SYNC} iterations")


def squashed_actions(stack: str) -> CheckResult:
    """SAC's distribution, which has no closed form that every release follows."""
    inputs = np.random.RandomState(0).normal(0, 0.7, (5, 4)).astype(np.float32)
    with training(in_one_batch(fixed_config(stack, "sac", "continuous"), STEPS)) as run:
        distribution = run.distribution(inputs)
        greedy = run.greedy_action(distribution)
    logp = distribution.logp(torch.as_tensor(np.tanh(inputs[:, 2:])))
    return CheckResult(
        CheckStatus.PASSED, values={"greedy": _numbers(greedy), "logp": _numbers(logp.numpy())}
    )


def priorities(stack: str) -> CheckResult:
    """The importance weight of each step in a prioritised replay buffer, by the step's reward."""
    rewards = np.arange(1.0, 5.0)
    if stack == "new":
        buffer = PrioritizedEpisodeReplayBuffer(capacity=4, alpha=0.7)
        episode = SingleAgentEpisode(
            observations=[*rewards, 5.0],
            actions=[0] * 4,
            rewards=list(rewards),
            len_lookback_buffer=0,
        )
        buffer.add(episode)

        def draw() -> tuple[np.ndarray, np.ndarray]:
            drawn = buffer.sample(400, n_step=1, beta=0.6)
            weights = [each.get_extra_model_outputs("weights", -1) for each in drawn]
            return np.array([each.get_rewards(-1) for each in drawn]), np.array(weights)

        buffer.update_priorities(draw()[0] ** 2)
    else:
        buffer = PrioritizedReplayBuffer(capacity=4, alpha=0.7)
        for reward in rewards:
            buffer.add(SampleBatch({"rewards": np.array([reward])}))
        buffer.update_priorities(list(range(4)), rewards**2)

        def draw() -> tuple[np.ndarray, np.ndarray]:
            drawn = buffer.sample(400, beta=0.6)
            return drawn["rewards"], drawn["weights"]

    seen, weights = draw()
    if np.mean(seen == 4) < 2 * np.mean(seen == 1):  # It should be seven times as often.
        raise Verdict("a step with a high priority is not drawn more often")
    return CheckResult(
        CheckStatus.PASSED, values={"weights": [float(weights[seen == r][0]) for r in rewards]}
    )
