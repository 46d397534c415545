"""Draws true episodes and a way to save them, and works out what an import of that must give."""

import csv
import gzip
import io
import random
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
from hypothesis import strategies as st

WORDS = ["AUS", "KÜHLEN", "WÄRMEN"]
COLUMNS = ["time", "room", "inside", "mode", "comfort", "failed", "note"]
ZONE = timezone(timedelta(hours=5, minutes=30))
SPELLINGS = {
    "iso": lambda t: f"{t:%Y-%m-%d %H:%M:%S}",
    "offset": lambda t: t.astimezone(ZONE).isoformat(),
    "unix": lambda t: f"{t.timestamp():.0f}",
    "dots": lambda t: f"{t:%d.%m.%Y %H:%M}",
    "month name": lambda t: f"{t:%d %b %Y %H:%M}",
    "day first": lambda t: f"{t:%d/%m/%Y %H:%M}",
    "month first": lambda t: f"{t.month}/{t.day}/{t.year} {t:%I:%M %p}",
    "short year last": lambda t: f"{t:%d.%m.%y %H:%M}",
    "short year first": lambda t: f"{t:%y.%m.%d %H:%M}",
}
# The true format of each spelling that may be taken for another, and that other.
RIVALS = {
    "day first": ("%d/%m/%Y", "%m/%d/%Y"),
    "month first": ("%m/%d/%Y", "%d/%m/%Y"),
    "short year last": ("%d.%m.%y", "%y.%m.%d"),
    "short year first": ("%y.%m.%d", "%d.%m.%y"),
}
DAMAGES = {
    "open quote": "quote",
    "bad cell": "#N/A",
    "extra cell": "cells",
    "lost cell": "cells",
    "other values": "same episode and time|times overlap",
}


@dataclass(frozen=True)
class Row:
    room: str
    time: datetime
    inside: Decimal
    mode: int
    comfort: Decimal
    failed: bool


@dataclass(frozen=True)
class Form:
    separator: str
    decimal: str
    thousands: str
    quoting: int
    line_end: str
    spelling: str
    splits_time: bool
    columns: list[str]
    title: str
    order: str
    files: int
    overlap: int
    damage: str | None
    seed: int


_NUMBERS = st.builds(
    lambda digits, places: Decimal(digits).scaleb(-places),
    st.integers(-20_000, 2_000_000),
    st.sampled_from([0, 0, 1, 2, 3, 3]),
)


@st.composite
def episodes(draw):
    """Each room has one episode, whose last row is terminal or has no next observation."""
    start = draw(st.datetimes(datetime(2021, 1, 1), datetime(2030, 1, 1)))
    start = start.replace(second=0, microsecond=0, tzinfo=timezone.utc)
    step = timedelta(minutes=draw(st.sampled_from([1, 10, 480, 1440])))
    values = st.tuples(_NUMBERS, st.integers(0, 2), _NUMBERS)
    drawn = []
    for room in ["a", "b, upstairs", "ç"][: draw(st.integers(1, 3))]:
        rows, fails = draw(st.lists(values, min_size=2, max_size=7)), draw(st.booleans())
        first = start + step * draw(st.integers(0, 3))
        drawn.append(
            [
                Row(room, first + i * step, *each, fails and i == len(rows) - 1)
                for i, each in enumerate(rows)
            ]
        )
    return drawn


