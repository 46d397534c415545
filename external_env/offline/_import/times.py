"""Reads dates and times of day, with one date format for the whole import."""

import functools
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from external_env.offline._import.cells import Cells, Readings

DAY = 86_400
_PARTS = (
    r"(?is)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.*?)[\sT,_]*"
    r"(?:(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"[\s\x{202f}]*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?$"
)
_ORDERS = "Ymd", "dmY", "mdY", "dmy", "mdy", "ymd", "dbY", "dby"
_FORMATS = [mark.join(f"%{part}" for part in order) for order in _ORDERS for mark in "-/."]
_FORMATS = [each for each in _FORMATS if not each.startswith("%m.")]
_FORMATS += [
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%Y-%m",
    "%m/%d",
    "%d/%m",
]
_FORMATS += ["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%Y%m%d_%H%M%S", ""]
_WANTED = "a time that is written like the others. Pass --time-format, as in '%d/%m/%Y %H:%M'"


class Times:
    """Reads a column as Unix times, once it has seen all the cells. UTC is the default zone.

    Attributes:
        is_local: Whether the times have no offset from UTC.
        period: For times without a date or a year, the seconds after which they come again.
    """

    def __init__(self, first: Cells, time_format: str | None) -> None:
        formats, text = [time_format] if time_format else _FORMATS, first.text[0].as_py()
        if not time_format and re.match(r"\d\d/\d\d  \d", text):  # As EnergyPlus writes it.
            formats = ["%m/%d"]
        if not time_format and text.isdigit():  # Fields without separators have a fixed width.
            formats = [each for each in formats if len(each) + 2 == len(text)]
        self._has_own_clock = bool(re.search(r"%[HIXTRc]|^[^%]+$", time_format or ""))
        self._readings, self._format = Readings(formats, _WANTED), ""
        self._year, self._year_jumps, self.period = 1900, 0, 0
        self.is_local = not self._split(first)[2][0] and "%z" not in (time_format or "")

    def see(self, cells: Cells) -> None:
        dates, clock, has_zone = self._split(cells)
        cells.require(~cells.is_empty & np.isfinite(clock), "a time")
        is_alike = self._has_own_clock | (has_zone != self.is_local)
        cells.require(is_alike, "like the first time in having an offset from UTC, or none")
        if pc.any(pc.is_in(dates, pa.array(["02/29", "2/29", "29/02", "29/2"]))).as_py():
            self._year = 1904
        self._readings.see(
            cells, lambda way: cells.look_up(functools.partial(self._parse, way), dates)
        )
        for way in filter(lambda way: way.startswith("%y"), self._readings.ways):
            days = np.abs(np.diff(cells.look_up(functools.partial(self._parse, way), dates))) / DAY
            self._year_jumps += 2 * int((days > 300).sum()) - int((days > 0).sum())

    def decide(self) -> None:
        # 13/03/26 has its year last if, with the year first, the dates would be a year apart.
        if self._year_jumps > 0 and len(ways := self._readings.ways) > 1:
            self._readings.ways = [way for way in ways if not way.startswith("%y")]
        self._format = self._readings.choose(
            "--time-format", lambda seconds: f"{pd.Timestamp(seconds, unit='s'):%d %B %Y}"
        )
        if not re.search(r"%[yYcxD]|^[^%]+$", self._format):
            self.period = 365 * DAY if re.search("%[dj]", self._format) else DAY

    def seconds(self, cells: Cells) -> np.ndarray:
        dates, clock, _ = self._split(cells)
        return np.asarray(
            cells.look_up(functools.partial(self._parse, self._format), dates) + clock
        )

    def _parse(self, way: str, texts: list[str]) -> Any:
        if not re.search(r"%[yYcxD]|^[^%]+$", way):
            way, texts = f"%Y {way}", [f"{self._year} {each}" for each in texts]
        try:
            times = pd.to_datetime(texts, format=way, errors="coerce", utc=True)
        except (ValueError, re.error):
            return np.full(len(texts), np.nan)
        return (times - pd.Timestamp(0, tz="UTC")).total_seconds()

    def _split(self, cells: Cells) -> tuple[Any, np.ndarray, np.ndarray]:
        """Returns the dates' text, the seconds since midnight in UTC, and which have an offset."""
        if self._has_own_clock:
            return cells.text, np.zeros(len(cells.lines)), np.zeros(len(cells.lines), bool)
        parts = pc.extract_regex(cells.text, _PARTS).field

        def number(name: str, read: Any = lambda text: float(text.replace(",", ".") or 0)) -> Any:
            return cells.look_up(lambda texts: list(map(read, texts)), parts(name))

        hour, half = number("hour"), number("half", lambda t: {"AM": 0, "PM": 12}.get(t.upper()))
        hour = np.where(np.isnan(half), hour, np.where(hour > 12, np.nan, hour % 12 + half))
        minutes = 60 * hour + number("minute") - number("zone", _minutes_from_utc)
        return parts("date"), 60 * minutes + number("second"), number("zone", len) > 0


def _minutes_from_utc(zone: str) -> int:
    if zone[:1] not in ("+", "-"):
        return 0
    return int(f"{zone[0]}1") * (60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0))
