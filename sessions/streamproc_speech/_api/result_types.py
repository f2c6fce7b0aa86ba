"""The speech handler's results, checked and typed. docs/speech.md describes the fields.

Fields that depend on the stream's options have defaults.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, Literal

import msgspec

from streamproc import HandlerError
from streamproc_speech._text import joined


class ResultWord(msgspec.Struct, omit_defaults=True):
    text: str
    start: float
    end: float
    confidence: float = 1.0


class ResultSegment(ResultWord):
    words: list[ResultWord] = []
    language: str = ""
    #: None unless the channels are split.
    channel: int | None = None
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


class SpeechEvent(msgspec.Struct):
    type: Literal["speech_started", "speech_ended"]
    time: float
    channel: int | None = None


class LostAudio(msgspec.Struct):
    start: float
    end: float


class SpeechResult(msgspec.Struct):
    final: list[ResultSegment]
    interims: list[ResultSegment] = []
    events: list[SpeechEvent] = []
    lost: list[LostAudio] = []
    seconds: float = 0.0
    settled: float = 0.0
    channels: int = 1

    def in_order(self, channel: int = 0) -> list[ResultSegment | SpeechEvent]:
        """A channel's final segments, each between the events of its turn."""
        # A segment is placed by its middle, since its edges may coincide with the events.
        timed: list[tuple[float, Any]] = [((each.start + each.end) / 2, each) for each in self.final]
        timed += [(event.time, event) for event in self.events]
        return [each for _, each in sorted(timed, key=itemgetter(0)) if (each.channel or 0) == channel]


def read(result: Any) -> SpeechResult:
    try:
        return msgspec.convert(result, SpeechResult)
    except msgspec.ValidationError as error:
        raise HandlerError(f"the result is no transcript: {error}") from None


def text(parts: Iterable[ResultWord]) -> str:
    return joined(part.text for part in parts)


def following(previous: ResultWord | None, part: ResultWord) -> str:
    """What `part` adds to a text that ends with `previous`: mostly a space and its words."""
    return part.text if previous is None else text([previous, part]).removeprefix(previous.text)


def languages(segments: Sequence[ResultSegment]) -> list[str]:
    """The segments' languages, with the one spoken longest first."""
    milliseconds: Counter[str] = Counter()
    for segment in segments:
        milliseconds[segment.language] += round(1000 * (segment.end - segment.start))
    return [language for language, _ in milliseconds.most_common() if language]
