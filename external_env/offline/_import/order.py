"""Sorts rows into episodes, and decides what becomes of each. An unclear order is refused."""

import glob
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline._import.files import place
from external_env.offline._import.options import Options
from external_env.offline._import.store import Store
from external_env.offline._import.times import Times

# Each row beside the one before it. A file is a part of its own if episodes do not cross files.
_PAIRS = """
    CREATE VIEW {name} AS SELECT *, lag(row) OVER () AS before, lag(file) OVER () AS file_before,
        coalesce(part = lag(part) OVER () AND name = lag(name) OVER (), false) AS follows,
        follows AND coalesce({same_keys}, false) AS is_tie,
        is_tie AND hash = lag(hash) OVER () AS is_repeat,
        CASE WHEN follows THEN time - lag(time) OVER () END AS elapsed,
        lag(has_action AND NOT (terminated OR truncated)) OVER () AS was_open
    FROM {source}"""
# Clocks go back early on October's last Sunday, or on the first of November or April.
_NIGHT = """
    CREATE MACRO may_repeat(t) AS dayofweek(t) = 0 AND hour(t) < 4
        AND (month(t) = 10 AND day(t) >= 25 OR month(t) IN (4, 11) AND day(t) <= 7)"""
_OVERLAP = """
    WITH ends AS (SELECT unnest([min(row), max(row)]) AS row, unnest([0, 1]) AS side
            FROM sorted GROUP BY file, name),
        once AS (SELECT name, file, time, hash, min(row) AS row FROM sorted
            WHERE hash IN (SELECT hash FROM sorted JOIN ends USING (row))
            GROUP BY ALL HAVING count(*) = 1)
    SELECT arg_min([a.row, b.row], a.row) FROM ends JOIN once a USING (row) JOIN once b
        ON (a.name, a.hash, a.time) IS NOT DISTINCT FROM (b.name, b.hash, b.time) AND a.file <> b.file
    GROUP BY a.name, least(a.file, b.file), greatest(a.file, b.file) HAVING count(DISTINCT side) = 2"""
_INTERLEAVED = """
    SELECT first([before, row]) FROM (SELECT *, lag(is_repeat) OVER () OR lead(is_repeat) OVER ()
        OR is_repeat AS is_shared FROM all_pairs)
    WHERE follows AND file <> file_before AND is_shared IS NOT true
    GROUP BY name, least(file, file_before), greatest(file, file_before) HAVING count(*) > 1"""
_RESTARTED = """
    SELECT [before, row] FROM pairs JOIN (
        SELECT file AS file_before, max(start) AS last_start
        FROM (SELECT file, min(row) AS start FROM sorted GROUP BY file, name) GROUP BY file
    ) USING (file_before) WHERE follows AND was_open AND file <> file_before
        AND (before < last_start OR list_has_any({rotated}, [file, file_before]))"""
_REPEATED_HOUR = """
    WITH nights AS (SELECT coalesce(may_repeat(try(make_timestamp((time * 1e6)::BIGINT))), false) AS is_night,
        min([before, row]) AS rows, min(row < before) <> max(row < before) AS is_mixed
        FROM pairs WHERE follows AND file = file_before GROUP BY is_night)
    SELECT rows FROM nights WHERE is_night AND is_mixed
        AND NOT EXISTS (FROM nights WHERE NOT is_night AND is_mixed)"""
_WRAPPED = """
    SELECT arg_max([before, row], elapsed + 1e9 * (row < before)::INT) FROM pairs WHERE follows
    GROUP BY part, name HAVING min(row < before) <> max(row < before) OR max(elapsed) > {period} / 2"""
_TIED = """
    SELECT any_value([before, row]) FILTER (is_tie) FROM pairs WHERE follows GROUP BY part, name
    HAVING bool_or(is_tie) AND (bool_or(is_tie AND file <> file_before)
        OR bool_or(row < before AND file = file_before) OR {has_repeats})"""
_STEPS = """
    WITH gaps AS (SELECT *, coalesce(elapsed > $limit AND elapsed > $factor * coalesce(least(
            nullif(lag(elapsed) OVER (), 0), nullif(lead(elapsed) OVER (), 0)), 0), false)
            AND was_open AS is_gap FROM pairs),
        ahead AS (SELECT *, lead(row) OVER () AS after, lead(is_gap, 1, false) OVER () AS is_cut,
            lead(follows, 1, false) OVER () AND NOT is_cut AS goes_on,
            goes_on AND NOT lead(has_action, 1, true) OVER () AS before_final,
            terminated OR before_final AND lead(terminated, 1, false) OVER () AS ends,
            truncated OR before_final AND lead(truncated, 1, false) OVER () AS is_stopped FROM gaps),
        judged AS (SELECT *,
            ends OR $terminal AND (before_final OR NOT goes_on) AND NOT (is_stopped OR is_cut) AS is_terminal,
            goes_on AND (before_final OR NOT (terminated OR truncated)) AS has_next,
            has_action AND (has_next OR is_terminal OR $next_obs) AS is_step FROM ahead)
    SELECT row, CASE WHEN has_next THEN after ELSE row END AS next_row, part, name, file, line, time,
        has_action, is_step, is_terminal, is_stopped, is_cut, is_tie,
        has_action AND NOT (is_step OR is_cut OR is_stopped) AS is_lost,
        NOT (has_next AND lead(is_step, 1, false) OVER ()) AS is_end FROM judged"""
