"""The rules on the protocol: the order of calls, their values, the batches and the shutdown."""

import dataclasses
import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tree

import external_env
from external_env import errors
from external_env._inference.action_scale import ActionScale
from external_env._messages import brief, describe
from external_env._spaces.layout import ValidationError
from external_env._spaces.spaces import Spaces
from external_env._spaces.validation import Validator
from external_env.program import ProgramEnv
from external_env.testing._call_log import Entry, show
from external_env.testing._check_run import FRAGMENT_LENGTH, CheckRun
from external_env.testing._report import Result, failed, passed
from external_env.testing._reported import ReportedStep, addressed, by_agent
from external_env.testing._rig import SampledStep

_ORDER_ERRORS = (
    errors.UnknownEpisode,
    errors.DuplicateEpisode,
    errors.EpisodeBusy,
    errors.UnknownAgent,
)


def check(run: CheckRun) -> Iterator[Result]:
    if run.env is None:
        actual = describe(run.error) if run.error else f"nothing after {run.patience_s:g} s"
        result = failed(
            "builds",
            "a new ExternalEnv from each call of the factory",
            actual,
            "Build the env inside the factory, call super().__init__(action_space, "
            "observation_space), and leave the loop to run().",
        )
        yield _with_traceback(result, run.error)
        return
    yield passed("builds")
    for rule in _loop_runs, _call_order, _returns, _spaces, _batches, _logs, _shutdown:
        yield from rule(run)


def _loop_runs(run: CheckRun) -> Iterator[Result]:
    if run.error is not None:
        cause = run.error.__cause__ or run.error
        is_program = isinstance(cause, errors.ProgramFailed)
        result = failed(
            "loop-runs",
            "the program acts, and goes on or exits with 0"
            if is_program
            else "run() goes on, or returns",
            str(cause) if is_program else describe(cause),
            "An error in the program, after the call in the trace."
            if is_program
            else "An error in the loop or the simulator. The trace ends where it was raised.",
            run.log.entries[-1:],
        )
        yield _with_traceback(result, cause)
    elif run.log.entries:
        yield passed("loop-runs")


def _with_traceback(result: Result, error: BaseException | None) -> Result:
    """Adds the last two lines of the user's code that the error went through."""
    ours = str(Path(external_env.__file__).parent / "_")[:-1]
    frames = traceback.extract_tb(error.__traceback__) if error else []
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    lines = tuple(f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in theirs[-2:])
    location = f"{theirs[-1].filename}:{theirs[-1].lineno}" if theirs else result.location
    return dataclasses.replace(result, trace=result.trace + lines, location=location)


def _call_order(run: CheckRun) -> Iterator[Result]:
    entries = run.log.entries
    for i, entry in enumerate(entries):
        if isinstance(entry.error, _ORDER_ERRORS) or type(entry.error) is errors.InvalidCall:
            ids = [repr(episode_id) for episode_id, _, _ in addressed(entry)]
            earlier = (
                other
                for other in reversed(entries[:i])
                if any(repr(episode_id) in ids for episode_id, _, _ in addressed(other))
            )
            yield failed(
                "call-order",
                "start_episode, then actions and their rewards, then end_episode",
                describe(entry.error),
                "The loop keeps an id after end_episode, skips start_episode or end_episode, or "
                "shares an episode between threads.",
                ([*itertools.islice(earlier, 1), entry]),
            )
            return
    if any(episode.steps for episode in run.reported):
        yield passed("call-order")


def _returns(run: CheckRun) -> Iterator[Result]:
    for entry in run.log.entries:
        if isinstance(entry.error, errors.InvalidReward | errors.InvalidInfo):
            yield failed(
                "returns-valid",
                "one finite number, and a dict or None",
                describe(entry.error),
                "A division by zero or a missing reading, the arguments are in the wrong order, or "
                "a late reward has missed the reward_window.",
                ([entry]),
            )
            break
    for episode in run.reported:
        # A game may end before the agent's first move, and then no step could get the reward.
        if episode.early_rewards and episode.steps:
            yield failed(
                "reward-follows-action",
                "get_action or log_action, then log_returns",
                "log_returns came first, so its reward belongs to no step",
                "The loop logs each reward before the next action rather than after its own, or "
                "logs the last reward after starting the next episode.",
                ([episode.start, episode.early_rewards[0]]),
            )
            break
    if any(e.name == "log_returns" and e.error is None for e in run.log.entries):
        yield from map(passed, ["returns-valid", "reward-follows-action"])


