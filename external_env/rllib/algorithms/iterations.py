"""Runs an algorithm until it is good enough or out of steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from external_env.net.trainer import TrainerStatus, server_of
from external_env.rllib.runners.group import steps_last_held
from external_env.rllib.runners.progress import RETURN_WINDOW, Progress
from external_env.rllib.runners.sampling import sampling_of

# A remote runner that is waiting for a batch answers nothing else meanwhile.
_RUNNER_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Goal:
    max_steps: int
    stop_return: float | None = None

    def reached(self, progress: Progress) -> bool:
        mean = progress.mean_return
        return self.stop_return is not None and mean is not None and mean >= self.stop_return

    def is_over(self, progress: Progress) -> bool:
        # A few lucky episodes must not end a run early.
        is_sure = len(progress.recent_returns) == RETURN_WINDOW
        return progress.steps >= self.max_steps or (is_sure and self.reached(progress))


def iterations(algo: Any, goal: Goal, progress: Progress) -> Iterator[dict[str, Any]]:
    """Yields RLlib's result after each iteration. ``progress`` is kept up, after an error too."""
    while not goal.is_over(progress):
        try:
            result = algo.train()
        finally:
            for part in algo.env_runner_group.foreach_env_runner(_take_progress):
                progress.add(part)
        yield result


def stop_serving(algo: Any) -> None:
    """Makes the local runner leave ``sample()``, even if its env is idle. It is thread-safe."""
    if (sampling := sampling_of(algo.env_runner)) is not None:
        sampling.state.shut_down()


def shut_down_all(algo: Any) -> tuple[int, list[str]]:
    """Closes every env. Returns how many steps were left waiting, and the recorders' problems."""
    results = algo.env_runner_group.foreach_env_runner(_finish, timeout_seconds=_RUNNER_TIMEOUT_S)
    silent = set(range(1, algo.config.num_env_runners + 1)) - {index for index, _, _ in results}
    counts = [count for _, count, _ in results] + [steps_last_held(algo.config, i) for i in silent]
    return sum(counts), [problem for _, _, problem in results if problem]


def report(algo: Any, status: TrainerStatus) -> None:
    """Gives each env that is a server a copy of the status."""

    def deliver(runner: Any) -> None:
        if (sampling := sampling_of(runner)) and (server := server_of(sampling.state)):
            server.report(replace(status))

    algo.env_runner_group.foreach_env_runner(deliver, timeout_seconds=_RUNNER_TIMEOUT_S)


def _finish(runner: Any) -> tuple[int, int, str | None]:
    if (sampling := sampling_of(runner)) is None:
        return runner.worker_index, 0, None
    sampling.state.shut_down()
    collector, progress = sampling.state.collector, sampling.take_progress()
    return (
        runner.worker_index,
        collector.count_untaken() + progress.steps + progress.lost_steps,
        collector.recording.problem,
    )


def server_addresses(algo: Any) -> list[str]:
    """Returns the addresses of an algorithm's servers."""
    group = algo.env_runner_group
    is_local = not group.num_remote_workers()
    return sorted(
        group.foreach_env_runner(lambda r: sampling_of(r).env.address, local_env_runner=is_local)
    )


def _take_progress(runner: Any) -> Progress:
    sampling = sampling_of(runner)
    return Progress() if sampling is None else sampling.take_progress()
