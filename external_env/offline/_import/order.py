"""Sorts rows into episodes, and decides what becomes of each. An unclear order is refused."""

import glob
import re
import warnings
from typing import Any

import numpy as np

from external_env.errors import ConfigurationError, ExternalEnvWarning
from external_env.offline._import.files import place
from external_env.offline._import.options import Options
from external_env.offline._import.store import Store
from external_env.offline._import.times import Times

# `pairs` has each row beside the one before it. Where episodes end with their file, it is a part.
_SORT = """
    SET memory_limit = '80MB';
    CREATE TABLE sorted AS SELECT *, {part} AS part FROM rows
    ORDER BY part, try_cast(name AS DOUBLE), name, {keys}, row;
    CREATE VIEW pairs AS SELECT *, lag(row) OVER () AS previous, lag(file) OVER () AS other_file,
        (part = lag(part) OVER () AND name = lag(name) OVER ()) IS true AS follows,
        follows AND ({same_keys}) IS true AS is_tie, is_tie AND hash = lag(hash) OVER () AS is_copy,
        CASE WHEN follows THEN time - lag(time) OVER () END AS elapsed, row < previous AS is_back,
        lag(has_action AND NOT (terminated OR truncated)) OVER () AS was_open FROM sorted"""
_WHICH = (
    "Pass --across-files separate if each file has episodes of its own. If the files are parts of "
    "one log, pass --across-files join, and either pass --time or name the oldest file first."
)
# Each check has a query for two rows that can be ordered in two ways, and its message.
_OVERLAP = (
    """WITH ends AS (SELECT unnest([min(row), max(row)]) AS row, unnest([0, 1]) AS side
            FROM sorted GROUP BY file, name),
        once AS (SELECT file, hash(name, time, hash) AS content, min(row) AS row FROM sorted WHERE
            hash IN (SELECT hash FROM sorted JOIN ends USING (row)) GROUP BY ALL HAVING count() = 1)
    SELECT min([a.row, b.row]) FROM ends JOIN once a USING (row) JOIN once b USING (content) WHERE
    a.file <> b.file GROUP BY list_sort([a.file, b.file]) HAVING count(DISTINCT side) = 2""",
    f"are the same, and the files seem to overlap. {_WHICH}",
)
_INTERLEAVED = (
    """SELECT min([previous, row]) FROM (SELECT *, is_copy OR lag(is_copy) OVER ()
        OR lead(is_copy) OVER () AS is_shared FROM pairs)
    WHERE follows AND file <> other_file AND is_shared IS NOT true
    GROUP BY name, list_sort([file, other_file]) HAVING count() > 1""",
    f"belong to episodes of one name whose times overlap. {_WHICH}",
)
_RESTARTED = (
    """SELECT [previous, row] FROM pairs JOIN (SELECT file AS other_file, max(start) AS last_start
        FROM (SELECT file, min(row) AS start FROM sorted GROUP BY file, name) GROUP BY file)
    USING (other_file) WHERE follows AND was_open AND file <> other_file
        AND (previous < last_start OR list_has_any({rotated}, [file, other_file]))""",
    f"have the same episode's name, but may not follow each other. {_WHICH}",
)
_WRAPPED = (
    """SELECT arg_max([previous, row], (is_back, elapsed)) FROM pairs WHERE follows
    GROUP BY part, name HAVING min(is_back) <> max(is_back) OR max(elapsed) > {period} / 2""",
    "have times without a whole date, so either may come first. Add the date's column to --time, "
    "or leave out --time if the rows are in order.",
)
# Clocks go back early on October's last Sunday, or on the first of November or April.
_REPEATED_HOUR = (
    """WITH nights AS (SELECT dayofweek(t) = 0 AND hour(t) < 4 AND (month(t) = 10 AND day(t) >= 25
            OR month(t) IN (4, 11) AND day(t) <= 7) AS is_night, min([previous, row]) AS rows
        FROM (SELECT *, try(epoch_ms((time * 1e3)::BIGINT)) AS t FROM pairs)
        WHERE follows AND file = other_file GROUP BY is_night HAVING min(is_back) <> max(is_back))
    SELECT any_value(rows) FROM nights HAVING bool_and(is_night)""",
    "are from a night in which an hour comes twice, as summer time ends. Leave out --time if the "
    "rows are in order, or give the times with their offset from UTC.",
)
_TIED = (
    """SELECT min([previous, row]) FILTER (is_tie) FROM pairs WHERE follows GROUP BY part, name
    HAVING bool_or(is_tie) AND ({has_copies} OR bool_or(if(file = other_file, is_back, is_tie)))""",
    "have the same episode and time, but other values. If they are of different episodes, add a "
    "column to --episode or pass --across-files separate. If one follows the other, add a column "
    "to --time or leave --time out.",
)
_REPEATS = (
    "Rows that repeat another row of their file were taken once (one is at {}). If they are steps "
    "of their own, add a column to --episode or --time, or leave --time out."
)
# An interval is no gap if its neighbours are as long, because episodes may have different rates.
_STEPS = """
    WITH gaps AS (SELECT *, (was_open AND elapsed > $limit AND elapsed > $factor * coalesce(least(
        nullif(lag(elapsed) OVER (), 0), nullif(lead(elapsed) OVER (), 0)), 0)) IS true AS is_gap
        FROM pairs),
    ahead AS (SELECT *, lead(row) OVER () AS next, lead(is_gap, 1, false) OVER () AS is_cut,
        lead(follows, 1, false) OVER () AND NOT is_cut AS goes_on,
        goes_on AND NOT lead(has_action, 1, true) OVER () AS is_final,
        truncated OR is_final AND lead(truncated, 1, false) OVER () AS is_truncated,
        terminated OR is_final AND lead(terminated, 1, false) OVER () OR $terminal
            AND (is_final OR NOT goes_on) AND NOT (is_truncated OR is_cut) AS is_terminal,
        goes_on AND (is_final OR NOT (terminated OR truncated)) AS has_next,
        has_action AND (has_next OR is_terminal OR $next_obs) AS is_step FROM gaps)
    SELECT row, if(has_next, next, row) AS next, part, name, file, line, time, has_action, is_step,
        is_terminal, is_truncated, is_cut, is_tie, has_action AND NOT (is_step OR is_cut
        OR is_truncated) AS is_lost, NOT (has_next AND lead(is_step, 1, false) OVER ()) AS is_end
    FROM ahead"""


