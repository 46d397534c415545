"""The three checks: of a serving env, of an adapter, and of a recording."""

import functools
import inspect
import itertools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym

from external_env import _loading
from external_env._spaces.sampling import MASK, require_mask
from external_env.env import ExternalEnv, state_of
from external_env.errors import ConfigurationError
from external_env.policy.loading import load_policy
from external_env.program import ProgramEnv
from external_env.testing._check_run import CheckRun
from external_env.testing._control import RandomChooser, RunControl, following
from external_env.testing._probe import Probes
from external_env.testing._recorded import read_recording
from external_env.testing._replay import Replays
from external_env.testing._report import (
    ADAPTER_RULES,
    DATA_RULES,
    SERVING_RULES,
    Report,
    Result,
    Status,
    not_exercised,
    passed,
)
from external_env.testing._reported import ReportedEpisode
from external_env.testing._rules import adapter, data, endings, experiments, protocol, rewards
from external_env.testing._rules import score as score_rule
from external_env.testing._steps import Steps, steps_by_spaces
from external_env.testing._summary import require_reasons, summarise

_MODES = ("truncate_episodes", "complete_episodes")
_ADAPTER_STEPS = 1000
_DEFAULT_STEPS = 3000
_MOST_STEPS = 100_000
# Unless it is told a number of steps, a check goes on for longer until so many episodes have ended.
_ENOUGH_EPISODES = 12
_LONGER = 8
_MOST_DELAY = 1000
# By default a run may take this long, as long as it makes a step every so often.
_RUN_S, _PATIENCE_S = 120.0, 10.0
# The experiments are many runs, and together they may take so many times as long as one.
_EXPERIMENTS = 5


def check_serving_env(
    make: Callable[..., ExternalEnv],
    *,
    steps: int | None = None,
    policy: Any = None,
    env_config: Mapping[str, Any] | None = None,
    expect: Mapping[str, str] | None = None,
    strict: bool = True,
    score: Callable[[Any], Any] | None = None,
    delay: int = 0,
    stacks: Sequence[str] = ("new", "old"),
    timeout_s: float | None = None,
    max_steps: int = 5000,
    endless: bool = False,
    mask: str = MASK,
) -> Report:
    """Checks that a serving env follows the protocol, and that its data can be learned from.

    It builds the env many times and runs its loop with random actions, so point it at a
    simulator and never at a live plant. It returns in bounded time whatever the loop does, and
    starts no Ray.

    Args:
        make: A class or function that builds the env. If it has a parameter ``seed``, the check
            also repeats runs and changes single actions.
        steps: How many steps the rules on the data get. By default that is 3,000, and more if
            episodes are long.
        policy: Chooses the actions in place of chance. It is a function from one agent's
            observation to its action, or anything that ``external-env evaluate`` takes.
        env_config: Is passed to a factory that takes an env config.
        expect: Accepts suspect findings. It maps the key that a finding shows, or the id of a
            rule with only one finding, to the reason why that is intended.
        strict: Count suspect rules as failures.
        score: Takes the env during ``end_episode``, and returns the simulator's own score for that
            episode, or a dict with each agent's. The returns must agree with it.
        delay: The system's dead time: how many steps pass before an action has any effect.
        stacks: The API stacks of RLlib whose runners sample the env.
        timeout_s: How long one run may take. By default that is two minutes, and a loop counts as
            stuck after 10 s without a step. The experiments together get five times as long.
        max_steps: An episode must end within about this many steps.
        endless: The episodes are not meant to end.
        mask: The key of the observation that says which actions are allowed.

    Returns:
        A report with a result for each rule.

    Raises:
        ConfigurationError: An argument is wrong. A fault of the env is reported, not raised.

    Example:
        >>> report = check_serving_env(Plant, expect={"observations-vary": "A fixed setpoint."})
        >>> report.raise_for_failures()
    """
    patience_s, timeout_s = (_PATIENCE_S, _RUN_S) if timeout_s is None else (timeout_s, timeout_s)
    _require_arguments(make, stacks, timeout_s)
    _require_sampling(steps, delay)
    if not (score is None or callable(score)):
        raise ConfigurationError("score must be a function that takes the env.")
    require_reasons(expect, SERVING_RULES)
    choose = (
        RandomChooser(mask=mask) if policy is None else following(load_policy(policy, mask=mask))
    )

    def build(seed: int) -> Any:
        return _loading.build_env(make, seed, env_config)

    new_run = functools.partial(
        CheckRun, choose, timeout_s=timeout_s, mask=mask, patience_s=patience_s
    )
    first = new_run(sampling_limit(steps, max_steps, endless), score=score)
    if first.run(lambda: build(0)).env is not None:
        require_mask(first.spaces, mask)
    findings = list(protocol.check(first))
    if not first.is_hopeless:
        # Many long episodes side by side would keep a runner from filling a batch of whole ones.
        is_fleet = _is_fleet(first, max_steps)
        modes = _MODES[:1] if endless or is_fleet else _MODES
        findings += [passed("episodes-fill")] * (is_fleet and first.control.num_ended > 0)
        for run in _on_runners(lambda: build(0), new_run, stacks, modes, max_steps):
            findings += protocol.check(run)
    if first.env is not None:
        findings += check_data(first, build, is_seeded=_loading.takes_seed(make), delay=delay)
    location = _location(first.env, make)
    results = summarise(SERVING_RULES, findings, expect, location, _obstacle(first))
    return Report(results, *_seen(first.reported), strict)


