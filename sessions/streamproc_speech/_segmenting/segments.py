"""Groups a window's words into segments of a few seconds."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from streamproc_speech._segmenting.alignment import TimedWord
from streamproc_speech._segmenting.windows import GAP_S, PAUSE_S
from streamproc_speech._text import CLAUSE_END, SENTENCE_END

_LONGEST_SEGMENT_S = 7.0


class Transcript(NamedTuple):
    """What was said in one window."""

    words: list[TimedWord]
    language: str
    paused: bool
    no_speech: float = 0.0

    @property
    def text(self) -> str:
        return "".join(word.text for word in self.words)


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
