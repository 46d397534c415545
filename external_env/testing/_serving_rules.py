"""The rules that can be judged from outside: from the calls, the batches and the shutdown."""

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
from external_env._core.layout import ValidationError
from external_env._core.messages import brief, describe
from external_env._core.spaces import Spaces
from external_env._core.validation import Validator
from external_env._inference.action_scale import ActionScale
from external_env.env import state_of
from external_env.testing._report import Result, failed, passed
from external_env.testing._rig import SampledStep
from external_env.testing._timeline import Entry, show, trace
from external_env.testing._told import ToldStep, addressed, by_agent
from external_env.testing._trial import FRAGMENT_LENGTH, Trial

_ORDER_ERRORS = (
    errors.UnknownEpisode,
    errors.DuplicateEpisode,
    errors.EpisodeBusy,
    errors.UnknownAgent,
)


def judge(trial: Trial) -> Iterator[Result]:
    if trial.env is None:
        actual = describe(trial.error) if trial.error else f"nothing after {trial.timeout_s:g} s"
        yield failed(
            "builds",
            "a new ExternalEnv from each call of the factory",
            actual,
            "Build the env inside the factory, call super().__init__(action_space, "
            "observation_space), and leave the loop to run().",
            _user_frames(trial.error),
        )
        return
    yield passed("builds")
    for rule in _loop_runs, _call_order, _returns, _spaces, _batches, _logs, _shutdown:
        yield from rule(trial)


def _loop_runs(trial: Trial) -> Iterator[Result]:
    if trial.error is not None:
        cause = trial.error.__cause__ or trial.error
        yield failed(
            "loop-runs",
            "run() goes on, or returns",
            describe(cause),
            "An error in the loop or the simulator. The trace ends where it was raised.",
            trace(trial.timeline.entries[-1:]) + _user_frames(cause),
        )
    elif trial.timeline.entries:
        yield passed("loop-runs")


def _user_frames(error: BaseException | None) -> tuple[str, ...]:
    ours = str(Path(external_env.__file__).parent / "_")[:-1]
    frames = traceback.extract_tb(error.__traceback__) if error else []
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    return tuple(f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in theirs[-2:])


def _call_order(trial: Trial) -> Iterator[Result]:
    entries = trial.timeline.entries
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
                trace([*itertools.islice(earlier, 1), entry]),
            )
            return
    if any(episode.steps for episode in trial.told):
        yield passed("call-order")


def _returns(trial: Trial) -> Iterator[Result]:
    for entry in trial.timeline.entries:
        if isinstance(entry.error, errors.InvalidReward | errors.InvalidInfo):
            yield failed(
                "returns-valid",
                "one finite number, and a dict or None",
                describe(entry.error),
                "A division by zero or a missing reading, the arguments are in the wrong order, or "
                "a late reward has missed the reward_window.",
                trace([entry]),
            )
            break
    for episode in trial.told:
        if episode.early_rewards:
            yield failed(
                "reward-follows-action",
                "get_action or log_action, then log_returns",
                "log_returns came first, so its reward belongs to no step",
                "The loop logs each reward before the next action rather than after its own, or "
                "logs the last reward after starting the next episode.",
                trace([episode.start, episode.early_rewards[0]]),
            )
            break
    if any(e.name == "log_returns" and e.error is None for e in trial.timeline.entries):
        yield from map(passed, ["returns-valid", "reward-follows-action"])


def _spaces(trial: Trial) -> Iterator[Result]:
    assert trial.env is not None
    entries = trial.timeline.entries
    observed, logged = [], []
    for entry in entries:
        if entry.name not in ("start_episode", "log_returns"):
            for _, observation, action in addressed(entry):
                observed.append((entry, observation))
                logged += [(entry, action)] * (entry.name == "log_action")
    spaces = state_of(trial.env).spaces
    yield from _in_space("observation", spaces, observed)
    yield from _in_space("action", spaces, logged)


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
                f"The declared {what}_space is too narrow or has another shape, or the two spaces "
                "are swapped: action_space comes first.",
                trace([entry]),
            )
            return
    if given:
        yield passed(rule)


def _batches(trial: Trial) -> Iterator[Result]:
    whole = trial.batch_mode == "complete_episodes"
    rule = "episodes-fill" if whole else "fragments-fill"
    trained = [episode for episode in trial.told if episode.is_trained_on]
    sizes = [len(batch) for batch in trial.batches]
    # Closing the env hands over what is left, which proves nothing.
    if whole:
        supplied = any(episode.steps and episode.end for episode in trained)
    else:
        supplied = FRAGMENT_LENGTH in sizes or (trial.loop_returned and bool(sizes))
    if not supplied:
        if trial.error is None:
            yield _starved(rule, trial)
        return
    full = sizes[:-1]  # The last may be what was left.
    if whole:
        wanted = f"whole episodes, {FRAGMENT_LENGTH} steps or more in each batch"
        right = all(size >= FRAGMENT_LENGTH for size in full) and all(map(_is_whole, trial.batches))
    else:
        wanted, right = f"{FRAGMENT_LENGTH} steps in each batch", set(full) <= {FRAGMENT_LENGTH}
    strays = [step for step in _strays(trial) if not step.logged]
    if right and not strays:
        yield passed(rule)
    else:
        actual = f"a step that was never reported: {strays[0]}" if right else f"batches of {sizes}"
        yield failed(rule, wanted, actual, _runner_at_fault(trial))