def sampling_limit(
    steps: int | None, max_steps: int, endless: bool
) -> Callable[[RunControl], bool]:
    def is_enough(control: RunControl) -> bool:
        has_episodes = steps or endless or control.num_ended >= _ENOUGH_EPISODES
        is_overdue = control.longest > max_steps and not control.num_ended
        wanted = steps or _DEFAULT_STEPS
        return control.num_steps >= wanted * (1 if has_episodes or is_overdue else _LONGER)

    return is_enough


def check_data(
    first: CheckRun, build: Callable[[int], Any], *, is_seeded: bool, delay: int = 0
) -> list[Result]:
    """Applies the rules on the data to a run, and makes the experiments if it can be repeated."""
    assert first.env is not None
    groups = _groups(first, delay)
    findings: list[Result] = []
    if not is_seeded:
        findings += experiments.left_out("It needs a factory with a parameter named seed.")
    elif groups and first.error is None and not first.is_hopeless:
        findings += experiments.check(Replays(build, first, groups, _EXPERIMENTS * first.timeout_s))
    if first.score is not None:
        findings += score_rule.check(first)
    has_effects = any(
        each.rule == "actions-matter" and each.status is not Status.NOT_EXERCISED
        for each in findings
    )
    findings += data.check(groups, knows_calls=True, infers_effects=not has_effects)
    if state_of(first.env).collector.episodes.timeout_s is None:
        findings += endings.check_closed(first.reported)
    is_random = isinstance(first.choose, RandomChooser)
    is_sparse = all(not steps.rewards.max() > 0 for steps in groups)
    if (
        is_random
        and is_sparse
        and groups
        and not (first.is_hopeless or any(map(rewards.has_signal, groups)))
    ):
        # Rare rewards may be found by a longer run that holds each action for a while.
        steps = _LONGER * min(first.control.num_steps, _DEFAULT_STEPS)
        longer = CheckRun(
            RandomChooser(is_sticky=True, mask=first.mask),
            lambda d: d.num_steps >= steps,
            first.timeout_s,
            patience_s=first.patience_s,
        )
        if longer.run(lambda: build(0)).env and any(map(rewards.has_signal, _groups(longer))):
            settled = "rewards-present", "rewards-vary"
            findings = [each for each in findings if each.rule not in settled]
            findings += map(passed, settled)
    return findings


def check_adapter(
    wrap: Callable[..., ExternalEnv],
    *,
    stacks: Sequence[str] = ("new", "old"),
    timeout_s: float = 10.0,
    action_space: gym.Space[Any] | None = None,
) -> Report:
    """Checks an adapter for gymnasium envs against what those envs really did.

    Args:
        wrap: ``wrap(env)`` returns an ``ExternalEnv`` that drives the gymnasium env. For more envs,
            ``copy.deepcopy`` it, or name the parameter ``env_creator`` to get a function instead.
        stacks: The API stacks of RLlib whose runners sample the adapter.
        timeout_s: How long one run may take.
        action_space: That of the envs, which observe two numbers. It defaults to ``Discrete(3)``.

    Returns:
        A report with a result for each rule.

    Example:
        >>> check_adapter(SimpleServing).raise_for_failures()
    """
    _require_arguments(wrap, stacks, timeout_s)
    findings: list[Result] = []
    probes: list[Probes] = []

    def build() -> Any:
        probes.append(Probes(action_space))
        return _loading.build_env(wrap, 0, None, probes[-1].make)

    new_run = functools.partial(CheckRun, None, timeout_s=timeout_s)
    for run in _on_runners(build, new_run, stacks, _MODES, _ADAPTER_STEPS):
        probes[-1].retire()
        findings += [*protocol.check(run), *adapter.check(run.reported, probes[-1])]
    return Report(summarise(ADAPTER_RULES, findings, None, _location(run.env, wrap), _failure(run)))


