"""Reads the named columns of CSV and Parquet files in batches, and loses no row on the way."""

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

from external_env._core.messages import nearest
from external_env.errors import ConfigurationError
from external_env.offline._import.cells import Cells, key
from external_env.offline._import.files import is_parquet, place

CELLS_AT_ONCE = 2**18
_MOST_LINES_ABOVE_HEADER = 100
_COUNTER = r"(?i)step|time|tick|frame|index|^[tin]$"
_OPEN_QUOTE = "a cell starts with a quote and does not end with one. Close or remove the quote."
_CELL_COUNT = (
    "the row has {} cells than the header. Mend it, or put quotes around cells that hold the "
    "separator."
)
# Even in strict mode, DuckDB stops without an error at a quote that is never closed. The copy's
# extra last line is then missing. Two stray quotes make one cell that ends in a whole row.
_QUERY = r"""
    SELECT line, CASE
        WHEN lead(line) OVER () IS NULL AND line <= $last THEN 'quote'
        WHEN contains(text, chr(10)) AND regexp_matches(text, $ends_in_row) THEN 'quote'
        WHEN regexp_full_match(text, $blank) THEN 'empty'
        WHEN text = $header THEN 'a repeated header'
        WHEN {last_cell} IS NULL THEN 'fewer'
        WHEN more IS NOT NULL OR trim(concat('', {unnamed})) <> '' THEN 'more'
    END AS kind, {chosen}
    FROM (SELECT *, concat_ws($mark, {cells}, more) AS text FROM read_csv(
        $file, columns = $columns, delim = $mark, quote = '"', escape = '"', header = false,
        auto_detect = false, strict_mode = true, parallel = false, null_padding = true,
        nullstr = chr(1), buffer_size = 4194304))"""