def _is_whole(batch: list[SampledStep]) -> bool:
    grouped = itertools.groupby(batch, lambda step: (step.episode, step.agent))
    episodes = [list(steps) for _, steps in grouped]
    return all(
        [step.t for step in steps] == list(range(len(steps)))
        and (steps[-1].terminated or steps[-1].truncated)
        for steps in episodes
    )


def _starved(rule: str, trial: Trial) -> Result:
    entries = [e for e in trial.timeline.entries if not isinstance(e.error, errors.EnvClosed)]
    steps = sum(len(episode.complete_steps) for episode in trial.told)
    if not entries:
        cause = "The loop makes no call. It belongs in a method named run()."
    elif not any(episode.is_trained_on for episode in trial.told):
        cause = "Every episode has training_enabled=False."
    elif rule == "episodes-fill" and steps >= FRAGMENT_LENGTH:
        cause = (
            "The loop never calls end_episode. If its episodes are just long, raise max_steps and "
            "timeout_s; if they are meant to be endless, say endless=True."
        )
    elif trial.timed_out:
        cause = (
            "The loop is stuck after the call in the trace. If it is just slow, raise timeout_s."
        )
    else:
        cause = "No step completes: each action needs a next observation in the same episode."
    wanted = "an episode that ends" if rule == "episodes-fill" else f"{FRAGMENT_LENGTH} steps"
    when = f"{trial.timeout_s:g} s" if trial.timed_out else f"{len(entries):,} calls"
    actual = f"no batch to train on after {when}, with {steps:,} steps reported"
    return failed(rule, wanted, actual, cause, trace(entries[-1:]))


def _logs(trial: Trial) -> Iterator[Result]:
    rule, wanted = "logged-actions-kept", "each logged action in the batch, with its observation"
    if trial.swallowed_logs:
        yield failed(
            rule,
            wanted,
            "the call never reached ExternalEnv.log_action",
            "The subclass overrides log_action, and does not call super().log_action.",
            trace(trial.swallowed_logs[:1]),
        )
    elif strays := [step for step in _strays(trial) if step.logged]:
        actual = f"action {show(strays[0].action)} at {show(strays[0].observation)}, never logged"
        yield failed(rule, wanted, actual, _runner_at_fault(trial))
    elif any(step.logged for batch in trial.batches for step in batch):
        yield passed(rule)


def _strays(trial: Trial) -> Iterator[SampledStep]:
    """Sampled steps that the loop did not report, or not as often."""
    assert trial.env is not None
    spaces = state_of(trial.env).spaces
    tools = {
        key: (
            Validator(layouts.observation),
            Validator(layouts.action),
            ActionScale(layouts.action, normalize=True),
        )
        for key, layouts in spaces.layouts.items()
    }

    def key_of_told(agent: Any, step: ToldStep) -> bytes:
        seen, done, scale = tools[spaces.key(agent)]
        action = (
            done.layout.nest(scale.to_policy(done.check(step.action, []))) if step.is_logged else ()
        )
        observations = [
            seen.layout.nest(seen.check(o, [])) for o in (step.observation, step.next_observation)
        ]
        return _key(agent, observations, action)

    rewards: dict[bytes, list[np.float32 | None]] = defaultdict(list)
    for episode in trial.told:
        # Which step a reward from another thread lands on depends on timing that we cannot see.
        in_order = len({entry.thread for step in episode.steps for entry in step.entries}) == 1
        for step in episode.complete_steps if episode.is_trained_on else ():
            rewards[key_of_told(episode.agent, step)].append(
                np.float32(step.reward) if in_order else None
            )
    for sampled in itertools.chain(*trial.batches):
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


def _runner_at_fault(trial: Trial) -> str:
    return (
        f"Not your loop: the runner for the {trial.stack} API stack has changed the data. Check "
        "that this Ray release is supported."
    )


def _shutdown(trial: Trial) -> Iterator[Result]:
    if trial.shutdown_problem is None:
        yield passed("clean-shutdown")
        return
    refused = trial.timeline.refused_after_close
    if len(refused) > 1:
        cause = "The loop catches EnvClosed, as `except Exception` does, and goes on. Re-raise it."
    else:
        cause = (
            "An override of close() must call super().close(), and wake whatever else the loop "
            "waits for."
        )
    wanted = "close() returns, and run() has ended"
    yield failed("clean-shutdown", wanted, trial.shutdown_problem, cause, trace(refused[:2]))
