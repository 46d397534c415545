"""The checks that ``--quick`` leaves out: learning, checkpoints and speed."""

import functools
import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm

from external_env._loading import NamedServing
from external_env.gate.checks import Verdict, _targets
from external_env.gate.checks._outputs import actions_of
from external_env.gate.results import CheckResult, CheckStatus
from external_env.testing import assert_learns

# Acting at random gives 22. A sound run gets to 50 in under half of these steps, and most seeds
# must miss before the check fails.
_RETURN = 50
_MAX_STEPS = 20_000
_SEEDS = (0, 1, 2)
_MAJORITY = len(_SEEDS) // 2 + 1

_TIMED_STEPS = 600
_OBSERVATIONS = np.random.RandomState(0).normal(scale=3, size=(200, 4)).astype(np.float32)

_cartpole = functools.partial(gym.make, "CartPole-v1")


def learns(target: str, algo: str) -> CheckResult:
    adapter = "part-off-policy" if algo == "dqn" else "simple"
    steps, misses = [], []
    for seed in _SEEDS:
        try:
            steps.append(
                assert_learns(
                    functools.partial(_targets.driving, _cartpole, adapter),
                    stop_return=_RETURN,
                    max_steps=_MAX_STEPS,
                    algo=algo,
                    stack=_targets.stack_of(target),
                    seed=seed,
                    configure=lambda config: _targets.set_framework(config, target),
                )
            )
        except AssertionError as miss:
            misses.append(miss)
        if _MAJORITY in (len(steps), len(misses)):
            break
    if len(steps) < _MAJORITY:
        raise Verdict(f"{len(misses)} of {len(_SEEDS)} seeds missed. {misses[0]}")
    return CheckResult(CheckStatus.PASSED, f"a mean return of {_RETURN} after {steps} steps")


def checkpoint(
    target: str, algo_name: str, save_to: str | None = None, restore_from: str | None = None
) -> None:
    """Saves one and reads it back, or reads one that another side has saved."""
    folder = Path(save_to or restore_from or "")
    expected = folder / "greedy_actions.json"
    if save_to:
        serving = {"serving": "simple", "env": "CartPole-v1", "seed": 0}
        config = _targets.config_for(target, algo_name).environment(
            NamedServing, env_config=serving
        )
        with _targets.built(config) as algo:
            _targets.fix_weights(algo)  # Far from where a restore that loads nothing would start.
            algo.train()
            algo.save(str(folder))
            expected.write_text(json.dumps(actions_of(algo, _OBSERVATIONS).tolist()))
    try:
        algo = Algorithm.from_checkpoint(str(folder))
    except Exception as error:
        raise Verdict(f"it cannot be restored: {type(error).__name__}: {error}") from error
    try:
        changed = np.sum(actions_of(algo, _OBSERVATIONS) != json.loads(expected.read_text()))
    finally:
        algo.stop()
    if changed:
        raise Verdict(f"{changed} of {len(_OBSERVATIONS)} greedy actions differ")


def speed(target: str, *, uses_connectors: bool = False) -> CheckResult:
    env = _targets.driving(_cartpole)
    with _targets.rig(env, target, fragment_length=100, uses_connectors=uses_connectors) as rig:
        rig.runner.sample()
        start = time.perf_counter()
        for _ in range(_TIMED_STEPS // 100):
            rig.runner.sample()
        seconds = time.perf_counter() - start
    return CheckResult(CheckStatus.PASSED, values={"steps_per_s": _TIMED_STEPS / seconds})


def connector_speed(target: str) -> CheckResult:
    return speed(target, uses_connectors=True)
