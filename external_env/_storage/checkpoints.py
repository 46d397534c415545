"""Where a run keeps its checkpoints, and whether one is whole."""

import hashlib
import json
import pickletools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from external_env.errors import ConfigurationError

RUN_FILE = "external_env_run.json"
REPLAY_FILE = "replay_buffer.npz"
LATEST, EARLIER = "checkpoint", "checkpoints"
SET_ASIDE = "checkpoint.previous"
"""Where a run of format 1 has its checkpoint, if it was killed in the middle of a save."""
DIGESTS = "sha256"
"""The key of the run file that lists every other file of its checkpoint, with its digest."""

# RLlib's own names.
STATE, CONSTRUCTOR, ABOUT = (
    "algorithm_state.pkl",
    "class_and_ctor_args.pkl",
    "rllib_checkpoint.json",
)
MODULES = "learner_group/learner/rl_module"
CONNECTORS = ("env_to_module_connector", "module_to_env_connector")

_MOST_READS = 20
_Read = TypeVar("_Read")


def earlier_checkpoints(run: Path) -> list[Path]:
    """Returns the kept checkpoints before the latest, oldest first."""
    kept = [p for p in run.glob(f"{EARLIER}/*") if re.fullmatch(r"\d+-steps-\d+", p.name)]
    return sorted(kept, key=serial_of)


def serial_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def checkpoints_of(run: Path) -> list[Path]:
    """Returns a run's checkpoints, newest first. A save that was killed may leave no ``LATEST``."""
    return list(
        filter(Path.is_dir, [run / LATEST, run / SET_ASIDE, *reversed(earlier_checkpoints(run))])
    )


def read_latest(path: Path, read: Callable[[Path], _Read]) -> _Read:
    """Reads a checkpoint, or a run's latest, and does so again if a save replaces it meanwhile."""

    def latest() -> tuple[Path, tuple[int, int] | None]:
        folder = next(iter(checkpoints_of(path)), path)
        with suppress(OSError):
            return folder, ((status := folder.stat()).st_ino, status.st_ctime_ns)
        return folder, None

    for _ in range(_MOST_READS):
        before = latest()
        try:
            result = read(before[0])
        except (ConfigurationError, OSError):
            if latest() == before:
                raise
        else:
            if latest() == before:
                return result
    raise ConfigurationError(f"{path} is saved too often to be read. Raise --checkpoint-every.")


def run_of(checkpoint: Path) -> Path:
    return checkpoint.parents[1] if checkpoint.parent.name == EARLIER else checkpoint.parent


def digests(checkpoint: Path) -> dict[str, str]:
    return {
        file.relative_to(checkpoint).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in sorted(checkpoint.rglob("*"))
        if file.is_file() and file.name != RUN_FILE
    }


def require_whole(checkpoint: Path) -> None:
    if problem := next(_problems(checkpoint), None):
        raise not_whole(checkpoint, problem)


def not_whole(checkpoint: Path, problem: str) -> ConfigurationError:
    """Returns the refusal, which names a whole checkpoint of the same run if there is one."""
    others = (each for each in checkpoints_of(run_of(checkpoint)) if each != checkpoint)
    whole = next((each for each in others if not any(_problems(each))), None)
    remedy = f"{whole} is whole, so name that instead." if whole else "Copy it again."
    return ConfigurationError(f"The checkpoint {checkpoint} is not whole: {problem}. {remedy}")


def _problems(checkpoint: Path) -> Iterator[str]:
    """Only runs from format 3 on list their files. Any other checkpoint is judged by its form."""
    documents = {}
    for name in RUN_FILE, ABOUT:
        try:
            if (checkpoint / name).exists():
                documents[name] = dict(json.loads((checkpoint / name).read_bytes()))
        except (ValueError, TypeError):
            yield f"{name} is damaged"
    listed = documents.get(RUN_FILE, {}).get(DIGESTS)
    policies = documents.get(ABOUT, {}).get("policy_ids", ())
    for name in _expected(checkpoint, policies) if listed is None else listed:
        parts = [*reversed(Path(name).parents), Path(name)]
        if missing := next((each for each in parts if not (checkpoint / each).exists()), None):
            yield f"{missing.as_posix()} is missing"
    if listed is None:
        damaged = [file for file in checkpoint.rglob("*.pkl") if not _is_whole_pickle(file)]
        yield from (f"{file.relative_to(checkpoint).as_posix()} is damaged" for file in damaged)
    else:
        found = digests(checkpoint)
        yield from (f"{name} is damaged" for name in listed if found.get(name) != listed[name])


def _expected(checkpoint: Path, policies: list[str]) -> Iterator[str]:
    """Yields the files that RLlib would do without in silence, or fail on without their name."""
    yield STATE
    if not any((checkpoint / each).exists() for each in (CONSTRUCTOR, "learner_group")):
        yield from [ABOUT, *(f"policies/{each}/policy_state.pkl" for each in policies)]
        return
    yield from (CONSTRUCTOR, "learner_group/state.pkl", "learner_group/learner/state.pkl")
    yield f"{MODULES}/module_state.pkl"
    # An algorithm without a runner in its own process saves the connectors by themselves.
    runner = "" if (checkpoint / CONNECTORS[0]).exists() else "env_runner/"
    yield from [f"{runner}state.pkl"] * bool(runner)
    for pipeline in (runner + each for each in CONNECTORS):
        yield from (f"{pipeline}/state.pkl", f"{pipeline}/{CONSTRUCTOR}")
        if b"MeanStdFilter" in (checkpoint / pipeline / CONSTRUCTOR).read_bytes():
            yield f"{pipeline}/MeanStdFilter/state.pkl"


def _is_whole_pickle(file: Path) -> bool:
    """Reads its opcodes, and runs none."""
    try:
        deque(pickletools.genops(file.read_bytes()), maxlen=0)
    except ValueError:
        return False
    return True
