"""``external-env new``: a project to start from."""

import dataclasses
import enum
import importlib.util
import keyword
import re
import shlex
from importlib import metadata
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from external_env.cli._languages import TOOLCHAINS, Language, client_files
from external_env.errors import ConfigurationError

_TEMPLATES = Path(__file__).with_name("templates")
# Packaging tools leave out files whose names start with a dot.
_DOTTED = {"github", "gitignore"}


class Kind(str, enum.Enum):
    simple = "simple"
    off_policy = "off-policy"
    part_off_policy = "part-off-policy"
    multi = "multi"
    multi_agent = "multi-agent"
    client = "client"


def new(
    name: Annotated[Path, typer.Argument(help="The folder to create.", metavar="NAME")],
    kind: Annotated[
        Kind,
        typer.Option(
            help="Who acts: the policy (simple), a rule (off-policy), both (part-off-policy), the "
            "policy in many episodes at once (multi), several agents (multi-agent), or the policy "
            "for a simulator in another process (client)."
        ),
    ] = Kind.simple,
    language: Annotated[
        Language,
        typer.Option(help="The simulator's language. For any but Python, it is a program."),
    ] = Language.python,
) -> None:
    """Write a project with a simulator, its loop, and the steps that test and train it."""
    if language is Language.python:
        files = _render(kind, package := _package_name(name.resolve().name))
        what, steps = (
            f"serving env is in {name / package / 'serving.py'}",
            "pytest\n  python train.py",
        )
    elif kind in (Kind.simple, Kind.client):
        files = _render_program(language, _plain(name.resolve().name) or "simulator")
        what, steps = f"loop is in {name / TOOLCHAINS[language].loop}", "sh ci.sh"
    else:
        raise ConfigurationError(f"--kind {kind.value} is for Python. Leave out --kind.")
    try:
        if name.exists() and (not name.is_dir() or any(name.iterdir())):
            raise ConfigurationError(f"{name} exists already. Choose another name.")
        for path, text in files.items():
            (name / path).parent.mkdir(parents=True, exist_ok=True)
            with (name / path).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {name}: {error.strerror}.") from error
    print(f"Wrote {len(files)} files. The {what}. Next:")
    print(f"\n  cd {shlex.quote(str(name))}\n  {steps}")


def _plain(folder: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", folder.lower()))


def _package_name(folder: str) -> str:
    """Returns the package's name. The name as it was typed never goes into a file."""
    package = _plain(folder)
    if not package.isidentifier() or keyword.iskeyword(package):
        raise ConfigurationError(
            f"No Python package can be named after {folder!r}. Start with a letter from a to z, "
            "and avoid Python's keywords."
        )
    found = importlib.util.find_spec(package)
    if package in ("tests", "train") or (found is not None and found.origin is not None):
        raise ConfigurationError(f"A module named {package} exists already. Choose another name.")
    return package


def _render(kind: Kind, package: str) -> dict[Path, str]:
    """The common files, unless the kind has its own version of one."""
    return _filled(["common", kind.value], package)


def _render_program(language: Language, package: str) -> dict[Path, str]:
    values = dataclasses.asdict(TOOLCHAINS[language])
    return _filled(["program", language.value], package, **values) | client_files(language)


def _filled(folders: list[str], package: str, **values: str) -> dict[Path, str]:
    files = {Path("constraints.txt"): f"ray=={metadata.version('ray')}\n"}
    for root in map(_TEMPLATES.joinpath, folders):
        for template in sorted(root.rglob("*.tmpl")):
            parts = template.relative_to(root).with_suffix("").parts
            path = Path(
                *({"package": package}.get(p, f".{p}" if p in _DOTTED else p) for p in parts)
            )
            text = template.read_text(encoding="utf-8")
            files[path] = Template(text).substitute(values, package=package)
    return files
