"""The two conformance checks."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym

from external_env import _loading
from external_env.env import ExternalEnv
from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.testing import _adapter_rules, _serving_rules
from external_env.testing._probe import Probes
from external_env.testing._report import ADAPTER_RULES, SERVING_RULES, Report, Result, summarise
from external_env.testing._trial import FRAGMENT_LENGTH, Trial, run_trial

_MODES = ("truncate_episodes", "complete_episodes")
_CALLS_PER_STEP = 3
_ADAPTER_STEPS = 1000


def check_serving_env(
    make: Callable[..., ExternalEnv],
    *,
    stacks: Sequence[str] = ("new", "old"),
    timeout_s: float = 10.0,
    max_steps: int = 5000,
    endless: bool = False,
) -> Report:
    """Judges a serving env with its own simulator, on real runners and a random policy.

    There is one trial for each stack and batch mode, each on a new env from ``make()``. It returns
    in bounded time whatever the env does, raises only on bad arguments, and starts no Ray.

    Args:
        make: Gets ``seed=0`` if it has that parameter, and ``{}`` if it needs an env config.
        stacks: Which of RLlib's API stacks to try.
        timeout_s: How long one trial may sample.
        max_steps: About how many steps one trial may take. An episode must end within them.
        endless: The episodes are not meant to end, so leave ``complete_episodes`` out.
    """
    findings: list[Result] = []
    for stack, mode in _plan(make, stacks, timeout_s, _MODES[:1] if endless else _MODES):
        trial = _run(lambda: _loading.build_alone(make, 0), stack, mode, timeout_s, max_steps)
        findings += _serving_rules.judge(trial)
        if _is_hopeless(trial):
            break
    return summarise(SERVING_RULES, findings)


def check_adapter(
    wrap: Callable[..., ExternalEnv],
    *,
    stacks: Sequence[str] = ("new", "old"),
    timeout_s: float = 10.0,
    action_space: gym.Space[Any] | None = None,
) -> Report:
    """Judges an adapter as ``check_serving_env`` does, and against what its envs really did.

    Args:
        wrap: ``wrap(env)`` returns an ``ExternalEnv`` that drives the gymnasium env. For more envs,
            ``copy.deepcopy`` it, or name the parameter ``env_creator`` to get a function instead.
        action_space: Of the envs; by default ``Discrete(3)``. They observe two numbers.
    """
    findings: list[Result] = []
    for stack, mode in _plan(wrap, stacks, timeout_s, _MODES):
        probes = Probes(action_space)
        build = functools.partial(_loading.build_adapter, wrap, probes.make, 0)
        trial = _run(build, stack, mode, timeout_s, _ADAPTER_STEPS)
        probes.retire()
        findings += _serving_rules.judge(trial)
        findings += _adapter_rules.judge(trial.told, probes)
        if _is_hopeless(trial):
            break
    return summarise(ADAPTER_RULES, findings)


def _plan(
    factory: object, stacks: Sequence[str], timeout_s: float, modes: Sequence[str]
) -> Iterator[tuple[str, str]]:
    if not callable(factory):
        raise ConfigurationError("Pass a class or a function that builds the env, not an env.")
    if not stacks or not set(stacks) <= {"new", "old"}:
        raise ConfigurationError(f"stacks is {stacks!r}. Pass a list of 'new', 'old' or both.")
    if not 0 < timeout_s < 1e6:
        raise ConfigurationError(f"timeout_s is {timeout_s!r}. Pass seconds above 0.")
    return itertools.product(stacks, modes)


def _run(build: Callable[[], Any], stack: str, mode: str, timeout_s: float, steps: int) -> Trial:
    with warnings.catch_warnings():
        # The rules report what these warn of, and the user's filters might make them errors.
        warnings.simplefilter("ignore", ExternalEnvWarning)
        return run_trial(build, stack, mode, timeout_s, _CALLS_PER_STEP * steps)


def _is_hopeless(trial: Trial) -> bool:
    """Whether the next trial would only wait just as long for the same failure."""
    is_stuck = trial.timed_out and sum(map(len, trial.batches)) < FRAGMENT_LENGTH
    return trial.env is None or is_stuck or trial.shutdown_problem is not None
