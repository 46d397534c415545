"""What the time column says besides the order of the rows."""

import numpy as np
import pandas as pd

_UNITS_IN_A_SECOND = 1, 1e3, 1e6, 1e9
# Unix times in the years 1973 and 2286.
_EARLIEST, _LATEST = 1e8, 1e10
_SUNDAY = 6


def unix_seconds(times: np.ndarray) -> np.ndarray:
    """Reads Unix times in any usual unit. Other numbers only order the rows, and become NaN."""
    scaled = [times / unit for unit in _UNITS_IN_A_SECOND]
    return np.select([(each > _EARLIEST) & (each < _LATEST) for each in scaled], scaled, np.nan)


class RepeatedHour:
    """Notices local times that come twice when summer time ends, and so cannot be sorted.

    In such a log, sorting by time mixes up the lines of that night, and no others.
    """

    def __init__(self) -> None:
        self._directions: dict[bool, set[int]] = {True: set(), False: set()}
        self._first: tuple[int, int] | None = None

    def see(
        self, seconds: np.ndarray, files: np.ndarray, lines: np.ndarray, next_lines: np.ndarray
    ) -> None:
        """Takes sorted rows, each with the line of the row that follows it in its episode."""
        is_that_night, directions = _may_repeat(seconds), np.sign(next_lines - lines)
        for key, seen in self._directions.items():
            seen.update(np.unique(directions[is_that_night == key]).tolist())
        if self._first is None and is_that_night.any():
            row = is_that_night.argmax()
            self._first = files[row], lines[row]

    @property
    def place(self) -> tuple[int, int] | None:
        """The file's number and the line at which that night starts, if an hour is repeated."""
        is_mixed = {key: len(seen) > 1 for key, seen in self._directions.items()}
        return self._first if is_mixed[True] and not is_mixed[False] else None


def _may_repeat(seconds: np.ndarray) -> np.ndarray:
    """Clocks go back early on October's last Sunday, or on the first of November or April."""
    times = pd.to_datetime(seconds, unit="s")
    is_date = ((times.month == 10) & (times.day >= 25)) | (
        times.month.isin([4, 11]) & (times.day <= 7)
    )
    return np.asarray(is_date & (times.dayofweek == _SUNDAY) & (times.hour < 4))
