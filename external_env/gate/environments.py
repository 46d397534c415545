"""Builds and caches a virtual environment for one Ray release."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from external_env.gate.process import write_our_record
from external_env.gate.results import GateError

_LIMIT_S = 1800.0
# Ray sets no upper bounds, so an old release does not import with today's libraries.
_OLD_LIBRARIES = ("numpy<2", "pyarrow<18", "pandas<2.3", "setuptools<80")
_NEEDS_OLD_LIBRARIES_BEFORE = Version("2.50")
# Some releases import what they do not require. The rest is for users' tests.
_ALSO = (
    "pydantic",
    "aiohttp",
    "msgspec",
    "prometheus-client",
    "scikit-learn",
    "onnx",
    "onnxruntime",
    "ruamel.yaml",
    "duckdb",
)
_SHARED_LIBRARIES = ("numpy", "pandas", "pyarrow", "scipy")
_TEST_IMPORT = "import torch, ray.data, ray.rllib.algorithms.ppo, ray.rllib.algorithms.dqn"


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "external-env")


def releases() -> list[Version]:
    """The Ray releases that pip can install for this Python, oldest first."""
    listing = _run("list Ray's releases", sys.executable, "-m", "pip", "index", "versions", "ray")
    found = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
    if found is None:
        raise GateError(f"Cannot list Ray's releases: pip printed {listing!r}")
    return sorted(Version(version) for version in found[1].split(", "))


@dataclass(frozen=True)
class Environments:
    cache: Path
    requirements: tuple[str, ...]
    """The requirements that the user has added."""
    framework: str
    say: Callable[[str], object]

    def python(self, ray: Version, changes: Sequence[str] = ()) -> Path:
        """Returns the interpreter of an environment with this Ray and our torch.

        It is built if need be. ``changes`` are installed last, and replace whatever is there.
        """
        torch = metadata.version("torch")
        wanted = [f"ray[rllib]=={ray}", f"torch=={torch}", *_extra("test")]
        if self.framework == "tf2":
            wanted += _extra("tf2")
        named = [each for each in self.requirements if not Path(each).exists()]
        own = [sorted(map(_key, each)) for each in (self.requirements, changes)]
        key = json.dumps([sys.version, sys.base_prefix, wanted, _ALSO, own])
        folder = self.cache / f"ray-{ray}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        python = folder / "bin" / "python"
        self.cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if is_new := not (folder / "ready").exists():
                self.say(f"Building an environment with Ray {ray} in {folder}")
                try:
                    self._build(folder, ray, [*wanted, *named])
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
            # A folder or a file may have changed since the last run.
            if paths := [_key(each) for each in self.requirements if each not in named]:
                _install(python, ray, [*wanted, *paths])
                _install(python, ray, paths, "--force-reinstall", "--no-deps")
            if changes and (is_new or paths or any(Path(each).exists() for each in changes)):
                _install(python, ray, list(map(_key, changes)), "--upgrade")
            (folder / "ready").write_text(key)
        return python

    def _build(self, folder: Path, ray: Version, wanted: list[str]) -> None:
        python = folder / "bin" / "python"
        _run("create a virtual environment", sys.executable, "-m", "venv", "--clear", str(folder))
        site_packages = next(folder.glob("lib/python*/site-packages"))
        _link_torch(site_packages)
        # A worker brings our code along. With this record, pip does not look for it on an index.
        write_our_record(site_packages)
        # Our own versions first, so that Ray is all that differs.
        ours = [f"{name}=={metadata.version(name)}" for name in _SHARED_LIBRARIES]
        attempts: list[Sequence[str]] = [ours, (), _OLD_LIBRARIES]
        if ray < _NEEDS_OLD_LIBRARIES_BEFORE:
            attempts = [_OLD_LIBRARIES, ()]
        failures = []
        for libraries in attempts:
            try:
                _install(python, ray, [*wanted, *_ALSO, *libraries])
                _run(f"import Ray {ray}", str(python), "-I", "-c", _TEST_IMPORT)
                return
            except GateError as error:
                failures.append(error)
        raise failures[0]


def _key(requirement: str) -> str:
    return str(Path(requirement).absolute()) if Path(requirement).exists() else requirement


def _extra(name: str) -> list[str]:
    """What one of our extras adds."""
    return [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, metadata.requires("external-env") or ())
        if each.marker and each.marker.evaluate({"extra": name})
        if not each.marker.evaluate({"extra": ""})
    ]


def _link_torch(site_packages: Path) -> None:
    """Puts in the very torch that we have, which no index may offer, at no cost in space.

    The links are hard, so whatever pip later removes there stays whole here.
    """
    for distribution in _with_dependencies("torch", {"setuptools"}):
        for file in distribution.files or ():
            source, target = Path(str(file.locate())), site_packages / file
            if ".." not in file.parts and source.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    target.hardlink_to(source.resolve())
                except OSError:  # Another file system.
                    shutil.copy2(source, target)


def _with_dependencies(name: str, seen: set[str]) -> Iterator[metadata.Distribution]:
    if canonicalize_name(name) in seen:
        return
    seen.add(canonicalize_name(name))
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return  # pip will fetch it.
    yield distribution
    for each in map(Requirement, distribution.requires or ()):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            yield from _with_dependencies(each.name, seen)


def _install(python: Path, ray: Version, requirements: list[str], *options: str) -> None:
    pip = str(python), "-I", "-m", "pip", "install", "--quiet", *options
    _run(f"install Ray {ray}", *pip, "--", *requirements)


def _run(purpose: str, *command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise GateError(f"Cannot {purpose}: it took more than {_LIMIT_S:g} s.") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        errors = [line for line in lines if line.startswith("ERROR:")] or lines[-1:]
        raise GateError(f"Cannot {purpose}: {' '.join(line[:300] for line in errors[-2:])}")
    return done.stdout
