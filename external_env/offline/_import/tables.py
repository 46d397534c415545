"""Reads the named columns of CSV and Parquet files in batches, and loses no row on the way."""

import codecs
import csv
import glob
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from external_env._messages import nearest
from external_env.errors import ConfigurationError
from external_env.offline._import.cells import Cells, key
from external_env.offline._import.files import is_parquet

CELLS_AT_ONCE = 2**18
_QUOTE = "has a cell that starts with a quote and does not end with one. Close or remove the quote."
_CELLS = "has {}, unlike the header. Mend the line, or quote cells that hold the separator."
_TOTAL = re.compile(
    r'(?i)"?((grand )?total[es]?|sum|summe|gesamt|somme|average|mean|mittelwert):?"?([,;\t|]|$)'
)
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# Even in strict mode, DuckDB stops without an error at a quote that is never closed. So each row
# must be followed by the next line, and the copy has an extra empty row at both ends. Two stray
# quotes make a valid cell, whose first and last lines hold a whole row's separators.
_QUERY = r"""
    SELECT if(is_lost AND c{width} IS NOT NULL, next, line) AS line, CASE WHEN is_lost THEN 'quote'
        WHEN next > numbered.line + 1
            AND list_bool_or([contains(c, chr(10)) AND len(split(
            regexp_replace(c, '(?s)\n.*\n', ''), $mark)) > {width} FOR c IN [{cells}]]) THEN 'quote'
        WHEN regexp_full_match(text, '[\s' || $mark || ']*') THEN 'empty'
        WHEN replace(text, ' ', '') = replace($header, ' ', '') THEN 'a repeated header'
        WHEN list_contains($totals, numbered.line) THEN 'a total'
        WHEN c{width} IS NULL OR more IS NOT NULL OR trim(concat({unnamed})) <> ''
        THEN list_count([{cells}, more])::VARCHAR END AS kind, {chosen}
    FROM (SELECT *, concat_ws($mark, {cells}, more) AS text,
        line + len(split(text, chr(10))) AS next,
        lead(line) OVER () IS DISTINCT FROM next AND line < $end AS is_lost
    FROM read_csv($file, delim = $mark, columns = $columns, quote = '"', escape = '"',
        header = false, auto_detect = false, strict_mode = true, parallel = false,
        null_padding = true, nullstr = chr(1), buffer_size = 4194304)) AS numbered"""