def check_recording(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    expect: Mapping[str, str] | None = None,
    strict: bool = True,
    delay: int = 0,
) -> Report:
    """Applies the rules on the data to a recording, such as that of a live plant.

    Args:
        path: A recording's folder, or one of its files.
        steps: How many steps to read from its start. It defaults to 24,000.
        expect: Accepts suspect findings, as in ``check_serving_env``.
        strict: Count suspect rules as failures.
        delay: The system's dead time: how many steps pass before an action has any effect.

    Returns:
        A report with a result for each rule. A finding names its episode and step.

    Raises:
        ConfigurationError: There is no recording at ``path``, or an argument is wrong.

    Example:
        >>> print(check_recording("steps"))
    """
    _require_sampling(steps, delay)
    require_reasons(expect, DATA_RULES)
    spaces, reported, has_last_observations = read_recording(
        path, steps or _LONGER * _DEFAULT_STEPS
    )
    groups = list(steps_by_spaces(spaces, reported, 0, delay))
    findings = [*data.check(groups, knows_calls=False, infers_effects=True)]
    findings += endings.check_closed(reported)
    if not has_last_observations:
        findings = [each for each in findings if each.rule != "last-observation"]
        findings.append(not_exercised("last-observation", "The imported log has none."))
    results = summarise(DATA_RULES, findings, expect, str(path), _too_few(reported))
    return Report(results, *_seen(reported), strict)


def _on_runners(
    build: Callable[[], Any],
    new_run: Callable[..., CheckRun],
    stacks: Sequence[str],
    modes: Sequence[str],
    steps: int,
) -> Iterator[CheckRun]:
    for stack, mode in itertools.product(stacks, modes):
        run = new_run(lambda d: d.num_steps > steps, stack=stack, batch_mode=mode).run(build)
        yield run
        if run.is_hopeless:
            return


def _seen(reported: Sequence[ReportedEpisode]) -> tuple[int, int]:
    """Counts the steps, and the episodes that have ended."""
    ended = {each.serial for each in reported if each.end}
    return sum(len(each.steps) for each in reported), len(ended)


def _failure(run: CheckRun) -> str:
    has_failed = run.error is not None or run.is_hopeless
    return "The loop did not get that far. Mend what failed first." if has_failed else ""


def _too_few(reported: Sequence[ReportedEpisode]) -> str:
    if (steps := _seen(reported)[0]) >= rewards.ENOUGH_STEPS:
        return ""
    return f"It needs at least {rewards.ENOUGH_STEPS} steps, and there were {steps}."


def _obstacle(run: CheckRun) -> str:
    """Returns what kept a run from exercising the rules, if anything did."""
    slow = f"The run's time was up after {_seen(run.reported)[0]:,} steps. Raise timeout_s."
    return _failure(run) or (slow if run.timed_out else _too_few(run.reported))


def _groups(run: CheckRun, delay: int = 0) -> list[Steps]:
    assert run.env is not None
    window = state_of(run.env).collector.episodes.reward_window
    return list(steps_by_spaces(run.spaces, run.reported, window, delay))


def _is_fleet(run: CheckRun, max_steps: int) -> bool:
    control = run.control
    is_slow_to_end = (control.steps_at_first_end or max_steps) > max_steps / 2
    is_shared = control.num_steps >= 2 * control.longest and control.longest <= max_steps
    return is_slow_to_end and is_shared and not endings.left_open(run.reported)


def _location(env: ExternalEnv | None, factory: Any) -> str:
    """Returns where the loop, or else the factory, is defined, for findings that have no call."""
    if isinstance(env, ProgramEnv):
        return f"the program `{env.command}`"
    for candidate in getattr(env, "run", None), factory, getattr(factory, "__init__", None):
        code = getattr(inspect.unwrap(candidate), "__code__", None) if callable(candidate) else None
        if code is not None and code is not ExternalEnv.run.__code__:
            return f"{code.co_filename}:{code.co_firstlineno}"
    return ""


def _require_arguments(factory: object, stacks: Sequence[str], timeout_s: float) -> None:
    if not callable(factory):
        raise ConfigurationError("Pass a class or a function that builds the env, not an env.")
    if not stacks or not set(stacks) <= {"new", "old"}:
        raise ConfigurationError(f"stacks is {stacks!r}. Pass a list of 'new', 'old' or both.")
    if not 0 < timeout_s < 1e6:
        raise ConfigurationError(f"timeout_s is {timeout_s!r}. Pass seconds above 0.")


def _require_sampling(steps: Any, delay: Any) -> None:
    if not (isinstance(delay, numbers.Integral) and 0 <= int(delay) <= _MOST_DELAY):
        raise ConfigurationError(f"delay is {delay!r}. Pass steps, from 0 to {_MOST_DELAY:,}.")
    if steps is not None and not (
        isinstance(steps, numbers.Integral) and 0 < int(steps) <= _MOST_STEPS
    ):
        raise ConfigurationError(f"steps is {steps!r}. Pass a number from 1 to {_MOST_STEPS:,}.")