def _spaces(run: CheckRun) -> Iterator[Result]:
    entries = run.log.entries
    observed, logged = [], []
    for entry in entries:
        if entry.name not in ("start_episode", "log_returns"):
            for _, observation, action in addressed(entry):
                observed.append((entry, observation))
                logged += [(entry, action)] * (entry.name == "log_action")
    yield from _in_space("observation", run.spaces, observed)
    yield from _in_space("action", run.spaces, logged)


def _in_space(what: str, spaces: Spaces, given: list[tuple[Entry, Any]]) -> Iterator[Result]:
    rule = f"{what}s-in-space"
    refusal = errors.InvalidAction if what == "action" else errors.InvalidObservation
    own = {key: getattr(pair, what) for key, pair in spaces.pairs.items()}
    readers = {key: Validator(getattr(each, what)).check for key, each in spaces.layouts.items()}
    for entry, passed_value in given:
        problems: list[str] = []
        key = next(iter(own))
        for agent, value in by_agent(entry, passed_value).items():
            if spaces.key(agent) in own and not problems:
                try:
                    readers[key := spaces.key(agent)](value, problems)
                except ValidationError as mismatch:
                    problems.append(str(mismatch))
        if isinstance(entry.error, refusal):
            problems.append(str(entry.error))
        if problems:
            yield failed(
                rule,
                f"an {what} in {brief(own[key])}",
                problems[0],
                "action_logp is the log of the probability, and not the probability itself."
                if "action_logp" in problems[0]
                else f"The {what} is in another unit, the declared {what}_space is too narrow or "
                "has another shape, or the two spaces are swapped: action_space comes first.",
                ([entry]),
            )
            return
    if given:
        yield passed(rule)


def _batches(run: CheckRun) -> Iterator[Result]:
    if run.stack is None:
        if run.is_stuck:
            yield _starved("fragments-fill", run)
        return
    whole = run.batch_mode == "complete_episodes"
    rule = "episodes-fill" if whole else "fragments-fill"
    trained = [episode for episode in run.reported if episode.is_trained_on]
    sizes = [len(batch) for batch in run.batches]
    # Closing the env hands over what is left, which proves nothing.
    if whole:
        supplied = any(episode.steps and episode.end for episode in trained)
    else:
        supplied = FRAGMENT_LENGTH in sizes or (run.loop_returned and bool(sizes))
    if not supplied:
        if run.error is None:
            yield _starved(rule, run)
        return
    full = sizes[:-1]  # The last may be what was left.
    if whole:
        wanted = f"whole episodes, {FRAGMENT_LENGTH} steps or more in each batch"
        right = all(size >= FRAGMENT_LENGTH for size in full) and all(map(_is_whole, run.batches))
    else:
        wanted, right = f"{FRAGMENT_LENGTH} steps in each batch", set(full) <= {FRAGMENT_LENGTH}
    strays = [step for step in _strays(run) if not step.logged]
    if right and not strays:
        yield passed(rule)
    else:
        actual = f"a step that was never reported: {strays[0]}" if right else f"batches of {sizes}"
        yield failed(rule, wanted, actual, _runner_at_fault(run))


def _is_whole(batch: list[SampledStep]) -> bool:
    grouped = itertools.groupby(batch, lambda step: (step.episode, step.agent))
    episodes = [list(steps) for _, steps in grouped]
    return all(
        [step.t for step in steps] == list(range(len(steps)))
        and (steps[-1].terminated or steps[-1].truncated)
        for steps in episodes
    )