_WHICH = (
    "Pass --across-files separate if each file has episodes of its own, or --across-files join if "
    "the files are parts of one log"
)


class Order:
    """Raises ``ConfigurationError`` if the rows can be put in order in more than one way."""

    def __init__(self, database: Any, store: Store, options: Options, times: Times | None) -> None:
        self._sql, self._store, self._options = database.execute, store, options
        self._database = database
        self._is_joined = (options.across_files or ("join" if options.episode else "")) == "join"
        keys = ", ".join(store.keys)
        self._sql(
            f"CREATE TABLE sorted AS SELECT *, {0 if self._is_joined else 'file'} AS part "
            f"FROM read_parquet(?) ORDER BY part, try_cast(name AS DOUBLE), name, {keys}, row",
            [glob.escape(str(store.index))],
        )
        same_keys = " AND ".join(f"{each} = lag({each}) OVER ()" for each in store.keys)
        self._sql(_PAIRS.format(name="all_pairs", source="sorted", same_keys=same_keys))
        (self.repeats,) = self._sql("SELECT count(*) FROM all_pairs WHERE is_repeat").fetchone()
        source = f"(SELECT row, file, line, name, hash, has_action, terminated, truncated, part, {keys} FROM all_pairs WHERE NOT is_repeat)"
        self._sql(
            _PAIRS.format(
                name="pairs", source=source if self.repeats else "sorted", same_keys=same_keys
            )
        )
        self._check(times)
        self._warn_of_spellings()

    def _check(self, times: Times | None) -> None:
        options, files = self._options, self._store.files
        if len(files) > 1 and not options.across_files:
            rotated = [i for i, file in enumerate(files) if re.search(r"sv\.\d{1,3}\b", file.name)]
            if options.episode and options.time:
                self._refuse(
                    _INTERLEAVED, f"belong to episodes of one name whose times overlap. {_WHICH}"
                )
            else:
                self._refuse(
                    _OVERLAP,
                    f"are the same, and the files seem to overlap. {_WHICH}, with --time to take each step once",
                )
            if options.episode and not options.time:
                self._refuse(
                    _RESTARTED.format(rotated=f"{rotated}::INT[]"),
                    f"have the same episode's name, but may not follow each other. {_WHICH}, and "
                    "then pass --time or name the files from the oldest to the newest",
                )
        if times and times.period:
            self._refuse(
                _WRAPPED.format(period=times.period),
                "have times without a whole date, so either may come first. Add the date's column "
                "to --time, or leave out --time if the rows are in order",
            )
        elif times and times.is_local:
            self._sql(_NIGHT)
            self._refuse(
                _REPEATED_HOUR,
                "are from a night in which an hour comes twice, as summer time ends. Leave out "
                "--time if the rows are in order, or give the times with their offset from UTC",
            )
        self._refuse(
            _TIED.format(has_repeats=self.repeats > 0),
            "have the same episode and time, but other values. If they are of different episodes, "
            "add a column to --episode or pass --across-files separate. If one follows the other, "
            "add a column to --time or leave --time out",
        )

    def _refuse(self, query: str, problem: str) -> None:
        for (rows,) in self._sql(f"{query} LIMIT 1").fetchall():
            found = self._sql("SELECT file, line FROM sorted WHERE row IN ? ORDER BY row", [rows])
            one, other = (place(self._store.files[file], line) for file, line in found.fetchall())
            raise ConfigurationError(f"{one}, and {other}, {problem}.")

    def _warn_of_spellings(self) -> None:
        names = "SELECT min(name), max(name) FROM (SELECT DISTINCT name FROM sorted) GROUP BY lower(nfc_normalize(name))"
        for one, other in self._sql(f"{names} HAVING count(*) > 1 LIMIT 1").fetchall():
            warnings.warn(
                f"The episodes {one!r} and {other!r} differ only in how they are spelled, and are "
                "kept apart. If they are one, spell them alike and import the log again.",
                ExternalEnvWarning,
                stacklevel=5,
            )

    def rows(self, at_once: int) -> Iterator[Any]:
        """Yields all rows but the repeated ones in order, each with what becomes of it."""
        limit, factor = self._options.max_gap, 0.0
        if limit is None:
            sample = "SELECT elapsed FROM pairs WHERE elapsed > 0 AND was_open ORDER BY hash(row) LIMIT 9999"
            intervals = self._sql(sample).fetchnumpy()["elapsed"]
            usual = np.quantile(intervals, 0.75, method="lower") if len(intervals) else np.inf
            is_regular = len(intervals) and np.isclose(intervals, usual, 0.1, 0).mean() >= 0.9
            factor = 1.5 if is_regular else 10.0
            limit = factor * float(usual)
        values = {"limit": limit, "factor": factor, "terminal": self._options.ends_are_terminal}
        values["next_obs"] = self._store.record["next_obs"].itemsize > 0
        yield from self._database.sql(_STEPS, params=values).to_arrow_reader(at_once)
