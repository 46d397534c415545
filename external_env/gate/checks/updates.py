"""What a few updates make of fixed weights and fixed data. The two sides' values are compared."""

import tempfile
from typing import Any

import numpy as np
import torch

from external_env.gate.checks import Verdict
from external_env.gate.checks._fixed_configs import fixed_config, with_falling_rate, with_filter
from external_env.gate.checks._fixed_steps import STEPS, FixedRequests
from external_env.gate.checks._outputs import numbers, weights_of
from external_env.gate.checks._repeatable import Training, in_one_batch, training
from external_env.gate.checks._targets import NeedsConnectors
from external_env.gate.results import CheckResult, CheckStatus
from external_env.rllib.runners.sampling import sampling_of

_COLUMNS = ("advantages", "value_targets", "rewards", "new_obs", "terminateds", "action_logp")
_ITERATIONS = 2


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
    batch = run.first_batch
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
        values[f"runner's weights {when}"] = numbers(weights_of(run.algo.env_runner))
    return {name: _thinned(each) for name, each in values.items() if each}


def _thinned(numbers: list[float]) -> list[float]:
    """Keeps a report small, however large a team's network is."""
    return numbers[:: len(numbers) // 500 + 1]


def squashed_actions(stack: str) -> CheckResult:
    """SAC's distribution, which has no closed form that every release follows."""
    inputs = np.random.RandomState(0).normal(0, 0.7, (5, 4)).astype(np.float32)
    with training(in_one_batch(fixed_config(stack, "sac", "continuous"), STEPS)) as run:
        distribution = run.distribution(inputs)
        greedy = run.greedy_action(distribution)
    logp = distribution.logp(torch.as_tensor(np.tanh(inputs[:, 2:])))
    return CheckResult(
        CheckStatus.PASSED, values={"greedy": numbers(greedy), "logp": numbers(logp.numpy())}
    )


def executed_actions(stack: str) -> CheckResult:
    """The greedy actions that a loop gets through RLlib's own distributions and connectors."""
    config = in_one_batch(fixed_config(stack, "ppo", "nested"), STEPS).callbacks(NeedsConnectors)
    with training(config.environment(FixedRequests).env_runners(explore=False)) as run:
        run.fix_weights()
        run.algo.env_runner.sample()
        executed = sampling_of(run.algo.env_runner).env.executed[:STEPS]
    return CheckResult(CheckStatus.PASSED, values={"executed actions": numbers(executed)})
