"""Finds the logs among the user's files and folders, and puts them in order."""

import re
from pathlib import Path
from typing import Any

from external_env.errors import ConfigurationError

_TABLE = r"(?i)\.((csv|tsv)([-._][\d_-]+)?(\.(gz|bz2|zst))?|parquet|pq)$"


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in (".parquet", ".pq")


def place(file: Path, line: int) -> str:
    return f"{file}, {'row' if is_parquet(file) else 'line'} {line}"


def find(given: list[Path], are_tables: bool) -> tuple[list[Path], dict[Path, str]]:
    """Returns the files to read, and the reason for each one that is left out."""
    pattern, kind = (_TABLE, "CSV") if are_tables else (r"(?i)\.(json|parquet)$", "JSON")
    texts, found, left_out, seen = list(map(str, given)), [], {}, set()
    # A shell expands log*.csv in alphabetical order, which may ignore punctuation.
    if texts in (sorted(texts), sorted(texts, key=lambda t: re.sub(r"[\W_]", "", t.lower()))):
        given = sorted(given, key=_natural)
    waiting = given[::-1]
    while waiting:
        if (path := waiting.pop()).resolve() in seen:
            continue
        seen.add(path.resolve())
        if path.name.startswith(".") and path not in given:
            left_out[path] = "it is hidden"
        elif path.is_dir():
            waiting += sorted(path.iterdir(), key=_natural, reverse=True)
        elif not path.is_file():
            raise ConfigurationError(f"There is no file or folder {path}.")
        elif path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            left_out[path] = "it is a workbook, whose sheet must be saved as CSV"
        elif not (re.search(pattern, path.name) or path in given):
            left_out[path] = f"it is not named like a {kind} or Parquet file"
        elif not path.stat().st_size:
            left_out[path] = "it is empty"
        else:
            found.append(path)
    if not found:
        why = "".join(f" {path} is left out: {each}." for path, each in [*left_out.items()][:3])
        why += "" if are_tables else " A table needs --obs, --action and --reward."
        raise ConfigurationError(f"There is no log to read in {', '.join(texts)}.{why}")
    return found, left_out


def _natural(path: Path) -> list[Any]:
    return [int(t) if i % 2 else t for i, t in enumerate(re.split(r"(\d+)", str(path).lower()))]
