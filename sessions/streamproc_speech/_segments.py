"""Gives a window's words their times, and groups them into segments of a subtitle's length."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamproc_speech._cutter import BLOCK_S, GAP_S, PAUSE_S, Window
from streamproc_speech._encoder import SAMPLES_PER_POSITION
from streamproc_speech._pcm import RATE, Floats

_POSITION_S = SAMPLES_PER_POSITION / RATE
_LONGEST_SEGMENT_S = 7.0
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")
_CLAUSE_END = re.compile(r"[,;:\u3001\uff0c]\W*$")


class Word(NamedTuple):
    #: With its leading space, in languages that have one.
    text: str
    start: float
    end: float


def timed_words(window: Window, words: Sequence[tuple[str, int]], attention: Sequence[Floats]) -> list[Word]:
    """`words` are texts, each with its first token's index. `attention` has a line more than the tokens."""
    if not any(character.isalnum() for text, _ in words for character in text):
        return []
    first_s, last_s = window.voiced.find(1) * BLOCK_S, (window.voiced.rfind(1) + 1) * BLOCK_S
    starts = _token_starts(np.stack(attention)) * _POSITION_S
    inner = [float(starts[token]) for _, token in words[1:]]
    # Every word gets some time, in order, and all within the speech.
    least_s = min(_POSITION_S, (last_s - first_s) / len(words))
    edges = [first_s]
    for index, edge in enumerate(inner):
        edges.append(min(max(edge, edges[-1] + least_s), last_s - (len(inner) - index) * least_s))
    edges.append(last_s)

    pauses = re.finditer(b"\0{%d,}" % round(GAP_S / BLOCK_S), window.voiced)
    gaps = [(pause.start() * BLOCK_S, pause.end() * BLOCK_S) for pause in pauses]
    offset_s = window.start * BLOCK_S
    spans = [_longest_stretch(start, end, gaps) for start, end in pairwise(edges)]
    return [Word(text, offset_s + a, offset_s + b) for (text, _), (a, b) in zip(words, spans, strict=True)]


def segments(words: Sequence[Word], paused: bool, language: str, with_words: bool) -> list[dict[str, Any]]:
    """A window's final segments. `paused` tells how the window itself ended."""
    groups = _split(words) if words else []
    results = []
    for group, following in pairwise([*groups, None]):
        assert group is not None
        result = _timed("".join(word.text for word in group), group[0].start, group[-1].end)
        result["paused"] = following[0].start - group[-1].end >= GAP_S if following else paused
        result["language"] = language
        if with_words:
            result["words"] = [_timed(*word) for word in group]
        results.append(result)
    return results


def _timed(text: str, start: float, end: float) -> dict[str, Any]:
    return {"text": " ".join(text.split()), "start": round(start, 3), "end": round(end, 3)}


def _token_starts(attention: Floats) -> np.ndarray[Any, Any]:
    """Share the positions out among the tokens, in order, so that each gets those it attended to most."""
    # The root lets a word's whole length count against its neighbour's one sharp peak.
    affinity = np.sqrt(np.nan_to_num(attention.astype(np.float64)))
    totals = np.pad(affinity.cumsum(axis=1), ((0, 0), (1, 0)))
    best, gains = totals[0], []
    for total in totals[1:]:
        gains.append(best - total)
        best = total + np.maximum.accumulate(gains[-1])
    starts = [attention.shape[1]]
    for gain in reversed(gains):
        starts.append(int(gain[: starts[-1] + 1].argmax()))
    return np.array([0, *starts[:0:-1]])


def _longest_stretch(start: float, end: float, gaps: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Alignment gives the pauses to the words beside them. Take them away again."""
    stretches, at = [], start
    for gap_start, gap_end in gaps:
        if gap_end > start and gap_start < end:
            stretches.append((at, gap_start))
            at = gap_end
    longest = max([*stretches, (at, end)], key=lambda stretch: stretch[1] - stretch[0])
    return longest if longest[1] > longest[0] else (start, end)


def _split(words: Sequence[Word]) -> list[Sequence[Word]]:
    if len(words) == 1:
        return [words]
    length_s = words[-1].end - words[0].start
    middle_s = words[0].start + length_s / 2

    def gap_s(index: int) -> float:
        return words[index].start - words[index - 1].end

    def merit(index: int) -> float:
        text = words[index - 1].text
        grammar = 2.0 if _SENTENCE_END.search(text) else 1.0 if _CLAUSE_END.search(text) else 0.0
        return grammar + 3 * gap_s(index) - 4 * abs(words[index].start - middle_s) / length_s

    at = max(range(1, len(words)), key=gap_s)
    if gap_s(at) < PAUSE_S:
        if length_s <= _LONGEST_SEGMENT_S:
            return [words]
        at = max(range(1, len(words)), key=merit)
    return _split(words[:at]) + _split(words[at:])