class Tables:
    """Reads the same columns of many files, and counts the rows that hold no data."""

    def __init__(self, names: list[str], encoding: str, database: Any, folder: Path) -> None:
        self._names, self._encoding, self._database = names, encoding, database
        self._copy, self.left_out, self.separators = folder / "copy", Counter[str](), set[str]()

    def read(self, file: Path) -> Iterator[dict[str, Cells]]:
        try:
            for lines, arrays in (self._parquet if is_parquet(file) else self._csv)(file):
                named = zip(self._names, arrays, strict=True)
                yield {name: Cells(file, name, lines, each) for name, each in named}
        except (UnicodeError, LookupError) as error:
            raise ConfigurationError(
                f"{file} cannot be read as {self._encoding} text ({error}). Name its encoding, as "
                "in --encoding cp1252 or --encoding utf-16."
            ) from error
        except (OSError, csv.Error, pa.ArrowException, duckdb.Error) as error:
            if line := re.search(r"Original Line: (\d+)", str(error)):
                is_wide = "Number of Columns" in str(error)
                problem = _CELLS.format("extra cells") if is_wide else _QUOTE
                raise ConfigurationError(f"{file}, line {line[1]}, {problem}") from error
            raise ConfigurationError(f"Cannot read {file}: {error}") from error

    def _parquet(self, file: Path) -> Iterator[tuple[np.ndarray, list[Any]]]:
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**14, pre_buffer=False) as opened:
            header, done = opened.schema_arrow.names, 0
            chosen = [header[i] for i in self._places(header, file)]
            first = next(opened.iter_batches(1, columns=chosen), None)
            size = max(32, 4 * CELLS_AT_ONCE // max(first.nbytes if first else 0, 32))
            for batch in opened.iter_batches(size, columns=[*{*chosen}], use_threads=False):
                yield done + 1 + np.arange(len(batch)), [batch[name] for name in chosen]
                done += len(batch)

    def _csv(self, file: Path) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """DuckDB gives no line numbers, so it reads a copy whose first column holds them."""
        data = io.BufferedReader(pa.input_stream(file, _COMPRESSIONS.get(file.suffix.lower())))
        is_utf16 = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        is_utf16 &= self._encoding.lower().startswith("utf-8")
        text = io.TextIOWrapper(data, "utf-16" if is_utf16 else self._encoding)
        totals, last = dict[str, int](), 0
        with text, self._copy.open("w", encoding="utf-8", newline="") as copy:
            first, mark, header, width = self._header(top := list(itertools.islice(text, 100)))
            places, blank, empty = self._places(header, file), f"{mark} \t", mark * (width - 1)
            for end, line in enumerate(itertools.chain([""], top[first:], text, [""]), first):
                line = line.strip("\ufeff\n")
                # A total comes after all the data, and its word starts no other row.
                if word := _TOTAL.match(line):
                    totals[word[1]] = 0 if word[1] in totals else end
                elif line.strip(f'{blank}"'):
                    last = end
                copy.write(f"{end}{mark}{line if line.strip(blank) else empty}\n")
        self.separators.add(mark)
        cells = [f"c{i + 1}" for i in range(width)]
        chosen, unnamed = [cells[i] for i in places], [*cells[_filled(header) :], "''"]
        parts = {"cells": ",".join(cells), "chosen": ",".join(chosen), "unnamed": ",".join(unnamed)}
        values = {"file": glob.escape(str(self._copy)), "mark": mark, "header": mark.join(header)}
        footer = [0, *(line for line in totals.values() if line > last)]
        columns = {"line": "BIGINT"} | dict.fromkeys([*cells, "more"], "VARCHAR")
        # Without a limit, DuckDB keeps all that it has read. It needs buffers for each column.
        self._database.execute(f"SET memory_limit = '{80 + width // 2}MB'")
        query = _QUERY.format(width=width, **parts)
        params = {**values, "end": end, "columns": columns, "totals": footer}
        result = self._database.sql(query, params=params)
        for batch in result.to_arrow_reader(max(256, CELLS_AT_ONCE // width)):
            for line, kind in map(dict.values, batch.select([0, 1]).drop_null().to_pylist()):
                if kind == "quote" or kind.isdigit():
                    count = f"{kind} cell{'s' * (kind != '1')}"
                    problem = _QUOTE if kind == "quote" else _CELLS.format(count)
                    raise ConfigurationError(f"{file}, line {line}, {problem}")
                self.left_out[kind] += first < line < end
            if len(rows := batch.filter(batch["kind"].is_null())):
                yield rows["line"].to_numpy(), rows.columns[2:]

    def _header(self, top: list[str]) -> tuple[int, str, list[str], int]:
        """Returns the header's last line, the separator, the header, and the cells in a row."""
        wanted, best = set(map(key, self._names)), (-1, False)
        for start, mark in itertools.product(range(len(top) or 1), ",;\t|"):
            reader = csv.reader(top[start : start + 9], delimiter=mark, skipinitialspace=True)
            cells = next(reader, [])
            if (fit := (len(wanted & set(map(key, cells))), len(cells) > 2)) > best:
                best, header, found = fit, cells, (start + reader.line_num, mark)
            if best[0] == len(wanted):
                break
        rows = [next(csv.reader([line], delimiter=found[1]), []) for line in top[found[0] :]]
        rows = [row for row in rows if _filled(row)] or [header]
        # R has no header for its row names. It quotes them but not numbers, or counts them from 1.
        names, widths = [row[0] for row in rows if row], statistics.multimode(map(len, rows))
        is_wider = widths == [len(header) + 1] == [max(map(_filled, rows))]
        if is_wider and 1 < len({*names}) == len(rows):
            is_quoted = top[found[0]][0] == '"' and top[found[0]].count('"') < 2 * widths[0]
            is_counted = names == [str(i + 1) for i in range(len(names))]
            is_time = re.search(r"(?i)step|time|date|^[tin]$", header[0])
            if (is_quoted and names[0].isdigit()) or ((is_quoted or is_counted) and not is_time):
                header = ["", *header]
        # The rows may all end in a separator where the header does not, or the reverse.
        width = len(header) if len(header) in widths else max(widths[0], _filled(header))
        return *found, header, width

    def _places(self, header: list[str], file: Path) -> list[int]:
        header = [name if name.strip() else f"column {i + 1}" for i, name in enumerate(header)]
        keys = list(map(key, header))
        for name in self._names:
            if key(name) not in keys:
                hint = f"{nearest(name, header)} Its columns are {header[:30]}."
                raise ConfigurationError(f"{file} has no column {name!r}.{hint}")
            if keys.count(key(name)) > 1 and header.count(name) != 1:
                raise ConfigurationError(f"{file} has two columns called {name!r}. Rename one.")
        return [header.index(n) if n in header else keys.index(key(n)) for n in self._names]


def _filled(row: list[str]) -> int:
    """Counts a row's cells, up to the last that is not empty."""
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)
