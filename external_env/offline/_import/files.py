"""Finds the logs among the user's files and folders, and puts them in order."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from external_env.errors import ConfigurationError

_TABLE = r"\.((csv|tsv)([-._][\d_-]+)?(\.(gz|bz2|zst))?|parquet|pq)$"
_OF_RLLIB = r"\.(json|parquet)$"
_WORKBOOK = r"\.(xlsx?|xlsm|ods)$"


def place(file: Path, line: int) -> str:
    return f"{file}, {'row' if is_parquet(file) else 'line'} {line}"


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in (".parquet", ".pq")


def find(given: list[Path], are_tables: bool) -> tuple[list[Path], dict[Path, str]]:
    """Returns the files to read, and the reason for each one that is left out."""
    # A shell expands log*.csv in alphabetical order, which may ignore punctuation.
    texts = [str(each) for each in given]
    if texts in (sorted(texts), sorted(texts, key=lambda t: re.sub(r"[\W_]", "", t.lower()))):
        given = sorted(given, key=_natural)
    found, left_out, seen = list[Path](), dict[Path, str](), set[Path]()

    def reasons(path: Path, is_named: bool) -> Iterator[str]:
        if path.name.startswith(".") and not is_named:
            yield "it is hidden"
        if path.is_dir():
            return
        if re.search(_WORKBOOK, path.name, re.I):
            yield "it is a workbook; save its sheet as CSV"
        if not (is_named or re.search(_TABLE if are_tables else _OF_RLLIB, path.name, re.I)):
            yield f"it is not named like a {'CSV' if are_tables else 'JSON'} or Parquet file"
        if not path.stat().st_size:
            yield "it is empty"

    def visit(path: Path, is_named: bool) -> None:
        if path.resolve() in seen:
            return
        seen.add(path.resolve())
        if reason := next(reasons(path, is_named), None):
            left_out[path] = reason
        elif path.is_dir():
            for each in sorted(path.iterdir(), key=_natural):
                visit(each, False)
        else:
            found.append(path)

    try:
        for path in given:
            visit(path, True)
    except OSError as error:
        raise ConfigurationError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not found:
        why = "".join(f" {path} is left out: {each}." for path, each in [*left_out.items()][:3])
        hint = "" if are_tables else " A table needs --obs, --action and --reward."
        raise ConfigurationError(f"There is no log to read in {', '.join(texts)}.{why}{hint}")
    return found, left_out


def _natural(path: Path) -> list[Any]:
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]
