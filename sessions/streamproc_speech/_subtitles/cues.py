"""Groups one channel's words into subtitles that can be read."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamproc_speech._subtitles import lines
from streamproc_speech._text import CLAUSE_END, SENTENCE_END

SHORTEST_S, LONGEST_S = 0.8, 7.0
# No cue stays up through a longer silence, so the words on either side are planned apart.
_SILENCE_S = 1.5
# Unbroken speech is planned this much at a time.
_PLANNED_S, _PLANNED_UNITS = 40.0, 400


class Cue(NamedTuple):
    text: str
    start: float
    end: float


class CuePlanner:
    """Plans one channel's cues. They depend on the words alone, not on when those are added."""

    def __init__(self, indent: int) -> None:
        """`indent` is the width of the label that each cue starts with."""
        self._indent = indent
        #: Units of text, with their times, that are in no cue yet.
        self._waiting: list[Cue] = []
        self._shown_until = 0.0

    @property
    def next_start(self) -> float:
        """No cue from the waiting words will start before this."""
        return self._waiting[0].start if self._waiting else math.inf

    def add(self, segment: dict[str, Any]) -> list[Cue]:
        cues = []
        for unit in _timed_units(segment):
            cues += self.settle(unit.start)
            self._waiting.append(unit)
            if unit.end - self.next_start > _PLANNED_S or len(self._waiting) > _PLANNED_UNITS:
                # The last cues may yet change with the words that follow.
                stops = self._plan()
                cues += self._take(stops[:-2] or stops[:1])
        return cues

    def settle(self, seconds: float) -> list[Cue]:
        """The cues that are certain, given that no further word starts before `seconds`."""
        if not self._waiting or seconds - self._waiting[-1].end < _SILENCE_S:
            return []
        return self._take(self._plan())

    def _take(self, stops: list[int]) -> list[Cue]:
        cues = []
        for first, stop in zip([0, *stops], stops, strict=False):
            units = self._waiting[first:stop]
            start = round(max(units[0].start, self._shown_until), 3)
            # Staying a millisecond inside the limits keeps them true when a reader subtracts the rounded
            # times.
            end = round(min(max(units[-1].end, start + SHORTEST_S + 0.001), start + LONGEST_S - 0.001), 3)
            cues.append(Cue("".join(unit.text for unit in units).strip(), start, end))
            self._shown_until = end
        del self._waiting[: stops[-1]]
        return cues

    def _plan(self) -> list[int]:
        """Where each cue stops, for the least cost over all the waiting units."""
        units = self._waiting
        widths = [lines.width(unit.text) for unit in units]
        breaks = [_naturalness(units[index], units[index + 1]) for index in range(len(units) - 1)] + [1.0]
        best: list[tuple[float, list[int]]] = [(0.0, [])]
        for stop in range(1, len(units) + 1):
            following = units[stop].start if stop < len(units) else math.inf
            choices, passed = [], 0.0
            for first in range(stop - 1, -1, -1):
                if first < stop - 1:
                    too_long = units[stop - 1].end - units[first].start > LONGEST_S
                    if too_long or not lines.fits(widths[first:stop], self._indent):
                        break
                    passed += breaks[first] >= 1
                # A cue costs 1, and more if it ends in mid-phrase, runs past the end of a sentence, is very
                # short, or has to delay the next one in order to be read.
                cost = 1 + 3 * (1 - breaks[stop - 1]) + 1.2 * passed + 6 / sum(widths[first:stop])
                cost += 10 * (following - units[first].start < SHORTEST_S)
                choices.append((best[first][0] + cost, first))
            cost, first = min(choices)
            best.append((cost, [*best[first][1], stop]))
        return best[-1][1]


def _naturalness(before: Cue, after: Cue) -> float:
    """How good a place for a break lies between them, from 0 to 1."""
    if SENTENCE_END.search(before.text):
        return 1.0
    grammar = 0.6 if CLAUSE_END.search(before.text) else 0.0
    return min(1.0, grammar + 1.5 * max(0, after.start - before.end))


def _timed_units(segment: dict[str, Any]) -> Iterator[Cue]:
    """A word's time, or without words the segment's, is shared evenly among its characters."""
    times: list[tuple[float, float]] = []
    for word in segment.get("words") or [segment]:
        count, length_s = len("".join(word["text"].split())), word["end"] - word["start"]
        edges = [word["start"] + length_s * index / max(1, count) for index in range(count + 1)]
        times += itertools.pairwise(edges)
    first = 0
    for text in lines.units(segment["text"]):
        stop = min(len(times), first + len(text.strip()))
        yield Cue(text, times[min(first, stop - 1)][0], times[stop - 1][1])
        first = stop
