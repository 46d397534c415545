"""Makes numbers, words and flags of cells. A bad cell is reported, and never becomes a number."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from external_env.errors import ConfigurationError
from external_env.offline._import.files import place

_FLAGS = dict.fromkeys(["1", "TRUE", "YES", "Y", "T"], 1)
_FLAGS |= dict.fromkeys(["0", "FALSE", "NO", "N", "F", ""], 0)


def key(word: str) -> str:
    """Returns one spelling for names that differ in letter case or spaces, and for 1 and 1.0."""
    word = " ".join(unicodedata.normalize("NFKC", word).casefold().upper().split())
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", word)


@dataclass(frozen=True)
class Cells:
    """Some rows of one column."""

    file: Path
    name: str
    lines: np.ndarray
    values: Any

    @classmethod
    def of(cls, file: Path, name: str, lines: np.ndarray, values: Any) -> "Cells":
        values = getattr(values, "storage", values)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if "string" in str(values.type) and not pa.types.is_nested(values.type):
            values = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("")
        return cls(file, name, lines, values)

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.values.type))

    @functools.cached_property
    def text(self) -> Any:
        try:
            return self.values.cast(pa.string()).fill_null("")
        except pa.ArrowException:
            self.refuse(0, "a single value")

    @functools.cached_property
    def is_empty(self) -> np.ndarray:
        values = self.values
        return np.asarray(
            pc.equal(values, "") if self.is_text else values.is_null(nan_is_null=True)
        )

    def matches(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.text, pattern))

    def require(self, is_right: np.ndarray, wanted: str) -> None:
        if not is_right.all():
            self.refuse(int(is_right.argmin()), wanted)

    def refuse(self, row: int, wanted: str) -> NoReturn:
        raise ConfigurationError(f"{self.describe(row)}, but it must be {wanted}.")

    def describe(self, row: int) -> str:
        value = self.values[row].as_py()
        found = "is empty" if value in ("", None) else f"holds {str(value)[:60]!r}"
        return f"{place(self.file, self.lines[row])}, column {self.name!r}: the cell {found}"

    def with_decimal_mark(self, mark: str) -> np.ndarray:
        """Returns the numbers that the text spells, and NaN for a cell that spells none."""
        text, pattern = self.text, rf"^[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?$"
        if not self.matches(pattern).all():
            group = f"[{'.,'.replace(mark, '')} '\u2019\u00a0\u202f]"
            text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
            is_grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+(\{mark}\d*)?$"
            ungrouped = pc.replace_substring_regex(text, group, "")
            text = pc.if_else(pc.match_substring_regex(text, is_grouped), ungrouped, text)
            text = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
        text = text if mark == "." else pc.replace_substring(text, ",", ".")
        return np.asarray(text.cast(pa.float64()))

    def numbers(self, mark: str, may_be_empty: Any = False) -> np.ndarray:
        """Returns a row for each cell, with NaN for one that is allowed to be empty."""
        values = pa.array(self.with_decimal_mark(mark)) if self.is_text else self.values
        while "list" in str(values.type).partition("<")[0]:
            sizes = np.asarray(pc.list_value_length(values)).reshape(len(self.lines), -1)
            self.require((sizes == sizes[0, 0]).all(axis=1), "a list as long as the first one")
            values = values.flatten()
        try:
            numbers = np.asarray(values.cast(pa.float64(), safe=False)).reshape(len(self.lines), -1)
        except (pa.ArrowException, ValueError):
            self.refuse(0, "a number, or a list of numbers")
        is_finite = (np.abs(numbers) < 3e38).all(axis=1)
        self.require(is_finite | (may_be_empty & self.is_empty), "a finite number")
        return numbers

    def look_up(self, find: Callable[[Any], Any], text: Any = None) -> np.ndarray:
        """Returns a number or NaN for each cell. ``find`` gets each distinct text only once."""
        encoded = (self.text if text is None else text).dictionary_encode()
        return np.asarray(find(encoded.dictionary.to_pylist()), float)[encoded.indices]

    def numbered(self, words: Mapping[str, int]) -> np.ndarray:
        return self.look_up(lambda texts: [words.get(key(each), np.nan) for each in texts])

    def flags(self) -> np.ndarray:
        flags = self.numbered(_FLAGS)
        self.require(np.isfinite(flags) | self.is_empty, "true or false, or 1 or 0")
        return np.asarray(flags == 1)


class Readings:
    """The ways to read one column that fit all its cells so far, in all the files."""

    def __init__(self, ways: list[str], wanted: str) -> None:
        self.ways, self._wanted = ways, wanted
        self._doubts: dict[tuple[str, str], tuple[str, float, float]] = {}

    def see(self, cells: Cells, read: Callable[[str], np.ndarray]) -> None:
        """``read`` returns the cells' values in one of the ways, and NaN where it fails."""
        values = {way: read(way) for way in self.ways}
        failed = {way: np.isnan(own) & ~cells.is_empty for way, own in values.items()}
        self.ways = [way for way in self.ways if not failed[way].any()]
        if not self.ways:
            cells.refuse(max(int(each.argmax()) for each in failed.values()), self._wanted)
        for one, other in itertools.combinations(self.ways, 2):
            for row in np.flatnonzero(np.abs(values[one] - values[other]) > 0)[:1]:
                doubt = cells.describe(row), values[one][row], values[other][row]
                self._doubts.setdefault((one, other), doubt)

    def smaller_way(self) -> str | None:
        """Returns the way that gives the first doubtful cell the smaller value."""
        for (one, other), (_, first, second) in self._doubts.items():
            return one if abs(first) < abs(second) else other
        return None

    def choose(self, option: str, show: Callable[[float], str]) -> str:
        """Returns a way that is left, or refuses if two of them give different values."""
        for (one, other), (cell, first, second) in self._doubts.items():
            if one in self.ways and other in self.ways:
                raise ConfigurationError(
                    f"{cell}, which can be read in two ways. Pass {option} '{one}' if it means "
                    f"{show(first)}, or {option} '{other}' if it means {show(second)}."
                )
        return self.ways[0]
