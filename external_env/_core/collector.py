"""Where the callers' threads meet the trainer's. The core's one lock is in this file.

Whatever needs the policy joins one queue, which is worked through in order, and only while the
trainer expects a batch that is not full yet. What becomes of a single-threaded loop therefore
depends on its calls alone, and never on timing. An item stays at the head of the queue until it is
settled, so one that the policy fails on is not lost.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import cast

from external_env import errors
from external_env._core.agents import AgentsTable
from external_env._core.batching import Batcher, BatchRules, BatchSize
from external_env._core.buffer import RolloutBuffer
from external_env._core.lifecycle import EpisodeTable
from external_env._core.policy import Recorder
from external_env._core.records import (
    Call,
    Ending,
    Fragment,
    Info,
    RecordingStatus,
)
from external_env._core.work import Notice, Work, head_of, store_as_notices
from external_env._messages import call_error
from external_env._spaces.spaces import ONLY_AGENT, Agent

# Ctrl-C may go to any thread. Its handler runs on the main one, but only once that is awake.
_LONGEST_SLEEP_S = 0.25
# So many files' worth of steps may wait for the recorder before callers are slowed.
_FILES_WAITING = 3


def _never_called(work: Work, waiting: Call | None) -> None:
    raise AssertionError("A caller was given work that only the sampling thread may do.")


class Collector:
    """Any number of threads may use the callers' methods at once.

    One thread at a time holds the right to run the policy. It gets that right with its work, and
    gives it back through ``finish_work``.
    """

    def __init__(
        self, episodes: EpisodeTable, *, max_backlog: int, action_timeout_s: float | None
    ) -> None:
        self.episodes, self.action_timeout_s = episodes, action_timeout_s
        self.buffer = RolloutBuffer(episodes.spaces, episodes.reward_window)
        self.batcher = Batcher(self.buffer, BatchRules(), episodes.spaces.is_multi_agent)
        self.slows_callers = True
        """Off where the callers share one thread. They must then look at ``has_room``."""
        self.is_sampled = False
        self.recording = RecordingStatus()
        self.lock = threading.Lock()
        self._max_backlog = max_backlog
        self._queue: deque[Call | Notice] = deque()
        self._extra_steps = self._num_slowed = 0
        self._has_work = threading.Condition(self.lock)
        self._has_room = threading.Condition(self.lock)
        self._recorder: Recorder | None = None
        self._serve_here: Callable[[Work, Call | None], None] = _never_called
        self._callers_may_serve = False
        self._busy_thread: int | None = None
        self._is_interrupted = self._is_recording_closed = False
        self._policy_error: Exception | None = None
        self._closed_because: str | None = None
        self._failure: BaseException | None = None

    @property
    def is_closed(self) -> bool:
        return self._closed_because is not None

    @property
    def backlog(self) -> int:
        """How many calls are queued. One that brings many steps counts as so many."""
        return len(self._queue) + self._extra_steps

    @property
    def takes_many_steps(self) -> bool:
        return self._callers_may_serve

    @property
    def has_room(self) -> bool:
        is_full = self.backlog >= self._max_backlog or self._is_recorder_behind()
        return not is_full or self.is_closed

    def count_untaken(self) -> int:
        """Returns how many final steps of training episodes are in no batch yet."""
        with self.lock:
            notices = [item for item in self._queue if isinstance(item, Notice)]
            return self.batcher.count_untaken([e for each in notices for e in each.events])

    # The callers' side.

    def start(self, episode_id: Hashable, training_enabled: bool) -> None:
        self._check_recorder()
        with self.lock:
            self._admit("start_episode", episode_id)
            self.episodes.start(episode_id, training_enabled)

    def require(self, call: str, episode_id: Hashable) -> None:
        """Raises unless the env and the episode are open."""
        with self.lock:
            self._admit(call, episode_id)
            self.episodes.get(call, episode_id)

    def request(self, call: Call) -> None:
        """Blocks until the policy has chosen. If it raises, the episodes are as they were."""
        started = self.action_timeout_s and self.episodes.clock()
        try:
            if work := self.submit(call, True):
                self._serve_here(work, call)
            if not call.is_done:
                self._wait_until_done(call, started)
        except BaseException:  # KeyboardInterrupt too, which must not leave the episodes busy.
            if call.episodes and any(item is call for item in self._queue.copy()):
                self.time_out(call)
            if self._busy_thread == threading.get_ident():
                self.finish_work(None, None)
            raise
        if call.error is not None:
            raise call.error

    def submit(self, call: Call, may_serve: bool = False) -> Work | None:
        """Queues a request without waiting. ``call.on_done`` is called once, under the lock.

        Unless ``may_serve`` is set, ``serve_waiting`` must follow.
        """
        if self._recorder is not None:
            self._recorder.check()
        with self.lock:
            if self._closed_because is not None or self.episodes.timeout_s is not None:
                self._admit(call.name, call.episode_ids[0])
            self.episodes.request(call)
            if call.finished:
                self._queue_notices(call)
            self._queue.append(call)
            if not call.observations:  # All its agents have finished.
                self.episodes.settle(call, "cancel")
                self._settle(call)
            return self._claim_or_wake() if may_serve else None

    def serve_waiting(self) -> None:
        """Serves the head of the queue on this thread if that is allowed, or wakes the sampler."""
        with self.lock:
            work = self._claim_or_wake()
        if work:
            self._serve_here(work, None)

    def log(self, call: Call, rewards: Sequence[float] = ()) -> None:
        """Blocks only while the backlog is full.

        Args:
            rewards: One for each of the call's steps, if it brings them along. Only where
                ``takes_many_steps`` is true may there be more than one.
        """
        self._check_recorder()
        with self.lock:
            self._admit_when_room(call, "log")
            self.episodes.log(call)
            self._queue_notices(call)
            if rewards:
                call.observations[0].trajectories[0].rewards[-len(rewards) :] = rewards
            self._has_work.notify()

    def add_reward(
        self, episode_id: Hashable, reward: float, info: Info | None, step: int | None
    ) -> bool:
        """Returns False if there is no action to credit yet. It never blocks."""
        if self._recorder is not None:
            self._recorder.check()
        with self.lock:
            if self._closed_because is not None or self.episodes.timeout_s is not None:
                self._admit("log_returns", episode_id)
            if (trajectory := self.episodes.reward(episode_id, step)) is None:
                self.episodes.open[episode_id].add_early_reward(ONLY_AGENT, reward)
                return False
            self.buffer.add_reward(trajectory, reward, info, step)
            return True

    def add_rewards(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, float],
        infos: Mapping[Agent, Info],
        endings: Mapping[Agent, Ending],
        step: int | None,
    ) -> None:
        """Adds many agents' rewards. It never blocks."""
        self._check_recorder()
        with self.lock:
            self._admit("log_returns", episode_id)
            table = cast(AgentsTable, self.episodes)
            found = table.reward_agents(episode_id, rewards, endings, step)
            for agent, trajectory in found.items():
                if trajectory is None:
                    table.open[episode_id].add_early_reward(agent, rewards[agent])
                else:
                    self.buffer.add_reward(trajectory, rewards[agent], infos.get(agent), step)

    def end(self, call: Call, ending: Ending) -> None:
        """Blocks only while the backlog is full."""
        self._check_recorder()
        with self.lock:
            self._admit_when_room(call, "end")
            self.episodes.end(call, ending)
            self._queue_notices(call)
            # A last observation needs no forward pass, so waking another thread would cost more.
            work = self._claim_or_wake(may_claim=len(self._queue) == 1)
        if work:
            self._serve_here(work, None)

    def abandon(self, episode_id: Hashable, how: str) -> None:
        """Ends an episode as a timeout would, if it is open."""
        with self.lock:
            if call := self.episodes.abandon(episode_id, how):
                self._queue_notices(call)
                self._has_work.notify()

    def time_out(self, call: Call, timeout_s: float | None = None) -> None:
        """Refuses a request, unless it is done."""
        text = (
            f"no action within action_timeout_s={timeout_s or self.action_timeout_s}; the trainer "
            "is busy or not sampling. The episode is unchanged; ask again, or act yourself and "
            "call log_action()."
        )
        with self.lock:
            self.refuse(call, errors.ActionTimeout, text)

    def close(self, because: str, failure: BaseException | None = None) -> None:
        """Wakes every waiting call, and ends the open episodes as truncated."""
        with self.lock:
            if self.is_closed:
                return
            self._closed_because, self._failure = because, failure
            for call in [item for item in self._queue if isinstance(item, Call)]:
                self.refuse(call, errors.EnvClosed, f"{because}.")
            for episode_id in list(self.episodes.open):
                self._queue_notices(cast(Call, self.episodes.abandon(episode_id, "has ended")))
        with suppress(errors.ExternalEnvError):  # The env's close() tries again, and can tell.
            self.close_recorder()
        with self.lock:
            self._is_recording_closed = True  # Whoever hears that the env is done may read it.
            self._has_work.notify_all()
            self._has_room.notify_all()

    def raise_failure(self) -> None:
        """Raises ``ServingFailed`` if the env was closed because its loop raised."""
        if self._failure is not None:
            raise self._why_no_more()

    # The recorder's side.

    def record_with(self, recorder: Recorder) -> None:
        self._recorder, self.buffer.is_recorded = recorder, True

    def take_unrecorded(self) -> list[Fragment]:
        with self.lock:
            if self._is_recorder_behind():
                self._has_work.notify()
                self._has_room.notify_all()
            return self.buffer.take_unrecorded()

    def flush_recorder(self) -> None:
        if self._recorder is not None:
            self._recorder.flush()

    def close_recorder(self) -> None:
        if self._recorder is not None:
            self._recorder.close()

    # The sampler's side.

    def attach(
        self, rules: BatchRules, serve_here: Callable[[Work, Call | None], None] | None
    ) -> bool:
        """Claims the env for one sampler. Returns False if it has one already.

        With ``serve_here``, a caller that finds the policy free runs it on its own thread.
        """
        with self.lock:
            if self.is_sampled:
                return False
            self.is_sampled, self._callers_may_serve = True, serve_here is not None
            self._serve_here = serve_here or _never_called
            self.batcher = Batcher(self.buffer, rules, self.episodes.spaces.is_multi_agent)
            return True

    def keep_work_from_callers(self) -> None:
        with self.lock:
            self._callers_may_serve = False

    @contextmanager
    def expecting(self, size: BatchSize) -> Iterator[None]:
        """Lets the queue be served until such a batch is full. Afterwards the policy is idle."""
        with self.lock:
            self.batcher.expect(size)
        try:
            yield
        finally:
            with self.lock:
                self.batcher.expect(None)
                self._has_work.wait_for(lambda: self._busy_thread in (None, threading.get_ident()))
                self._busy_thread = None  # Ctrl-C may have come before ``finish_work``.

    def wait_for_work(self, deadline: float | None) -> Work | bool:
        """Returns work, True once the batch is full, or False at the deadline or an interruption.

        Raises:
            PolicyFailed: The policy raised on a caller's thread.
            ServingFailed, ServingFinished: The queue is empty for good.
        """
        with self.lock:
            while True:
                self._expire()
                error, self._policy_error = self._policy_error, None
                if error is not None:
                    raise error
                if self.batcher.missing <= 0:
                    return True
                now = self.episodes.clock()
                if self._is_interrupted or (deadline is not None and now >= deadline):
                    self._is_interrupted = False
                    return False
                if work := self._claim():
                    return work
                if self._is_recording_closed and not (self._queue or self._busy_thread):
                    raise self._why_no_more()
                alarms = [t for t in (deadline, self.episodes.next_expiry()) if t is not None]
                self._has_work.wait(min([now + _LONGEST_SLEEP_S, *alarms]) - now)

    def interrupt(self, is_interrupted: bool = True) -> None:
        """Gets the sampler out of ``wait_for_work``, now or when it next comes."""
        with self.lock:
            self._is_interrupted = is_interrupted
            self._has_work.notify()

    def finish_work(self, error: Exception | None, waiting: Call | None) -> Work | None:
        """Gives up the right to run the policy, unless the caller's request is still waiting."""
        with self.lock:
            self._busy_thread = None
            self._policy_error = self._policy_error or error
            if waiting is not None and not waiting.is_done and (work := self._claim()):
                return work
            if self._queue or self.batcher.missing <= 0 or error or self.is_closed:
                self._has_work.notify()
            return None

    # These need the lock held.

    def respond(self, call: Call) -> None:
        """Stores a request's actions, and wakes its caller."""
        if call.is_provisional:
            self.episodes.settle(call, "cancel")
            self._settle(call)
            return
        self.episodes.settle(call, "respond")
        for observations in call.merged or call.observations:
            self.buffer.add(observations)
            for event in observations.events:
                self.buffer.confirm(event)
            self.batcher.add_actions(observations.trajectories)
        self._settle(call)
        if self._recorder is not None:
            self._wake_recorder()

    def refuse(
        self,
        call: Call,
        kind: type[errors.ExternalEnvError],
        text: str,
        cause: BaseException | None = None,
    ) -> None:
        if not call.is_done:
            call.error = call_error(kind, call.name, call.episode_ids[0], text)
            call.error.__cause__ = cause
            self.episodes.settle(call, "cancel")
            self._settle(call)

    def accept(self, notice: Notice) -> None:
        """Passes a notice that the policy has seen on to the batcher."""
        for event in notice.events:
            self.buffer.complete(event)
            self.batcher.add_event(event)
        self._extra_steps -= notice.extra_steps
        if notice.is_end:
            self.batcher.end(notice.episode)
        self._dequeue(notice)

    def _settle(self, call: Call) -> None:
        for episode in call.episodes:
            if episode.deferred_rewards:
                deferred, episode.deferred_rewards = episode.deferred_rewards, ()
                for trajectory, reward, info in deferred:
                    self.buffer.add_reward(trajectory, reward, info, None)
        self._dequeue(call)
        call.is_done = True
        if call.on_done is not None:
            call.on_done()

    def _dequeue(self, item: Call | Notice) -> None:
        self._queue.remove(item)
        if self._num_slowed and self.has_room:
            self._has_room.notify_all()

    def _queue_notices(self, call: Call) -> None:
        for notice in store_as_notices(self.buffer, call):
            self._queue.append(notice)
            self._extra_steps += notice.extra_steps
        if self._recorder is not None:
            self._wake_recorder()

    def _claim(self) -> Work | None:
        queue = self._queue
        if not queue or self._busy_thread or self.batcher.missing <= 0 or self._policy_error:
            return None
        if self._recorder is not None and self._is_recorder_behind() and not self.is_closed:
            return None
        self._busy_thread = threading.get_ident()
        if len(queue) == 1:
            return [queue[0]]  # type: ignore[return-value]
        return head_of(queue, self.batcher.missing, joins_notices=self._callers_may_serve)

    def _claim_or_wake(self, *, may_claim: bool = True) -> Work | None:
        work = self._claim() if may_claim and self._callers_may_serve else None
        if work is None and not self._busy_thread:
            self._has_work.notify()
        return work

    def _wait_until_done(self, call: Call, started: float | None) -> None:
        # A bare lock, released with the outcome, is the cheapest way to wake just one thread.
        done = threading.Lock()
        with self.lock:
            if call.is_done:
                return
            done.acquire()
            call.on_done = done.release
        if self.action_timeout_s is None or started is None:
            done.acquire()
        else:
            done.acquire(timeout=max(0, started + self.action_timeout_s - self.episodes.clock()))
            self.time_out(call)

    def _admit(self, call: str, episode_id: Hashable) -> None:
        if self._closed_because is not None:
            raise call_error(errors.EnvClosed, call, episode_id, f"{self._closed_because}.")
        if self.episodes.timeout_s is not None:
            self._expire()

    def _admit_when_room(self, call: Call, event: str) -> None:
        self._admit(call.name, call.episode_ids[0])
        if self.has_room or not self.slows_callers:
            return
        episode = self.episodes.get(call.name, call.episode_ids[0], event)
        self.episodes.hold(episode)
        self._num_slowed += 1
        try:
            self._has_room.wait_for(lambda: self.has_room)
        finally:
            self._num_slowed -= 1
            self.episodes.release(episode)
        self._admit(call.name, call.episode_ids[0])

    def _expire(self) -> None:
        for call in self.episodes.expire():
            self._queue_notices(call)
            self._has_work.notify()

    def _check_recorder(self) -> None:
        if self._recorder is not None:
            self._recorder.check()

    def _wake_recorder(self) -> None:
        assert self._recorder is not None
        if self.buffer.num_unrecorded >= self._recorder.steps_per_file:
            self._recorder.wake()

    def _is_recorder_behind(self) -> bool:
        recorder = self._recorder
        return bool(
            recorder and self.buffer.num_unrecorded >= _FILES_WAITING * recorder.steps_per_file
        )

    def _why_no_more(self) -> errors.ExternalEnvError:
        if self._failure is None:
            return errors.ServingFinished(f"There are no more steps: {self._closed_because}.")
        error = errors.ServingFailed(self._closed_because)
        error.__cause__ = self._failure
        return error