def _starved(rule: str, run: CheckRun) -> Result:
    entries = [e for e in run.log.entries if not isinstance(e.error, errors.EnvClosed)]
    steps = sum(len(episode.complete_steps) for episode in run.reported)
    if not entries and isinstance(run.env, ProgramEnv):
        cause = (
            "The program makes no call. It must connect to EXTERNAL_ENV_ADDRESS. If it is just "
            "slow to start, raise the check's own --timeout (timeout_s in Python)."
        )
    elif not entries:
        cause = "The loop makes no call. It belongs in a method named run()."
    elif not any(episode.is_trained_on for episode in run.reported):
        cause = "Every episode has training_enabled=False."
    elif rule == "episodes-fill" and steps >= FRAGMENT_LENGTH:
        cause = (
            "The loop never calls end_episode. If its episodes are just long, raise max_steps and "
            "timeout_s; if they are meant to be endless, say endless=True."
        )
    elif run.timed_out:
        cause = (
            "The loop is stuck after the call in the trace. If it is just slow, raise timeout_s."
        )
    else:
        cause = "No step completes: each action needs a next observation in the same episode."
    wanted = "an episode that ends" if rule == "episodes-fill" else f"{FRAGMENT_LENGTH} steps"
    when = f"{run.patience_s:g} s" if run.timed_out else f"{len(entries):,} calls"
    actual = f"no batch to train on after {when}, with {steps:,} steps reported"
    if isinstance(run.env, ProgramEnv) and run.env.latest_output:
        actual = "\n  ".join([f"{actual}. The program's output ends with:", *run.env.latest_output])
    return failed(rule, wanted, actual, cause, (entries[-1:]))


def _logs(run: CheckRun) -> Iterator[Result]:
    rule, wanted = "logged-actions-kept", "each logged action in the batch, with its observation"
    if run.swallowed_logs:
        yield failed(
            rule,
            wanted,
            "the call never reached ExternalEnv.log_action",
            "The subclass overrides log_action, and does not call super().log_action.",
            (run.swallowed_logs[:1]),
        )
    elif strays := [step for step in _strays(run) if step.logged]:
        actual = f"action {show(strays[0].action)} at {show(strays[0].observation)}, never logged"
        yield failed(rule, wanted, actual, _runner_at_fault(run))
    elif any(step.logged for batch in run.batches for step in batch):
        yield passed(rule)


def _strays(run: CheckRun) -> Iterator[SampledStep]:
    """Sampled steps that the loop did not report, or not as often."""
    if not run.batches:
        return
    spaces = run.spaces
    tools = {
        key: (
            Validator(layouts.observation),
            Validator(layouts.action),
            ActionScale(layouts.action, normalize=True),
        )
        for key, layouts in spaces.layouts.items()
    }

    def key_of_reported(agent: Any, step: ReportedStep) -> bytes:
        seen, done, scale = tools[spaces.key(agent)]
        action = (
            done.layout.nest(scale.to_policy(done.check(step.action, []))) if step.is_logged else ()
        )
        observations = [
            seen.layout.nest(seen.check(o, [])) for o in (step.observation, step.next_observation)
        ]
        return _key(agent, observations, action)

    rewards: dict[bytes, list[np.float32 | None]] = defaultdict(list)
    for episode in run.reported:
        # Which step a reward from another thread lands on depends on timing that we cannot see.
        in_order = len({entry.thread for step in episode.steps for entry in step.entries}) == 1
        for step in episode.complete_steps if episode.is_trained_on else ():
            rewards[key_of_reported(episode.agent, step)].append(
                np.float32(step.reward) if in_order else None
            )
    for sampled in itertools.chain(*run.batches):
        action = sampled.action if sampled.logged else ()
        candidates = rewards[
            _key(sampled.agent, [sampled.observation, sampled.next_observation], action)
        ]
        matches = [r for r in (np.float32(sampled.reward), None) if r in candidates]
        if matches:
            candidates.remove(matches[0])
        else:
            yield sampled


def _key(agent: Any, *nests: Any) -> bytes:
    return str(agent).encode() + b"".join(
        np.asarray(leaf, np.float32).tobytes() for leaf in tree.flatten(nests)
    )


def _runner_at_fault(run: CheckRun) -> str:
    return (
        f"Not your loop: the runner for the {run.stack} API stack has changed the data. Check "
        "that this Ray release is supported."
    )


def _shutdown(run: CheckRun) -> Iterator[Result]:
    if run.shutdown_problem is None:
        yield passed("clean-shutdown")
        return
    refused = run.log.refused_after_close
    if len(refused) > 1:
        cause = "The loop catches EnvClosed, as `except Exception` does, and goes on. Re-raise it."
    else:
        cause = (
            "An override of close() must call super().close(), and wake whatever else the loop "
            "waits for."
        )
    wanted = "close() returns, and run() has ended"
    yield failed("clean-shutdown", wanted, run.shutdown_problem, cause, (refused[:2]))
