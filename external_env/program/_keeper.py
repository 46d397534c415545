"""Runs one program, and ends it and all that it has started when the trainer asks or dies.

It is run as ``python -I -S _keeper.py STATUS_FD WORD...``, as the leader of a new session. The
trainer asks by closing this script's standard input, which the system also does after ``kill -9``.
The program's exit status, or the reason why it could not start, is written to ``STATUS_FD``.
It imports little, because an evaluation starts it for each scenario.
"""

import os
import select
import signal
import sys
import time

GRACE_S = 2.0
_POLL_S = 0.25
_PR_SET_CHILD_SUBREAPER = 36


def main(status_fd: int, words: list[str]) -> None:
    parent, trainer = os.getpid(), os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A Ray worker kills its children as it exits, so the work is left to a grandchild.
    if child := os.fork():
        os.waitpid(child, 0)
        return
    alarm, alarm_end = os.pipe()
    os.set_inheritable(status_fd, False)
    os.set_blocking(alarm_end, False)
    signal.set_wakeup_fd(alarm_end, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda *_: None)
    _adopt_orphans()
    try:
        no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        ignored = signal.SIGPIPE, signal.SIGXFSZ  # Python ignores these, which a child inherits.
        pid = os.posix_spawnp(
            words[0], words, os.environ, file_actions=[no_input], setsigdef=ignored
        )
    except OSError as error:
        os.write(status_fd, str(error.strerror).encode())
        return
    try:
        os.write(status_fd, str(_wait(pid, parent, trainer, alarm)).encode())
    finally:
        _kill_children()
        os.killpg(0, signal.SIGKILL)


def _wait(pid: int, parent: int, trainer: int, alarm: int) -> int | None:
    """Returns the program's exit status, which is negative if a signal has ended it."""
    kill_at = exit_status = None
    while True:
        try:
            ended, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return exit_status
        if ended == pid:
            exit_status = os.waitstatus_to_exitcode(status)
        # A script may end at once on SIGTERM, while the simulator that it started cleans up.
        if exit_status is not None and (kill_at is None or time.monotonic() > kill_at):
            return exit_status
        if ended:
            continue
        ready = select.select([alarm] if kill_at else [alarm, 0], [], [], _POLL_S)[0]
        if alarm in ready:
            os.read(alarm, 4096)
        # A fork of the trainer may hold the pipe open, so the processes are watched too.
        if kill_at is None and (0 in ready or os.getppid() != parent or not _is_alive(trainer)):
            os.killpg(0, signal.SIGTERM)
            kill_at = time.monotonic() + GRACE_S
        elif exit_status is None and kill_at is not None and time.monotonic() > kill_at:
            os.kill(pid, signal.SIGKILL)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _adopt_orphans() -> None:
    """On Linux, a process that has left the group becomes our child once its parent has ended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_children() -> None:
    while sys.platform == "linux":
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        for pid in filter(_is_child, map(int, filter(str.isdigit, os.listdir("/proc")))):  # noqa: PTH208
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _is_child(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
            return int(file.read().rpartition(b")")[2].split()[1]) == os.getpid()
    except (OSError, IndexError):
        return False


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