def sort(
    database: Any, store: Store, options: Options, times: Times | None
) -> tuple[int, list[str]]:
    """Makes the table of sorted rows. Returns how many copies it has dropped, and notes on them."""
    rotated = [i for i, file in enumerate(store.files) if re.search(r"sv\.\d{1,3}\b", file.name)]
    has_episode, has_time = options.columns["episode"], options.columns["time"]

    def check(query: str, problem: str, **values: Any) -> None:
        for (rows,) in database.sql(f"{query.format(**values)} LIMIT 1").fetchall():
            found = database.sql(f"SELECT file, line FROM rows WHERE row IN {rows}").fetchall()
            one, other = (place(store.files[file], line) for file, line in found)
            raise ConfigurationError(f"{one}, and {other}, {problem}")

    database.read_parquet(glob.escape(str(store.index))).create_view("rows")
    part = "0" if (options.across_files or (has_episode and "join")) == "join" else "file"
    same_keys = " AND ".join(f"{each} = lag({each}) OVER ()" for each in store.keys)
    database.execute(_SORT.format(part=part, keys=", ".join(store.keys), same_keys=same_keys))
    if len(store.files) > 1 and not options.across_files:
        check(*(_INTERLEAVED if has_episode and has_time else _OVERLAP))
        if has_episode and not has_time:
            check(*_RESTARTED, rotated=rotated)
    repeats = "FROM pairs SELECT file, line WHERE is_copy AND file = other_file LIMIT 1"
    found = database.sql(repeats).fetchall() if has_time else []
    notes = [_REPEATS.format(place(store.files[file], line)) for file, line in found]
    drop = "DELETE FROM sorted WHERE row IN (SELECT row FROM pairs WHERE is_copy)"
    (copies,) = database.execute(drop).fetchone()
    if times and (times.period or times.is_local):
        check(*(_WRAPPED if times.period else _REPEATED_HOUR), period=times.period)
    check(*_TIED, has_copies=copies > 0)
    spellings = r"""SELECT min(name) a, max(name) b FROM (SELECT DISTINCT name FROM sorted)
        GROUP BY regexp_replace(lower(nfc_normalize(name)), '(\d)[.,]0+\b', '\1', 'g')"""
    for one, other in database.sql(f"{spellings} HAVING a <> b LIMIT 1").fetchall():
        warnings.warn(
            f"The episodes {one!r} and {other!r} differ only in how they are spelled, and are "
            "kept apart. If they are one, spell them alike and import the log again.",
            ExternalEnvWarning,
            stacklevel=4,
        )
    return int(copies), notes


def outcomes(database: Any, store: Store, options: Options) -> Any:
    """Returns the sorted rows, each with whether it is a step, and how its episode goes on."""
    sample = "FROM pairs SELECT elapsed WHERE was_open AND elapsed>0 ORDER BY hash(row) LIMIT 9999"
    intervals = database.sql(sample).fetchnumpy()["elapsed"]
    usual = float(np.quantile(intervals, 0.75, method="lower")) if len(intervals) else 0.0
    factor = 1.5 if np.isclose(intervals, usual, 0.1, 0).sum() >= 0.9 * len(intervals) else 10.0
    limit, factor = (options.max_gap, 0.0) if options.max_gap else (factor * usual, factor)
    values = {"limit": limit, "factor": factor, "terminal": options.ends_are_terminal}
    return database.sql(_STEPS, params=values | {"next_obs": store.record["next_obs"].itemsize > 0})
