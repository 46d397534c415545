"""Reads tables as rows of numbers, after a first pass that finds out how they are written."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from external_env.errors import ConfigurationError
from external_env.offline._import.cells import Cells, Readings, key
from external_env.offline._import.options import Options
from external_env.offline._import.store import NAME_SEPARATOR, Rows
from external_env.offline._import.tables import Tables
from external_env.offline._import.times import Times

_MOST_WORDS = 1000
_MISSING = r"(?i)^(#.*|n/?a|nan|null|-+|\?+|err(or)?(:.*)?|[-+]?inf(inity)?)$"
# A number with a unit is a bad cell and no word, but an action may be called 2x.
_NO_WORD = {"obs": r"^\PL*\pN", "action": r"^\PL*\pN(\PL*|[eE][-+]?\d+|\s.*)$"}
_TWO_READINGS = r"^\D?[1-9]\d{0,2}[.,]\d{3}$"
_COUNTER = r"^[-+]?[\d, ]*\.?\d*([eE][-+]?\d+)?$|^[\d.]*,\d*$"
_DIGITS_OF_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"


class TableReader:
    """Yields the rows of some files, all read in one way.

    Attributes:
        words: For each column that holds words, those words in the order of their numbers.
        counts: For each number of the observation and the action, how many words it has, or 0.
        times: The reader of the dates, if the time columns hold any.
    """

    def __init__(self, files: list[Path], options: Options, tables: Tables) -> None:
        self._files, self._options, self._tables = files, options, tables
        self.words, self._numbers = dict[str, list[str]](), dict[str, Readings]()
        self._dated, self.counts = list[str](), list[int]()
        self.times: Times | None = None
        self._word_column = dict(zip(options.next_obs, options.obs, strict=False))
        for number, batch in enumerate(b for file in files for b in tables.read(file)):
            if not number:
                self._classify(batch)
            self._survey(batch)
        tables.left_out.clear()
        self._marks = self._decimal_marks()
        if self.times:
            self.times.decide()

    def _classify(self, batch: dict[str, Cells]) -> None:
        """Tells from the first rows which columns hold words, dates and numbers."""
        options = self._options
        for role, pattern in _NO_WORD.items():
            for cells in map(batch.__getitem__, getattr(options, role)):
                if cells.is_text and (cells.matches(pattern) | cells.is_empty).mean() <= 0.5:
                    self.words[cells.name] = []
        self._labelled = [name for name in options.action if name in self.words] or options.action
        self._labelled = self._labelled if options.labels else []
        self.words |= {name: list(map(key, options.labels)) for name in self._labelled}
        self._dated = [
            name
            for name in options.time
            if options.time_format
            or batch[name].matches(_DIGITS_OF_DATE)[0]
            or not batch[name].matches(_COUNTER)[0]
        ]
        if self._dated:
            self.times = Times(self._dates(batch), options.time_format)
        numeric = [*options.obs, *options.next_obs, *options.action, *options.reward, *options.prob]
        for name in [*numeric, *options.time]:
            if self._word_column.get(name, name) not in [*self.words, *self._dated]:
                wanted = "a number that is written like the others"
                wanted += ", or a word that --labels lists" * (name in options.action)
                self._numbers[name] = Readings([".", ","], wanted)

    def _survey(self, batch: dict[str, Cells]) -> None:
        for name, cells in batch.items():
            if name in self._numbers and cells.is_text:
                self._numbers[name].see(cells, cells.with_decimal_mark)
            elif (own := self._word_column.get(name, name)) in self.words.keys() - self._labelled:
                role = "action" if name in self._options.action else "obs"
                wanted = "a word" + ", or be listed in --labels" * (role == "action")
                cells.require(~cells.matches(f"{_MISSING}|{_NO_WORD[role]}"), wanted)
                found = {key(each) for each in cells.text.unique().to_pylist() if each}
                self.words[own] = sorted(found.union(self.words[own]))
                if len(self.words[own]) > _MOST_WORDS:
                    raise ConfigurationError(
                        f"The column {name!r} has more than {_MOST_WORDS:,} different words."
                    )
        if self.times:
            self.times.see(self._dates(batch))

    def _decimal_marks(self) -> dict[str, str]:
        """Other columns can show that 1.250 is 1.25, but only its own can show that it is 1250."""
        shown = {own.ways[0] for own in self._numbers.values() if len(own.ways) == 1}
        shown = shown or ({"."} if self._tables.separators == {","} else set())
        for own in self._numbers.values():
            if len(own.ways) > 1 and self._options.decimal:
                own.ways = [self._options.decimal]
            elif len(own.ways) > 1 and shown == {own.smaller_way()}:
                own.ways = list(shown)
        show = "{:.10g}".format
        return {name: own.choose("--decimal", show) for name, own in self._numbers.items()}

    def _dates(self, batch: dict[str, Cells]) -> Cells:
        """Joins a date's column with that of the time of day."""
        parts = [batch[name] for name in self._dated]
        joined = pc.binary_join_element_wise(*(each.text for each in parts), " ")
        for cells in parts:
            cells.require(~cells.is_empty, "a time")
        return replace(parts[0], name=",".join(self._dated), values=joined)

    def __iter__(self) -> Iterator[Rows]:
        return (self._rows(batch) for file in self._files for batch in self._tables.read(file))

    def _rows(self, batch: dict[str, Cells]) -> Rows:
        options, reward = self._options, batch[self._options.reward[0]]
        # A row without an action and a reward holds only an episode's last observation.
        is_last = np.all([batch[name].is_empty for name in (reward.name, *options.action)], axis=0)

        def matrix(names: list[str], may_be_empty: np.ndarray | bool = False) -> np.ndarray:
            parts = [self._values(batch[name], may_be_empty) for name in names]
            return np.hstack([np.empty((len(is_last), 0)), *parts])

        def flags(names: list[str]) -> np.ndarray:
            return batch[names[0]].flags() if names else np.zeros(len(is_last), bool)

        rewards, probabilities = matrix(options.reward, is_last), matrix(options.prob, True)
        reward.require(np.full(len(rewards), rewards.shape[1] == 1), "one number")
        for name in options.prob:
            batch[name].require(~(probabilities[:, 0] <= 0), "above 0, and not a logarithm")
        for name in options.episode:
            batch[name].require(~batch[name].is_empty, "an episode's name")
        names = [batch[name].text for name in options.episode]
        times = [
            self.times.seconds(self._dates(batch))
            if self.times and name in self._dated
            else matrix([name])[:, 0]
            for name in options.time
            if name not in self._dated[1:]
        ]
        self.counts = self.counts or [
            len(self.words.get(name, ()))
            for name in (*options.obs, *options.action)
            for _ in matrix([name], is_last).T
        ]
        return Rows(
            reward.file,
            reward.lines,
            pc.binary_join_element_wise(*names, NAME_SEPARATOR) if names else None,
            times,
            matrix(options.obs),
            matrix(options.next_obs, is_last),
            matrix(options.action, is_last),
            rewards[:, 0],
            np.log(probabilities[:, 0]) if options.prob else np.full(len(rewards), np.nan),
            flags(options.terminated),
            flags(options.truncated),
        )

    def _values(self, cells: Cells, may_be_empty: np.ndarray | bool) -> np.ndarray:
        if (known := self.words.get(self._word_column.get(cells.name, cells.name))) is not None:
            numbers = cells.numbered({word: i for i, word in enumerate(known)})
            is_known = np.isfinite(numbers) | (may_be_empty & cells.is_empty)
            cells.require(is_known, f"one of {', '.join(known[:20])}")
            return numbers[:, None]
        mark, given = self._marks[cells.name], self._options.decimal
        if cells.is_text and given and given != mark:
            wanted = f"read with '{mark}' like other cells of its column, against --decimal"
            cells.require(~cells.matches(_TWO_READINGS), wanted)
        return cells.numbers(mark, may_be_empty)
