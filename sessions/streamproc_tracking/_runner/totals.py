"""Totals for each interval of local time, place and label, and their CSV."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple, TextIO

from streamproc import SetupError

#: What is added up. `occupied` is the sum of the seconds that each object spent inside during the interval,
#: and `inside` counts those who were there at its end. `peak` is not a sum, but a maximum.
AMOUNTS = ("in", "out", "entered", "left", "inside", "occupied", "dwell", "watched", "peak")
Amounts = defaultdict[str, float]
_COLUMNS = (
    *("start", "end", "utc_offset_hours", "source", "place", "label", "in", "out", "entered", "left"),
    *(
        "inside_at_end",
        "peak_inside",
        "mean_inside",
        "dwell_seconds",
        "mean_dwell_seconds",
        "watched_seconds",
    ),
)
DEFAULT_INTERVAL = "1h"
_HOUR, _DAY = 3600, 86400
#: A spreadsheet reads these as a formula, a number, a truth value or a date, and not as text.
_NOT_TEXT = re.compile(
    r"[\W\d_]|(true|false)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I
)


class TotalsKey(NamedTuple):
    #: Unix seconds.
    start: int
    end: int
    place: str
    #: Empty in the row that says for how long the place was watched.
    label: str


def read_interval(text: str) -> int:
    """The seconds in "15m", "1h" or "1d"."""
    found = re.fullmatch(r"(\d{1,5}) ?(s|m|min|h|d)", text.strip().lower())
    seconds = int(found[1]) * {"s": 1, "m": 60, "h": _HOUR, "d": _DAY}[found[2][0]] if found else 0
    if not seconds or (_HOUR % seconds and (seconds % _HOUR or _DAY % seconds)):
        raise SetupError(
            f"the interval {text!r:.40} must divide an hour or, in whole hours, a day, as 15m or 1h do"
        )
    return seconds


def interval_at(time: float, seconds: int) -> tuple[int, int]:
    """The start and end of the interval that holds this Unix time. Intervals count from local midnight."""
    local = datetime.fromtimestamp(int(time))
    past = (local.hour * _HOUR + local.minute * 60 + local.second) % seconds
    if seconds <= _HOUR:
        return int(time) - past, int(time) - past + seconds
    # Where the clocks change, such an interval is an hour longer or shorter.
    start = local - timedelta(seconds=past)
    return int(start.timestamp()), max(int((start + timedelta(seconds=seconds)).timestamp()), int(time) + 1)


class IntervalTotals:
    """One source's amounts. All times are in Unix seconds."""

    def __init__(self, seconds: int) -> None:
        self._seconds, self._last = seconds, (0, 0)
        self.rows: defaultdict[TotalsKey, Amounts] = defaultdict(lambda: defaultdict(float))

    def add_crossing(self, place: str, label: str, way: str, time: float) -> None:
        self._row(time, place, label)[way] += 1

    def add_visit(self, place: str, label: str, entered: float, seconds: float, *, has_left: bool) -> None:
        self._row(entered, place, label)["entered"] += 1
        for time, length in self._split(entered, entered + seconds):
            last = self._row(time, place, label)
            last["occupied"] += length
            last["inside"] += 1
        if has_left:
            last["inside"] -= 1
            last["left"] += 1
            last["dwell"] += seconds

    def add_watching(self, place: str, since: float, until: float) -> None:
        for time, length in self._split(since, until):
            self._row(time, place, "")["watched"] += length

    def note_inside(self, place: str, label: str, count: int, time: float) -> None:
        row = self._row(time, place, label)
        row["peak"] = max(row["peak"], count)

    def _row(self, time: float, place: str, label: str) -> Amounts:
        return self.rows[TotalsKey(*self._interval(time), place, label)]

    def _interval(self, time: float) -> tuple[int, int]:
        if not self._last[0] <= time < self._last[1]:
            self._last = interval_at(time, self._seconds)
        return self._last

    def _split(self, since: float, until: float) -> Iterator[tuple[float, float]]:
        """The start and the length of each part of a span that lies in one interval."""
        while (end := self._interval(since)[1]) < until:
            yield since, end - since
            since = end
        yield since, until - since


def write_csv(file: TextIO, rows: Iterable[tuple[str, TotalsKey, Amounts]]) -> None:
    """`rows` have their source, and are sorted by interval, source, place and label."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for (source, start, end, place), group in itertools.groupby(rows, lambda row: (row[0], *row[1][:3])):
        labels = {key.label: amounts for _, key, amounts in group}
        watched = labels[""]["watched"] if "" in labels else 0.0
        # A label with nothing but a peak was a track's wrong label, which its vote has since corrected.
        labels = {label: row for label, row in labels.items() if any(row[name] for name in AMOUNTS[:-2])}
        began = datetime.fromtimestamp(start).astimezone()
        # The hour before the clocks go back would otherwise end at the time at which it began.
        ended = datetime.fromtimestamp(end, began.tzinfo if end - start <= _HOUR else None)
        times = [f"{each:%Y-%m-%d %H:%M:%S}" for each in (began, ended)]
        offset = _rounded((began.utcoffset() or timedelta()).total_seconds() / _HOUR)
        for label, row in (labels or {"": defaultdict(float)}).items():
            cells: list[float | None] = [
                row["in"],
                row["out"],
                row["entered"],
                row["left"],
                row["inside"],
                row["peak"],
            ]
            mean_inside = row["occupied"] / watched if watched else None
            cells += [mean_inside, row["dwell"], row["dwell"] / row["left"] if row["left"] else None, watched]
            writer.writerow([*times, offset, *map(_as_text, (source, place, label)), *map(_rounded, cells)])


def _rounded(number: float | None) -> float | None:
    return None if number is None else int(rounded) if (rounded := round(number, 3)) % 1 == 0 else rounded


def _as_text(name: str) -> str:
    return f"'{name}" if _NOT_TEXT.match(name) else name
