"""Reads dates and times of day, with one date format for the whole import."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from external_env.offline._import.cells import Cells, Readings, by_distinct

_DAY = 86_400
_PARTS = (
    r"(?is)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.*?)[\sT,_]*(?:(?P<clock>\d\d?"
    r":\d\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\pZ*(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[+-]"
    r"\d\d(?::?\d\d)?)?)?$"
)
_ORDERS = "Ymd", "dmY", "mdY", "dmy", "mdy", "ymd", "dbY", "dby"
_FORMATS = ["%" + f"{m}%".join(o) for o in _ORDERS for m in "-/." if o[0] + m != "m."]
_FORMATS += ["%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_FORMATS += ["%Y-%m", "%Y-%m-%d %H", "%Y-%m-%dT%H", "%m/%d", "%d/%m", ""]
_HAS_YEAR = r"%[yYcx]|^[^%]+$"


class Times:
    """Reads a column as Unix times. UTC is the default zone.

    Attributes:
        is_local: Whether the times have no offset from UTC.
        period: For times without a date or a year, the seconds after which they come again.
    """

    def __init__(self, first: str, time_format: str | None) -> None:
        formats = [each for each in _FORMATS if set(re.sub("%.", "", each)) <= set(first)]
        if digits := re.match(r"\d{8}(?:([T_ -]?)((?:\d\d){1,3})(Z?)$)?", first):
            mark, clock, zone = digits.groups("")
            formats = [f"%Y%m%d{mark}{'%H%M%S'[: len(clock)]}{'%z' if zone else ''}"]
        formats = ["%m/%d"] if re.match(r"\d\d/\d\d  \d", first) else formats  # EnergyPlus.
        wanted = "a time in a known format. Mend it, or pass --time-format, as in '%d/%m/%Y %H:%M'"
        alike = "a time that is written like the others, or as --time-format says"
        self.readings = Readings([time_format] if time_format else formats, wanted, alike)
        is_whole = re.search(r"%[HIXTRc]|^[^%]+$", time_format or "")
        self._parts = "(?s)(?P<date>.*)(?P<clock>)(?P<second>)(?P<half>)(?P<zone>)"
        self._parts, self._zones = self._parts if is_whole else _PARTS, set[bool]()
        self.year, self._year_jumps, self.period, self.is_local = 1900, 0, 0, True

    def read(self, cells: Cells) -> np.ndarray:
        part = pc.extract_regex(cells.text, self._parts).field

        def seconds(text: Any, read: Any) -> np.ndarray:
            return by_distinct(text, lambda texts: [read(each) if each else 0 for each in texts])

        clock = seconds(pc.binary_join_element_wise(part("clock"), part("half"), ""), _clock)
        cells.require(np.isfinite(clock), "a time of day from 00:00 to 24:00")
        has_zone = np.asarray(pc.not_equal(part("zone"), ""))
        self._zones = self._zones or {has_zone[0]}
        cells.require(has_zone == min(self._zones), "like the first in having an offset or none")
        if pc.any(pc.is_in(part("date"), pa.array(["02/29", "2/29", "29/02", "29/2"]))).as_py():
            self.year = 1904

        def dates(way: str) -> np.ndarray:
            values = by_distinct(part("date"), lambda texts: self._parse(way, texts))
            days = np.abs(np.diff(values)) / _DAY * way.startswith("%y")
            self._year_jumps += 2 * (days > 300).sum() - (days > 0).sum()
            return values

        clock += seconds(part("second"), lambda text: float(text.replace(",", ".")))
        return self.readings.read(cells, dates) + clock - seconds(part("zone"), _offset)

    def decide(self) -> None:
        # 13/03/26 has its year last if, with the year first, the rows would be years apart.
        if self._year_jumps > 0 and len(ways := self.readings.ways) > 1:
            self.readings.ways = [way for way in ways if not way.startswith("%y")]
        self.readings.require_one(
            "--time-format", lambda s: f"{pd.Timestamp(int(s), unit='s'):%d %B %Y}"
        )
        self.is_local = not any(self._zones) and "%z" not in self.readings.ways[0]
        if not re.search(_HAS_YEAR, way := self.readings.ways[0]):
            self.period = 365 * _DAY if re.search("%[dj]", way) else _DAY

    def _parse(self, way: str, texts: list[str]) -> Any:
        if not re.search(_HAS_YEAR, way):
            way, texts = f"%Y {way}", [f"{self.year} {each}" for each in texts]
        try:
            times = pd.to_datetime(texts, format=way, errors="coerce", utc=True)
        except (ValueError, re.error):
            return np.full(len(texts), np.nan)
        return (times.values - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _clock(text: str) -> float:
    hour, minute, half = int(text.split(":")[0]), int(text.split(":")[1][:2]), text[-2:].upper()
    if minute > 59 or hour > (12 if half.isalpha() else 24):
        return np.nan
    return 60 * minute + 3600 * {"AM": hour % 12, "PM": hour % 12 + 12}.get(half, hour)


def _offset(zone: str) -> int:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (3600 * int(digits[:2]) + 60 * int(digits[2:])) * (-1 if zone[0] == "-" else 1)
