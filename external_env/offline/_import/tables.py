"""Reads the named columns of a CSV or Parquet file, in batches."""

import csv
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from external_env._core.messages import nearest
from external_env.errors import ConfigurationError

ROWS_AT_ONCE = 32_768
_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 100

Rows = tuple[np.ndarray, list[Any]]
"""Each row's line number, and an Arrow array for each column that was asked for."""


def key(name: str) -> str:
    return " ".join(name.casefold().split())


def read(file: Path, names: Sequence[str], encoding: str) -> Iterator[Rows]:
    try:
        if file.suffix.lower() in (".parquet", ".pq"):
            yield from _read_parquet(file, names)
        else:
            with file.open(encoding=encoding, newline="") as opened:
                yield from _read_csv(opened, file, names)
    except (UnicodeError, LookupError) as error:
        raise ConfigurationError(
            f"{file} cannot be read as {encoding} text ({error}). Name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise ConfigurationError(f"Cannot read {file}: {error}") from error


def _places(header: Sequence[str], names: Sequence[str], file: Path) -> list[int]:
    keys = list(map(key, header))
    for name in names:
        if key(name) not in keys:
            raise ConfigurationError(
                f"{file} has no column {name!r}.{nearest(name, header)} Its columns are "
                f"{list(header)[:30]}."
            )
        if keys.count(key(name)) > 1 and list(header).count(name) != 1:
            raise ConfigurationError(f"{file} has two columns called {name!r}. Rename one.")
    return [header.index(name) if name in header else keys.index(key(name)) for name in names]


def _read_parquet(file: Path, names: Sequence[str]) -> Iterator[Rows]:
    with pyarrow.parquet.ParquetFile(file) as opened:
        header, done = opened.schema_arrow.names, 0
        chosen = [header[i] for i in _places(header, names, file)]
        for batch in opened.iter_batches(ROWS_AT_ONCE, columns=list(dict.fromkeys(chosen))):
            yield done + 1 + np.arange(len(batch)), [batch[name] for name in chosen]
            done += len(batch)


def _read_csv(opened: Any, file: Path, names: Sequence[str]) -> Iterator[Rows]:
    """The header is the first line in which one of the usual separators shows the most names."""
    top, wanted = list(itertools.islice(opened, _MOST_LINES_ABOVE_HEADER)), set(map(key, names))
    readings = [
        (
            number,
            separator,
            next(csv.reader([line], delimiter=separator, skipinitialspace=True), []),
        )
        for number, line in enumerate(top)
        for separator in _SEPARATORS
    ]
    if not readings:
        raise ConfigurationError(f"{file} is empty.")
    number, separator, header = max(
        readings, key=lambda r: (len(wanted & set(map(key, r[2]))), len(r[2]) > 1)
    )
    pick = operator.itemgetter(*_places(header, names, file))
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    reader = csv.reader(
        itertools.chain(top[number + 1 :], opened), delimiter=separator, skipinitialspace=True
    )
    lines, rows = [], []
    for row in reader:
        line = number + 1 + reader.line_num
        if not "".join(row).strip() or row == header:
            continue
        if len(row) < width or "".join(row[width:]).strip():
            raise ConfigurationError(
                f"{file}, line {line}, has {len(row)} cells, but the header has {width}. Remove "
                "the line, or put quotes around cells that hold the separator."
            )
        lines.append(line)
        rows.append(pick(row))
        if len(rows) == ROWS_AT_ONCE:
            yield _as_columns(lines, rows)
            lines, rows = [], []
    if rows:
        yield _as_columns(lines, rows)


def _as_columns(lines: list[int], rows: list[Any]) -> Rows:
    columns = [pa.array(each, pa.string()) for each in zip(*rows, strict=True)]
    return np.array(lines), list(map(pc.utf8_trim_whitespace, columns))
