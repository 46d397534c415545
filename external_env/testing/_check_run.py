"""Runs a serving env once, in bounded time whatever it does, and keeps the evidence."""

import functools
import math
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._core.hooks import hook_of_new_envs
from external_env._core.policy import FunctionPolicy
from external_env._core.records import Observations
from external_env._spaces.layout import Batch
from external_env._spaces.sampling import MASK
from external_env._spaces.spaces import Spaces
from external_env.env import ExternalEnv, drive, require_external_env, state_of
from external_env.errors import ConfigurationError, ExternalEnvWarning, ServingFinished
from external_env.multi_agent import ExternalMultiAgentEnv
from external_env.testing._call_log import CallLog, Entry, callers_location
from external_env.testing._control import Chooser, RunControl
from external_env.testing._reported import ReportedEpisode, reported_episodes
from external_env.testing._rig import Rig, SampledStep

FRAGMENT_LENGTH = 40
BATCHES = 3
# ExternalEnv.close() itself waits 5 s for run().
CLOSE_LIMIT_S = 8.0
_MOST_CALLS = 400_000
_MOST_OBSERVED_BYTES = 2**28


@dataclass
class CheckRun:
    """One run of a new env.

    The first eight fields say how it is made, and the rest what happened.
    """

    choose: Chooser | None
    is_enough: Callable[[RunControl], bool]
    timeout_s: float
    stack: str | None = None
    """The API stack whose runner samples the env, or ``None`` for a fast run without RLlib."""
    batch_mode: str = "truncate_episodes"
    mask: str = MASK
    score: Callable[[Any], Any] | None = None
    patience_s: float = math.inf
    """How long the factory, or any one step, may take."""
    env: ExternalEnv | None = None
    batches: list[list[SampledStep]] = field(default_factory=list)
    swallowed_logs: list[Entry] = field(default_factory=list)
    """Calls of an overridden ``log_action`` that never reached the base class."""
    error: BaseException | None = None
    """The error of the factory if there is no env, and otherwise that of sampling."""
    loop_returned: bool = False
    timed_out: bool = False
    shutdown_problem: str | None = None

    def __post_init__(self) -> None:
        self.patience_s = min(self.patience_s, self.timeout_s)
        self._is_over = threading.Event()
        self.log = CallLog(_MOST_CALLS, self._is_over.set)
        self.log.keeps_later_calls = self.stack is not None  # A batch may hold their steps.

    @functools.cached_property
    def reported(self) -> list[ReportedEpisode]:
        return reported_episodes(self.log.entries)

    @property
    def spaces(self) -> Spaces:
        assert self.env is not None
        return state_of(self.env).spaces

    @property
    def control(self) -> RunControl:
        assert isinstance(self.log.control, RunControl)
        return self.log.control

    @property
    def is_stuck(self) -> bool:
        return self.timed_out and self.control.num_steps < FRAGMENT_LENGTH

    @property
    def is_hopeless(self) -> bool:
        """Whether another run would only wait just as long for the same failure."""
        return self.env is None or self.is_stuck or self.shutdown_problem is not None

    def run(self, build: Callable[[], Any]) -> "CheckRun":
        """Samples until it has enough or the time is up, and then closes the env."""
        with warnings.catch_warnings():
            # The rules report what these warn of, and the user's filters might make them errors.
            warnings.simplefilter("ignore", ExternalEnvWarning)
            if (sample := self._set_up(build)) is not None:
                assert self.env is not None
                sampling = _start(self._sample, sample)
                self.timed_out = not self._ends_in_time()
                self.shutdown_problem = _shut_down(self.env, self.log)
                sampling.join(self.patience_s + CLOSE_LIMIT_S)  # It may still have a backlog.
            self.log.halt()
        return self

    def sampler_for(self, env: ExternalEnv) -> Callable[[], object]:
        """Returns the function that serves the env until it has enough or the env is closed."""
        if self.stack is None:
            return lambda: drive(env, FunctionPolicy(_placeholders))
        rig = Rig(
            env,
            self.stack,
            batch_mode=self.batch_mode,
            fragment_length=FRAGMENT_LENGTH,
            configure=lambda config: config.multi_agent(count_steps_by="agent_steps"),
        )
        return lambda: [self.batches.append(rig.sample()) for _ in range(BATCHES)]  # type: ignore[func-returns-value]

    def _ends_in_time(self) -> bool:
        deadline, steps = time.monotonic() + self.timeout_s, -1
        while steps < self.control.num_steps and (left_s := deadline - time.monotonic()) > 0:
            steps = self.control.num_steps
            if self._is_over.wait(min(left_s, self.patience_s)):
                return True
        return False

    def _set_up(self, build: Callable[[], Any]) -> Callable[[], object] | None:
        """Only the factory has a time limit, since a process's first runner is slow to build."""
        built: list[Any] = []

        def call_factory() -> None:
            hook_of_new_envs.set(self.log)
            try:
                built.append(build())
            except BaseException as error:
                self.error = error

        _start(call_factory).join(self.patience_s)
        if not built:
            return None
        try:
            env = require_external_env(built[0])
            if state_of(env).hook is not self.log:
                raise ConfigurationError("The env was built before the factory was called.")
            self._take_control(env)
            sample = self.sampler_for(env)
        except ConfigurationError as error:
            self.error = error
            return None
        _watch_overridden_log_action(env, self)
        self.env = env
        return sample

    def _take_control(self, env: ExternalEnv) -> None:
        spaces = state_of(env).spaces
        step_bytes = max(
            sum(leaf.size * leaf.dtype.itemsize for leaf in layouts.observation.leaves)
            for layouts in spaces.layouts.values()
        )
        most_steps = max(3 * FRAGMENT_LENGTH, _MOST_OBSERVED_BYTES // step_bytes)
        control = RunControl(
            spaces,
            self.choose,
            lambda d: d.num_steps >= most_steps or self.is_enough(d),
            None if self.score is None else functools.partial(self.score, env),
        )
        for entry in list(self.log.entries):  # The constructor may have started episodes.
            if entry.error is None and entry.name == "start_episode" and entry.result is not None:
                control.follow(entry, entry.result)
        self.log.control = control

    def _sample(self, sample: Callable[[], object]) -> None:
        try:
            has_loop_ended = sample() is False
        except ServingFinished:
            has_loop_ended = True
        except BaseException as error:
            self.error, has_loop_ended = error, False
        self.loop_returned = has_loop_ended and not (self._is_over.is_set() or self.timed_out)
        self._is_over.set()


def _placeholders(observations: Observations) -> Batch:
    """Returns actions that the control then replaces."""
    rows = len(observations.episode_ids)
    return [
        np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in observations.layouts.action.leaves
    ]


def _start(function: Callable[..., object], *args: Any) -> threading.Thread:
    """Starts a daemon thread, because the user's code may never return."""
    thread = threading.Thread(target=function, args=args, name="conformance check", daemon=True)
    thread.start()
    return thread


def _watch_overridden_log_action(env: Any, run: CheckRun) -> None:
    override, log = env.log_action, run.log
    if getattr(override, "__func__", None) in (
        ExternalEnv.log_action,
        ExternalMultiAgentEnv.log_action,
    ):
        return

    def log_action(*args: Any, **kwargs: Any) -> Any:
        outer = Entry("log_action", {str(i): arg for i, arg in enumerate(args)} | kwargs)
        outer.location, before = callers_location(), len(log.entries)
        result = override(*args, **kwargs)
        inner = [e.name for e in log.entries[before:] if e.thread == outer.thread]
        if "log_action" not in inner and not log.is_full:
            run.swallowed_logs.append(outer)
        return result

    env.log_action = log_action


def _shut_down(env: ExternalEnv, log: CallLog) -> str | None:
    """Closes the env as a runner would, and says what went wrong."""
    errors: list[BaseException] = []

    def close() -> None:
        try:
            env.close()
        except BaseException as error:
            errors.append(error)

    closing = _start(close)
    closing.join(CLOSE_LIMIT_S)
    reached_base_class = log.was_closed
    ended = state_of(env).close(timeout_s=0)
    if closing.is_alive():
        return f"close() had not returned after {CLOSE_LIMIT_S:g} s"
    if errors:
        return f"close() raised {type(errors[0]).__name__}: {errors[0]}"
    if not reached_base_class:
        return "close() did not call super().close()"
    if log.ignores_close or not ended:
        return "run() went on after close()"
    return None
