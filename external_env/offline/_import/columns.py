"""Turns the columns of tables into numbers, and reads each in one way in all the files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from external_env.offline._import.cells import Cells, Readings, by_distinct, key
from external_env.offline._import.options import Options
from external_env.offline._import.store import NAME_SEPARATOR, Rows
from external_env.offline._import.tables import Tables
from external_env.offline._import.times import Times

_MOST_WORDS = 1000
_MISSING = r"(?i)^(#.*|n/?a|nan|null|-+|\?+|err(or)?(:.*)?|[-+]?inf(inity)?)$"
# A number with a unit is a bad cell and no word, but an action may be called 2x.
_AMOUNT = r"^\S+[\pZ\p{Sc}]-?\d+[.,]\d+$|^[\w.]+\(\[*-?\d"  # EUR 1,50 or tensor(0.5).
_NO_WORD = {"obs": r"^\PL*\pN", "action": r"^\PL*\pN(\PL*|[eE][-+]?\d+|\s.*)$"}
_NO_WORD = {role: f"{_MISSING}|{_AMOUNT}|{each}" for role, each in _NO_WORD.items()}
_COUNTER = r"^[-+]?([\d,\pZ]*\.?\d*([eE][-+]?\d+)?|[\d.]*,\d*)$"
_DIGITS_OF_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
_FLAGS = dict.fromkeys(["1", "TRUE", "YES", "Y", "T", "WAHR", "VRAI", "VERDADERO", "VERO"], 1)
_FLAGS |= dict.fromkeys(["0", "FALSE", "NO", "N", "F", "", "FALSCH", "FAUX", "FALSO"], 0)


class TableReader:
    """Yields rows in the way that fits the cells so far. ``decide`` says if that was the right one.

    Attributes:
        words: For each column that holds words, those words in the order of their numbers.
        counts: For each number of the observation and the action, its count of words, or 0.
    """

    def __init__(self, files: list[Path], options: Options, database: Any, folder: Path) -> None:
        names = list(dict.fromkeys(name for own in options.columns.values() for name in own))
        self._files, self._options = files, options
        self.tables = Tables(names, options.encoding, database, folder)
        self.words, self._numbers = dict[str, list[str]](), dict[str, Readings]()
        self.counts, self._first_way = list[int](), list[Any]()
        self.times: Times | None = None

    def __iter__(self) -> Iterator[Rows]:
        self.tables.left_out.clear()
        for batch in (each for file in self._files for each in self.tables.read(file)):
            if not self._first_way:
                self._classify(batch)
            yield self._rows(batch)
            self._first_way = self._first_way or self._way()

    def decide(self) -> bool:
        """Refuses a column with two readings. Returns whether the rows must be read again."""
        shown = {own.ways[0] for own in self._numbers.values() if len(own.ways) == 1}
        shown = shown or ({"."} if self.tables.separators == {","} else set())
        for own in (each for each in self._numbers.values() if len(each.ways) > 1 and each.doubts):
            # Other columns can show that 1.250 is 1.25, but only its own that it is 1250.
            _, with_point, with_comma = own.doubts[".", ","]
            mark = "." if abs(with_point) < abs(with_comma) else ","
            if self._options.decimal or shown == {mark}:
                own.ways = [self._options.decimal or mark]
            own.require_one("--decimal", "{:.10g}".format)
        if self.times:
            self.times.decide()
        return self._way() != self._first_way

    def _way(self) -> list[Any]:
        dates = self.times and (self.times.readings.ways[0], self.times.year)
        return [dates, *self.words.values(), *(own.ways[0] for own in self._numbers.values())]

    def _classify(self, batch: dict[str, Cells]) -> None:
        """Tells from the first rows which columns hold words, and which dates."""
        names, given = self._options.columns, self._options.time_format
        for role, no_word in _NO_WORD.items():
            for cells in (batch[name] for name in names[role] if batch[name].is_text):
                if (cells.matches(no_word) | cells.is_empty).mean() <= 0.5:
                    self.words[cells.name] = []
        labelled = [name for name in names["action"] if name in self.words] or names["action"]
        self._labelled = labelled if self._options.labels else []
        self.words |= {name: list(map(key, self._options.labels)) for name in self._labelled}
        self._dated = [name for name in names["time"] if given or _holds_dates(batch[name])]

    def _rows(self, batch: dict[str, Cells]) -> Rows:
        names, reward = self._options.columns, batch[self._options.columns["reward"][0]]
        # A row without an action and a reward holds only an episode's last observation.
        is_last = np.all([batch[name].is_empty for name in (reward.name, *names["action"])], axis=0)
        may_lack = {"action": is_last, "reward": is_last, "next_obs": is_last, "prob": True}
        values, counts = dict[str, Any](), list[int]()
        for role in "obs", "action", "reward", "next_obs", "prob":
            parts = [self._values(batch[n], role, may_lack.get(role, False)) for n in names[role]]
            for name, part in zip(names[role], parts, strict=True):
                counts += [len(self.words.get(name, ()))] * part.shape[1]
            values[role] = np.hstack([np.empty((len(is_last), 0)), *parts])
        self.counts, values["logp"] = counts, np.full(len(is_last), np.nan)
        for role in "reward", "prob":
            if values[role].shape[1] > 1:
                batch[names[role][0]].refuse(0, "one number")
        for name in names["prob"]:
            batch[name].require(~(values["prob"][:, 0] <= 0), "above 0, and not a logarithm")
            values["logp"] = np.log(values["prob"][:, 0])
        for role in "terminated", "truncated":
            values[role] = _flags(batch[names[role][0]]) if names[role] else np.zeros_like(is_last)
        times = [
            self._dates(batch) if name in self._dated else self._values(batch[name], "time")[:, 0]
            for name in names["time"]
            if name not in self._dated[1:]
        ]
        episodes = _joined(batch, names["episode"], NAME_SEPARATOR) if names["episode"] else None
        return Rows(reward.file, reward.lines, episodes and episodes.text, times, values)

    def _dates(self, batch: dict[str, Cells]) -> np.ndarray:
        cells = _joined(batch, self._dated, " ")
        self.times = self.times or Times(cells.text[0].as_py(), self._options.time_format)
        return self.times.read(cells)

    def _values(self, cells: Cells, role: str, may_be_empty: Any = False) -> np.ndarray:
        names, name, given = self._options.columns, cells.name, self._options.decimal
        if role == "next_obs":
            name = dict(zip(names[role], names["obs"], strict=False)).get(name, name)
        if name in self.words:
            values, wanted = self._numbered(cells, name, role), f"one of {self.words[name][:20]}"
        elif cells.is_text:
            if role == "time" and not given:
                marked = "marked as a date or a time with --time-format, as in '%d.%m', or as a"
                cells.require(~cells.matches(r"^0\d\.\d\d$"), f"{marked} number with --decimal '.'")
            wanted = "a number" + ", or a word that --labels lists" * (role == "action")
            alike = f"{wanted}, with the same decimal mark as the rest of its column"
            own = self._numbers.setdefault(name, Readings([".", ","], wanted, alike))
            values = own.read(cells, cells.with_decimal_mark)[:, None]
            if given and given not in own.ways:
                cells.require(~cells.matches(r"^\D?[1-9]\d{0,2}[.,]\d{3}$"), alike)
        else:
            values, wanted = cells.stored_numbers(), "a finite number"
        cells.require((np.abs(values) < 3e38).all(axis=1) | (may_be_empty & cells.is_empty), wanted)
        return values

    def _numbered(self, cells: Cells, name: str, role: str) -> np.ndarray:
        if name not in self._labelled:
            is_bad = cells.matches(_NO_WORD.get(role, _NO_WORD["obs"]))
            cells.require(~is_bad, "a word" + ", or listed in --labels" * (role == "action"))
            found = {key(each) for each in cells.text.unique().to_pylist() if each}
            self.words[name] = sorted(found.union(self.words[name]))
            if len(self.words[name]) > _MOST_WORDS:
                cells.refuse(0, f"one of at most {_MOST_WORDS:,} different words")
        return _looked_up(cells, {word: i for i, word in enumerate(self.words[name])})[:, None]


def _holds_dates(cells: Cells) -> bool:
    """Ten digits may also be a Unix time, so they are a date only if every cell is one."""
    is_date = cells.matches(rf"{_DIGITS_OF_DATE}( ?\d{{4}}| ?\d{{6}})?$")[0]
    has_hours = cells.matches(rf"{_DIGITS_OF_DATE} ?([01]\d|2[0-3])$").all()
    return bool(is_date or has_hours or not cells.matches(_COUNTER)[0])


def _looked_up(cells: Cells, numbers: dict[str, int]) -> np.ndarray:
    return by_distinct(cells.text, lambda words: [numbers.get(key(each)) for each in words])


def _flags(cells: Cells) -> np.ndarray:
    flags = _looked_up(cells, _FLAGS)
    cells.require(np.isfinite(flags) | cells.is_empty, "true or false, or 1 or 0")
    return np.asarray(flags == 1)


def _joined(batch: dict[str, Cells], names: list[str], separator: str) -> Cells:
    for name in names:
        batch[name].require(~batch[name].is_empty, "filled in")
    text = pc.binary_join_element_wise(*(batch[name].text for name in names), separator)
    return Cells(batch[names[0]].file, ",".join(names), batch[names[0]].lines, text)
