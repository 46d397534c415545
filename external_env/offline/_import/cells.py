"""Makes numbers of cells. A bad cell is reported, and so is one that can be read in two ways."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from external_env.errors import ConfigurationError
from external_env.offline._import.files import place


def key(word: str) -> str:
    """Returns one spelling for words that differ in letter case or spaces, and for 1 and 1.0."""
    word = " ".join(unicodedata.normalize("NFKC", word).casefold().upper().split())
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", word)


def by_distinct(text: Any, read: Callable[[list[str]], Any]) -> np.ndarray:
    """Returns a number or NaN for each text, and has each distinct one read only once."""
    encoded = text.dictionary_encode()
    return np.asarray(read(encoded.dictionary.to_pylist()), float)[encoded.indices.to_numpy()]


class Cells:
    """Some rows of one column."""

    def __init__(self, file: Path, name: str, lines: np.ndarray, values: Any) -> None:
        values = getattr(values, "storage", values)
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        if pa.types.is_duration(kind):
            seconds = np.asarray(values) / np.timedelta64(1, "s")
            values, kind = pa.array(seconds), pa.float64()
        self.file, self.name, self.lines, self.values = file, name, lines, values.cast(kind)
        self.is_text = str(kind) in ("string", "large_string", "string_view")
        if self.is_text:
            self.values = pc.utf8_trim_whitespace(self.text)
        is_empty = (
            pc.equal(self.values, "") if self.is_text else self.values.is_null(nan_is_null=True)
        )
        self.is_empty = np.asarray(is_empty)

    @property
    def text(self) -> Any:
        if pa.types.is_nested(self.values.type):
            self.refuse(0, "a single value")
        try:
            return self.values.cast(pa.string()).fill_null("")
        except pa.ArrowInvalid:  # Bytes that are no text, such as a UUID.
            return pa.array([(each or b"").hex() for each in self.values.to_pylist()])

    def matches(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.text, pattern))

    def require(self, is_right: np.ndarray, wanted: str) -> None:
        if not is_right.all():
            self.refuse(int(is_right.argmin()), wanted)

    def refuse(self, row: int, wanted: str) -> NoReturn:
        raise ConfigurationError(f"{self.describe(row)}, but it must be {wanted}.")

    def describe(self, row: int) -> str:
        found = "is empty" if self.is_empty[row] else f"holds {str(self.values[row])[:60]!r}"
        return f"{place(self.file, self.lines[row])}, column {self.name!r}: the cell {found}"

    def with_decimal_mark(self, mark: str) -> np.ndarray:
        """Returns the numbers that the text spells, and NaN for a cell that spells none."""
        text, plain = self.text, rf"^[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?$"
        if not self.matches(plain).all():
            group = f"[{'.,'.replace(mark, '')} '\u2019\u00a0\u202f]"
            grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+(\{mark}\d*)?$"
            text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
            ungrouped = pc.replace_substring_regex(text, group, "")
            text = pc.if_else(pc.match_substring_regex(text, grouped), ungrouped, text)
            text = pc.if_else(pc.match_substring_regex(text, plain), text, None)
        return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64()))

    def stored_numbers(self) -> np.ndarray:
        """Returns a row of numbers for each of a Parquet file's cells, which may be lists."""
        # An empty cell borrows the first value that there is, until it is set to NaN.
        values, rows, first = self.values, np.arange(len(self.lines)), self.is_empty.argmin()
        values = values.take(np.where(self.is_empty, first, rows)) if values.null_count else values
        while "list" in str(values.type).partition("<")[0]:
            sizes = np.asarray(pc.list_value_length(values)).reshape(len(rows), -1)
            self.require(sizes[:, 0] > 0, "a list of numbers")
            self.require((sizes == sizes[0, 0]).all(axis=1), "a list as long as the first one")
            values = values.flatten()
        try:
            numbers = np.asarray(values.cast(pa.float64(), safe=False)).reshape(len(rows), -1)
        except (pa.ArrowException, ValueError):
            self.refuse(0, "a number, or a list of numbers")
        return np.where(self.is_empty[:, None], np.nan, numbers) if self.is_empty.any() else numbers


class Readings:
    """The ways to read one column that fit all its cells so far, in all the files.

    A message asks for ``alike`` if a cell differs from the others, and for ``wanted`` if it is bad.
    """

    def __init__(self, ways: list[str], wanted: str, alike: str) -> None:
        self.ways, self._all, self._wanted, self._alike = ways, ways, wanted, alike
        self.doubts: dict[tuple[str, str], tuple[str, float, float]] = {}

    def read(self, cells: Cells, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Returns the values in the first way that fits. ``read`` gives NaN where a way fails."""
        values = {way: read(way) for way in self.ways}
        failed = {way: np.isnan(own) & ~cells.is_empty for way, own in values.items()}
        self.ways = [way for way in self.ways if not failed[way].any()]
        if not self.ways:
            row = max(int(each.argmax()) for each in failed.values())
            is_bad = all(np.isnan(read(way)[row]) for way in self._all)
            cells.refuse(row, self._wanted if is_bad else self._alike)
        for one, other in itertools.combinations(self.ways, 2):
            for row in np.flatnonzero(np.abs(values[one] - values[other]) > 0)[:1]:
                doubt = cells.describe(row), values[one][row], values[other][row]
                self.doubts.setdefault((one, other), doubt)
        return values[self.ways[0]]

    def require_one(self, option: str, show: Callable[[float], str]) -> None:
        for (one, other), (cell, first, second) in self.doubts.items():
            if one in self.ways and other in self.ways:
                raise ConfigurationError(
                    f"{cell}, which can be read in two ways. Pass {option} '{one}' if it means "
                    f"{show(first)}, or {option} '{other}' if it means {show(second)}."
                )