forms = st.builds(
    Form,
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    thousands=st.sampled_from(["", "other mark", "\N{NO-BREAK SPACE}"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    spelling=st.sampled_from(list(SPELLINGS)),
    splits_time=st.booleans(),
    columns=st.permutations(COLUMNS),
    title=st.sampled_from(["", "Heating, March\n\n", 'Export of the 5" panel\nroom;all\n']),
    order=st.sampled_from(["by time", "by room", "newest first"]),
    files=st.sampled_from([1, 1, 2, 3, 11]),
    overlap=st.integers(0, 3),
    damage=st.sampled_from([None] * 10 + list(DAMAGES)),
    seed=st.integers(0, 999),
)


def true_steps(drawn):
    """Yields the steps that the rows show, as ``as_tuple`` gives those of a recording."""
    for rows in drawn:
        count = len(rows) if rows[-1].failed else len(rows) - 1
        for t, (row, after) in enumerate(zip(rows[:count], [*rows[1:], rows[-1]], strict=False)):
            obs, new_obs = np.float32(row.inside), np.float32(after.inside)
            ends = row.failed, t == count - 1 and not row.failed
            yield (
                row.room,
                obs,
                new_obs,
                t,
                row.time.timestamp(),
                row.mode,
                float(row.comfort),
                *ends,
            )


def as_tuple(step):
    rest = map(step.get, ["t", "time", "actions", "rewards", "terminateds", "truncateds"])
    return step["eps_id"].partition(":")[2], *step["obs"], *step["new_obs"], *rest


def spell(number, form):
    other = ".,".replace(form.decimal, "")
    group = other if form.thousands == "other mark" else form.thousands
    return f"{number:,f}".translate({ord(","): group, ord("."): form.decimal})


def has_two_decimal_readings(drawn, form):
    """Whether the cells of some column all make sense with the other mark, as other numbers."""

    def other_reading(number):
        whole, _, fraction = spell(abs(number), form).partition(form.decimal)
        if fraction:
            return "differs" if len(fraction) == 3 and len(whole) <= 3 and whole != "0" else "none"
        return ["same", "differs", "none"][sum(map(whole.count, ".,"))]

    rows = [row for rows in drawn for row in rows]
    readings = [{other_reading(getattr(r, name)) for r in rows} for name in ("inside", "comfort")]
    return any("differs" in each and "none" not in each for each in readings)


def has_two_date_readings(drawn, form):
    if form.spelling not in RIVALS:
        return False
    true, rival = RIVALS[form.spelling]
    days = {f"{row.time:{true}}" for rows in drawn for row in rows}
    try:
        others = [datetime.strptime(each, rival) for each in days]
    except ValueError:
        return False
    return others != [datetime.strptime(each, true) for each in days]


def save(drawn, form, folder):
    """Returns the time columns, the number of rows, and where the damage is."""
    rng, rows = random.Random(form.seed), [row for rows in drawn for row in rows]
    if form.order != "by room":
        rows.sort(key=lambda row: row.time, reverse=form.order == "newest first")
    splits = form.splits_time and form.spelling not in ("offset", "unix", "month name")
    header = [*form.columns, "clock"] if splits else form.columns
    files = min(form.files, len(rows))
    edges = [len(rows) * i // files for i in range(files + 1)]
    damaged, count, where = rng.randrange(files), 0, None

    def line(cells):
        text = io.StringIO()
        csv.writer(text, delimiter=form.separator, quoting=form.quoting).writerow(cells)
        return text.getvalue().removesuffix("\r\n")

    def cells_of(row):
        time = SPELLINGS[form.spelling](row.time)
        cells = dict(zip(["time", "clock"], time.split(" ", 1) if splits else [time], strict=False))
        return cells | {
            "room": row.room,
            "inside": spell(row.inside, form),
            "mode": rng.choice([str.lower, str.title, str.upper])(WORDS[row.mode]),
            "comfort": spell(row.comfort, form),
            "failed": rng.choice([("0", "1"), ("FALSE", "TRUE"), ("", "yes")])[row.failed],
            "note": rng.choice(["", "ok", 'a 5" pipe', "one, two; three", "first\nsecond"]),
        }

    for i in range(files):
        own = list(map(cells_of, rows[max(0, edges[i] - form.overlap) : edges[i + 1]]))
        lines = [line(cells[name] for name in header) for cells in own]
        name = rng.choice([f"log{i + 1}.csv", f"log{i + 1}.CSV.gz"])
        top = form.title + line(rng.choice([str.lower, str.upper])(each) for each in header)
        if form.damage == "other values":
            other = line((own[0] | {"inside": "-77777"})[each] for each in header)
            (folder / "other.csv").write_text(f"{top}\n{other}\n", "utf-8")
        elif form.damage and i == damaged:
            at = rng.randrange(len(own))
            cells = own[at] | {"note": "door left open"}
            cells |= {"inside": "#N/A"} if form.damage == "bad cell" else {}
            listed = [cells[each] for each in header]
            text = line(
                {"extra cell": [*listed, "x"], "lost cell": listed[1:]}.get(form.damage, listed)
            )
            if form.damage == "open quote":
                text = text.replace('"door left open"', "door left open").replace("door", '"door')
            lines[at] = text
            where = f"{name}, line {len(chr(10).join([top, *lines[:at]]).splitlines()) + 1}"
        elif rng.random() < 0.3:
            lines.insert(rng.randrange(len(lines) + 1), rng.choice(["", " ", form.separator * 6]))
        count += len(lines)
        data = "\n".join([top, *lines, ""]).replace("\n", form.line_end)
        data = data.encode(rng.choice(["utf-8", "utf-8-sig"]))
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return "time,clock" if splits else "time", count, where
