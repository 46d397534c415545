"""Makes numbers, flags and times of cells. A bad cell is reported, and never becomes a number."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from external_env.errors import ConfigurationError

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_ANY_NUMBER = r"^[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?$"
_MISSING = r"(?i)^(#.*|n/?a|nan|null|-*|\?+|err(or)?(:.*)?|[-+]?inf(inity)?)$"
_TRUE, _FALSE = (
    ("1", "1.0", "1,0", "true", "yes", "y", "t"),
    ("0", "0.0", "0,0", "false", "no", "n", "f", ""),
)


@dataclass(frozen=True)
class Cells:
    """Some rows of one column."""

    file: Path
    name: str
    lines: np.ndarray
    values: Any

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type)

    @property
    def text(self) -> Any:
        return pc.fill_null(self.values.cast(pa.string()), "")

    def matches(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.text, pattern))

    def with_ascii_digits(self) -> "Cells":
        """Reads a typeset minus sign, and the no-break spaces that group thousands."""
        if not self.is_text or pc.all(pc.string_is_ascii(self.values)).as_py():
            return self
        signed = pc.replace_substring(self.values, "\N{MINUS SIGN}", "-")
        grouping = "(\\d)[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
        return replace(self, values=pc.replace_substring_regex(signed, grouping, r"\1"))

    def is_empty(self) -> np.ndarray:
        return (
            self.matches("^$")
            if self.is_text
            else np.asarray(pc.is_null(self.values, nan_is_null=True))
        )

    def require(self, is_right: np.ndarray, wanted: str) -> None:
        if not is_right.all():
            self.refuse(int(is_right.argmin()), wanted)

    def refuse(self, row: int, wanted: str) -> NoReturn:
        value = self.values[row].as_py()
        found = "is empty" if value in ("", None) else f"holds {str(value)[:60]!r}"
        raise ConfigurationError(
            f"{self.file}, line {self.lines[row]}, column {self.name!r}: the cell {found}, but "
            f"it must be {wanted}."
        )

    def are_numbers(self) -> np.ndarray:
        if not self.is_text:
            return np.full(len(self.lines), not pa.types.is_dictionary(self.values.type))
        return self.matches(_ANY_NUMBER)

    def numbers(self, decimal: str, may_be_empty: Any = False) -> np.ndarray:
        """Returns a row for each cell, and NaN for one that is allowed to be empty."""
        values, is_skipped = self.values, may_be_empty & self.is_empty()
        if self.is_text:
            other = "," if decimal == "." else "."
            ungrouped = pc.replace_substring(values, other, "")
            values = pc.if_else(
                self.matches(_grouped(other, rf"(\{decimal}\d*)?")), ungrouped, values
            )
            is_mixed = np.asarray(pc.match_substring(pc.fill_null(values, ""), other))
            values = pc.replace_substring(values, decimal, ".")
            is_number = (
                np.asarray(pc.match_substring_regex(pc.fill_null(values, ""), _NUMBER)) & ~is_mixed
            )
            self.require(is_number | is_skipped, "a number")
            values = pc.if_else(is_number, values, None)
        while pa.types.is_nested(values.type) and not pa.types.is_struct(values.type):
            sizes = np.asarray(pc.list_value_length(self.values))
            self.require(sizes == sizes[0], f"a list of {sizes[0]} numbers")
            values = values.flatten()
        try:
            numbers = (
                values.cast(pa.float64(), safe=False)
                .to_numpy(zero_copy_only=False)
                .reshape(len(self.lines), -1)
            )
        except (pa.ArrowException, ValueError):
            self.refuse(0, "a number, or a list of numbers")
        self.require((np.abs(numbers) < 3e38).all(axis=1) | is_skipped, "a finite number")
        return np.asarray(numbers)

    def labels(self, may_be_empty: Any) -> Any:
        self.require(~self.matches(_MISSING) | (may_be_empty & self.is_empty()), "an action")
        return pc.utf8_upper(self.text)

    def flags(self) -> np.ndarray:
        lower = pc.utf8_lower(self.text)
        is_true, is_false = (
            np.asarray(pc.is_in(lower, pa.array(each))) for each in (_TRUE, _FALSE)
        )
        self.require(is_true | is_false, "true or false, or 1 or 0")
        return is_true

    def seconds(self, time_format: str | None) -> np.ndarray:
        """Returns Unix times, or NaN where a cell has another format. UTC is the default zone."""
        times = pd.to_datetime(
            self.values.to_pandas(), format=time_format, errors="coerce", utc=True
        )
        return np.asarray((times - pd.Timestamp(0, tz="UTC")).dt.total_seconds())


def _grouped(separator: str, fraction: str = "") -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}(\{separator}\d{{3}})+{fraction}$"


class DecimalMark:
    """Finds out from a file's numbers whether it has decimal points or decimal commas."""

    def __init__(self) -> None:
        self._sure: set[str] = set()
        self._unsure: tuple[Cells, int] | None = None

    def see(self, cells: Cells) -> None:
        for mark in ".," if cells.is_text else "":
            is_last = (
                cells.matches(rf"^[-+]?[\d.,]*\{mark}\d*([eE][-+]?\d+)?$") & cells.are_numbers()
            )
            if (is_last & ~cells.matches(_grouped(mark))).any():
                self._sure.add(mark)
            elif is_last.any() and mark == ",":
                self._unsure = self._unsure or (cells, int(is_last.argmax()))

    def decide(self) -> str:
        if not self._sure and self._unsure is not None:
            self._unsure[0].refuse(
                self._unsure[1],
                "clear whether its comma is a decimal mark. Pass --decimal , or --decimal .",
            )
        return "," if self._sure == {","} else "."


class TimeFormat:
    """Finds the one format that all of a column's dates have."""

    def __init__(self, first: Cells) -> None:
        text = first.text[0].as_py()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            guesses = [guess_datetime_format(text, dayfirst=each) for each in (True, False)]
        if text[:4].isdigit():
            guesses = ["ISO8601"] if text[4:5] == "-" else guesses[1:]
        elif "." in text[:3]:  # Nobody writes the month first with dots.
            guesses = guesses[:1]
        self._formats = [each for each in dict.fromkeys([*guesses, *_short_years(text)]) if each]
        self._first = first

    def see(self, cells: Cells) -> None:
        read = {each: np.isfinite(cells.seconds(each)) for each in self._formats}
        if not (fitting := [each for each, is_read in read.items() if is_read.all()]):
            row = max((int(each.argmin()) for each in read.values()), default=0)
            cells.refuse(
                row,
                "a time in the format of the first row. Pass --time-format, as in '%d/%m/%Y %H:%M'",
            )
        self._formats = fitting

    def decide(self) -> str:
        if len(self._formats) > 1:
            choices = " or ".join(f"--time-format '{each}'" for each in self._formats)
            self._first.refuse(0, f"clear whether the day or the month comes first. Pass {choices}")
        return self._formats[0]


def _short_years(text: str) -> Iterable[str]:
    """Spreadsheets write two-digit years, and times without a date, which pandas does not guess."""
    date, _, time = text.partition(" ")
    clock = ":".join(["%H", "%M", "%S"][: (time or date).count(":") + 1])
    if ":" in date:
        return [clock] if date.index(":") < 3 else []
    orders = {".": ["%d.%m.%y"], "/": ["%d/%m/%y", "%m/%d/%y"]}.get(date[-3:-2], [])
    return [f"{each} {clock}" if time else each for each in orders if not date[:4].isdigit()]
