"""Runs one serving env on one runner, in bounded time whatever it does, and keeps the evidence."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from external_env._core.hooks import hook_of_new_envs
from external_env.env import ExternalEnv, state_of
from external_env.errors import ConfigurationError, ServingFinished
from external_env.multi_agent import ExternalMultiAgentEnv
from external_env.testing._rig import Rig, SampledStep
from external_env.testing._timeline import Entry, Timeline
from external_env.testing._told import ToldEpisode, told_episodes

FRAGMENT_LENGTH = 40
BATCHES = 3
# ExternalEnv.close() itself waits 5 s for run().
CLOSE_LIMIT_S = 8.0


@dataclass
class Trial:
    stack: str
    batch_mode: str
    timeout_s: float
    timeline: Timeline
    env: ExternalEnv | None = None
    batches: list[list[SampledStep]] = field(default_factory=list)
    swallowed_logs: list[Entry] = field(default_factory=list)
    """Calls of an overridden ``log_action`` that never reached the base class."""
    error: BaseException | None = None
    """From the factory if there is no env, else from ``sample()``."""
    loop_returned: bool = False
    timed_out: bool = False
    shutdown_problem: str | None = None

    @cached_property
    def told(self) -> list[ToldEpisode]:
        return told_episodes(self.timeline.entries)


def run_trial(
    build: Callable[[], Any], stack: str, batch_mode: str, timeout_s: float, max_calls: int
) -> Trial:
    """Samples a few batches, or until the time or the calls run out; then closes the env."""
    enough = threading.Event()
    trial = Trial(stack, batch_mode, timeout_s, Timeline(max_calls, enough.set))
    if (rig := _set_up(trial, build)) is not None:
        sampling = _start(_sample, trial, rig, enough)
        trial.timed_out = not enough.wait(timeout_s)
        trial.shutdown_problem = _shut_down(rig.env, trial.timeline)
        sampling.join(timeout_s + CLOSE_LIMIT_S)  # It may still have a backlog to work through.
    trial.timeline.halt()
    return trial


def _start(function: Callable[..., object], *args: Any) -> threading.Thread:
    """A daemon, because the user's code may never return."""
    thread = threading.Thread(target=function, args=args, name="conformance check", daemon=True)
    thread.start()
    return thread


def _set_up(trial: Trial, build: Callable[[], Any]) -> Rig | None:
    """Only the factory runs against the clock: the first runner in a process is slow to build."""
    built: list[Any] = []

    def call_factory() -> None:
        hook_of_new_envs.set(trial.timeline)
        try:
            built.append(build())
        except BaseException as error:
            trial.error = error

    _start(call_factory).join(trial.timeout_s)
    if not built:
        return None
    (env,) = built
    try:
        rig = Rig(
            env,
            trial.stack,
            batch_mode=trial.batch_mode,
            fragment_length=FRAGMENT_LENGTH,
            configure=lambda config: config.multi_agent(count_steps_by="agent_steps"),
        )
        if state_of(env).hook is not trial.timeline:
            raise ConfigurationError("The env was built before the factory was called.")
    except ConfigurationError as error:
        trial.error = error
        return None
    _watch_overridden_log_action(env, trial)
    trial.env = env
    return rig


def _sample(trial: Trial, rig: Rig, enough: threading.Event) -> None:
    try:
        while len(trial.batches) < BATCHES:
            trial.batches.append(rig.sample())
    except ServingFinished:
        trial.loop_returned = not (enough.is_set() or trial.timed_out)
    except BaseException as error:
        trial.error = error
    finally:
        enough.set()


def _watch_overridden_log_action(env: Any, trial: Trial) -> None:
    override, timeline = env.log_action, trial.timeline
    if getattr(override, "__func__", None) in (
        ExternalEnv.log_action,
        ExternalMultiAgentEnv.log_action,
    ):
        return

    def log_action(*args: Any, **kwargs: Any) -> Any:
        outer = Entry("log_action", {str(i): arg for i, arg in enumerate(args)} | kwargs)
        before = len(timeline.entries)
        result = override(*args, **kwargs)
        inner = [e.name for e in timeline.entries[before:] if e.thread == outer.thread]
        if "log_action" not in inner and not timeline.is_full:
            trial.swallowed_logs.append(outer)
        return result

    env.log_action = log_action


def _shut_down(env: ExternalEnv, timeline: Timeline) -> str | None:
    """Closes the env as a runner would, and says what went wrong."""
    errors: list[BaseException] = []

    def close() -> None:
        try:
            env.close()
        except BaseException as error:
            errors.append(error)

    closing = _start(close)
    closing.join(CLOSE_LIMIT_S)
    reached_base_class = timeline.was_closed
    ended = state_of(env).close(timeout_s=0)
    if closing.is_alive():
        return f"close() had not returned after {CLOSE_LIMIT_S:g} s"
    if errors:
        return f"close() raised {type(errors[0]).__name__}: {errors[0]}"
    if not reached_base_class:
        return "close() did not call super().close()"
    if timeline.ignores_close or not ended:
        return "run() went on after close()"
    return None