class Tables:
    """Reads the same columns of many files, and counts the rows that hold no data."""

    def __init__(self, names: list[str], encoding: str, database: Any, folder: Path) -> None:
        self._names, self._encoding, self._database = names, encoding, database
        self._copy = folder / "numbered.csv"
        self.left_out, self.separators = Counter[str](), set[str]()

    def read(self, file: Path) -> Iterator[dict[str, Cells]]:
        try:
            for lines, arrays in (self._parquet if is_parquet(file) else self._csv)(file):
                named = zip(self._names, arrays, strict=True)
                yield {name: Cells.of(file, name, lines, each) for name, each in named}
        except (UnicodeError, LookupError) as error:
            raise ConfigurationError(
                f"{file} cannot be read as {self._encoding} text ({error}). Name its encoding, as "
                "in --encoding cp1252 or --encoding utf-16."
            ) from error
        except (OSError, csv.Error, pa.ArrowException, duckdb.Error) as error:
            if line := re.search(r"Original Line: (\d+)", str(error)):
                problem = _CELL_COUNT.format("more") if "Found: " in str(error) else _OPEN_QUOTE
                raise ConfigurationError(f"{place(file, int(line[1]))}: {problem}") from error
            raise ConfigurationError(f"Cannot read {file}: {error}") from error

    def _parquet(self, file: Path) -> Iterator[tuple[np.ndarray, list[Any]]]:
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**14, pre_buffer=False) as opened:
            header, done = opened.schema_arrow.names, 0
            chosen = [header[i] for i in self._places(header, file)]
            first = next(opened.iter_batches(1, columns=[*{*chosen}]), None)
            size = max(32, 4 * CELLS_AT_ONCE // max(first.nbytes if first else 0, 32))
            for batch in opened.iter_batches(size, columns=[*{*chosen}], use_threads=False):
                yield done + 1 + np.arange(len(batch)), [batch[name] for name in chosen]
                done += len(batch)

    def _csv(self, file: Path) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """DuckDB gives no line numbers, so it reads a copy whose first column holds them."""
        with (
            io.TextIOWrapper(pa.input_stream(file), self._encoding) as text,
            self._copy.open("w", encoding="utf-8", newline="") as copy,
        ):
            top = list(itertools.islice(text, _MOST_LINES_ABOVE_HEADER))
            last, mark, header, width = self._header(top)
            places, blank = self._places(header, file), f"{mark} \t\n"
            self.separators.add(mark)
            for line in itertools.chain(top[last:], text):
                last += 1
                copy.write(f"{last}{mark}{line}" if line.strip(blank) else f"{last}\n")
            copy.write(f"\n{last + 1}\n")
        cells, named = [f"c{i}" for i in range(width)], _filled(header)
        query = _QUERY.format(
            cells=", ".join(cells),
            last_cell=cells[-1],
            unnamed=", ".join([*cells[named:], "''"]),
            chosen=", ".join(cells[i] for i in places),
        )
        values = {
            "file": glob.escape(str(self._copy)),
            "columns": {"line": "BIGINT"} | dict.fromkeys([*cells, "more"], "VARCHAR"),
            "mark": mark,
            "last": last,
            "header": mark.join(header),
            "blank": rf"[\s{mark}]*",
            "ends_in_row": rf"\n\d+([{mark}][^\n{mark}]*){{{min(named, 99)}}}.*$",
        }
        result = self._database.sql(query, params=values)
        for batch in result.to_arrow_reader(max(256, CELLS_AT_ONCE // width)):
            for line, kind in zip(
                *batch.select([0, 1]).drop_null().to_pydict().values(), strict=True
            ):
                if kind in ("quote", "fewer", "more"):
                    problem = _OPEN_QUOTE if kind == "quote" else _CELL_COUNT.format(kind)
                    raise ConfigurationError(f"{place(file, line)}: {problem}")
                self.left_out[kind] += line <= last
            if len(data := batch.filter(batch["kind"].is_null())):
                yield data["line"].to_numpy(), data.columns[2:]

    def _header(self, top: list[str]) -> tuple[int, str, list[str], int]:
        """Returns the header's last line, the separator, the header, and the cells in a row.

        The header is the first line in which a separator shows the most of the named columns.
        """

        wanted = set(map(key, self._names))

        def fit(start: int, mark: str) -> tuple[int, bool]:
            cells = next(
                csv.reader(top[start : start + 9], delimiter=mark, skipinitialspace=True), []
            )
            return len(wanted & {key(cell) for cell in cells}), len(cells) > 2

        start, mark = max(itertools.product(range(len(top) or 1), ",;\t|"), key=lambda at: fit(*at))
        reader = csv.reader(top[start:], delimiter=mark, skipinitialspace=True)
        header, last = next(reader, []), start + reader.line_num
        rows = [row for row in reader if _filled(row)] or [header]
        # R names no column for its row names, and quotes them or counts them from 1.
        names = [row[0] for row in rows]
        is_counted = names == [str(i + 1) for i in range(len(rows))] and not re.search(
            _COUNTER, header[0]
        )
        if {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows):
            if is_counted or (top[last].startswith('"') and len({*names}) == len(names)):
                header = ["", *header]
        # The rows may all end in a separator where the header does not, or the reverse.
        width = statistics.multimode(map(len, rows))
        return (
            last,
            mark,
            header,
            len(header) if len(header) in width else max(width[0], _filled(header)),
        )

    def _places(self, header: list[str], file: Path) -> list[int]:
        header = [name.strip() or f"column {i + 1}" for i, name in enumerate(header)]
        places: dict[str, list[int]] = {}
        for i, name in enumerate(header):
            places.setdefault(key(name), []).append(i)
        for name in self._names:
            if key(name) not in places:
                raise ConfigurationError(
                    f"{file} has no column {name!r}.{nearest(name, header)} Its columns are "
                    f"{header[:30]}."
                )
            if len(places[key(name)]) > 1 and header.count(name) != 1:
                raise ConfigurationError(f"{file} has two columns called {name!r}. Rename one.")
        return [header.index(n) if n in header else places[key(n)][0] for n in self._names]


def _filled(row: list[str]) -> int:
    """Counts a row's cells, up to the last that is not empty."""
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)
