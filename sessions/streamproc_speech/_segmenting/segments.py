"""Gives a window's words their times, and groups them into segments of a few seconds."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamproc_speech._audio.pcm import Floats
from streamproc_speech._segmenting.windows import BLOCK_S, GAP_S, PAUSE_S, SpeechWindow
from streamproc_speech._text import CLAUSE_END, SENTENCE_END

# The audio that one column of Whisper's attention stands for.
_POSITION_S = 0.02
_LONGEST_SEGMENT_S, _LONGEST_WORD_S = 7.0, 2.0


class TimedWord(NamedTuple):
    #: With its leading space, in languages that have one.
    text: str
    start: float
    end: float
    #: The log probability of each of its tokens.
    scores: tuple[float, ...] = ()


class Transcript(NamedTuple):
    """What was said in one window."""

    words: list[TimedWord]
    language: str
    paused: bool
    no_speech: float = 0.0

    @property
    def text(self) -> str:
        return "".join(word.text for word in self.words)


def timed_words(
    window: SpeechWindow,
    words: Sequence[tuple[str, int]],
    attention: Sequence[Floats],
    scores: Sequence[float],
) -> list[TimedWord]:
    """`words` are texts with their first token's index. `attention` and `scores` are for each token."""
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
    timed = []
    stops = [first for _, first in words[1:]] + [len(scores) - 1]
    for (text, first), stop, (start, end) in zip(words, stops, pairwise(edges), strict=True):
        start, end = _longest_stretch(start, end, gaps)
        if end - start > _LONGEST_WORD_S:
            # This word took in a pause that the voice detector missed. Keep the part that the decoder
            # attended to.
            peak = int(attention[first][int(start / _POSITION_S) :].argmax()) * _POSITION_S
            start = min(start + max(0.0, peak - _LONGEST_WORD_S / 4), end - _LONGEST_WORD_S / 2)
            end = start + _LONGEST_WORD_S / 2
        timed.append(TimedWord(text, offset_s + start, offset_s + end, tuple(scores[first:stop])))
    return timed


def segments(transcript: Transcript, with_words: bool, details: bool) -> list[dict[str, Any]]:
    """A window's final segments, as a client gets them."""
    groups = _split(transcript.words) if transcript.words else []
    pauses = [after[0].start - before[-1].end >= GAP_S for before, after in pairwise(groups)]
    return [
        segment(transcript._replace(words=list(group), paused=paused), with_words, details)
        for group, paused in zip(groups, [*pauses, transcript.paused], strict=False)
    ]


def segment(transcript: Transcript, with_words: bool, details: bool) -> dict[str, Any]:
    words = transcript.words
    scores = tuple(score for word in words for score in word.scores)
    result = _described(TimedWord(transcript.text, words[0].start, words[-1].end, scores), details)
    result |= {"paused": transcript.paused, "language": transcript.language}
    if details:
        result |= {"avg_logprob": round(_mean(scores), 3), "no_speech_prob": round(transcript.no_speech, 3)}
    if with_words:
        result["words"] = [_described(word, details) for word in words]
    return result


def _described(word: TimedWord, details: bool) -> dict[str, Any]:
    result = {"text": " ".join(word.text.split()), "start": round(word.start, 3), "end": round(word.end, 3)}
    if details:
        result["confidence"] = round(_mean([math.exp(score) for score in word.scores]), 3)
    return result


def _mean(values: Sequence[float]) -> float:
    return sum(values) / max(1, len(values))


def _token_starts(attention: Floats) -> np.ndarray[Any, Any]:
    """Divides the positions among the tokens, in order, so that each gets those it attended to most."""
    # The square root keeps one token's sharp peak from outweighing its neighbour's broad attention.
    affinity = np.sqrt(np.nan_to_num(attention.astype(np.float64)))
    totals = np.pad(affinity.cumsum(axis=1), ((0, 0), (1, 0)))
    # best[p] is the most affinity that the tokens so far can collect from the first p positions.
    best, gains = totals[0], []
    for total in totals[1:]:
        gains.append(best - total)
        best = total + np.maximum.accumulate(gains[-1])
    starts = [attention.shape[1]]
    for gain in reversed(gains):
        starts.append(int(gain[: starts[-1] + 1].argmax()))
    return np.array([0, *starts[:0:-1]])


def _longest_stretch(start: float, end: float, gaps: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The longest part of a word's span that has no pause, since alignment counts pauses into words."""
    stretches, at = [], start
    for gap_start, gap_end in gaps:
        if gap_end > start and gap_start < end:
            stretches.append((at, gap_start))
            at = gap_end
    longest = max([*stretches, (at, end)], key=lambda stretch: stretch[1] - stretch[0])
    return longest if longest[1] > longest[0] else (start, end)


def _split(words: Sequence[TimedWord]) -> list[Sequence[TimedWord]]:
    if len(words) == 1:
        return [words]
    length_s = words[-1].end - words[0].start
    middle_s = words[0].start + length_s / 2

    def gap_s(index: int) -> float:
        return words[index].start - words[index - 1].end

    def merit(index: int) -> float:
        text = words[index - 1].text
        grammar = 2.0 if SENTENCE_END.search(text) else 1.0 if CLAUSE_END.search(text) else 0.0
        return grammar + 3 * gap_s(index) - 4 * abs(words[index].start - middle_s) / length_s

    at = max(range(1, len(words)), key=gap_s)
    if gap_s(at) < PAUSE_S:
        if length_s <= _LONGEST_SEGMENT_S:
            return [words]
        at = max(range(1, len(words)), key=merit)
    return _split(words[:at]) + _split(words[at:])
