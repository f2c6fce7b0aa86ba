"""A frame's result, as docs/speech.md describes it."""

from collections.abc import Sequence
from typing import Any

from streamproc_speech._segmenting.segments import Transcript, segment, segments
from streamproc_speech._segmenting.windows import BLOCK_S
from streamproc_speech._stream.state import SpeechState

#: A channel's number, and what became final on it.
Final = tuple[int, Transcript]
_EVENTS = {True: "speech_started", False: "speech_ended"}


def result(
    state: SpeechState, finals: Sequence[Final], lost: Sequence[tuple[float, float]]
) -> dict[str, Any]:
    options, channels = state.options, state.channels

    def label(number: int) -> dict[str, int]:
        return {"channel": number} if options.split_channels else {}

    final = [
        each | label(number)
        for number, transcript in finals
        for each in segments(transcript, options.words, options.details)
    ]
    final.sort(key=lambda each: each["start"])
    interim = " ".join(filter(None, (channel.interim_text for channel in channels)))
    made: dict[str, Any] = {"final": final, "interim": interim}
    for start, end in lost:
        spans = made.setdefault("lost", [])
        # A run of damaged packets is one loss.
        if not spans or start > spans[-1]["end"] + BLOCK_S:
            spans.append({"start": round(start, 3)})
        spans[-1]["end"] = round(end, 3)
    turns = [(number, turn) for number, each in enumerate(channels) for turn in each.cutter.take_turns()]
    if options.details or options.split_channels:
        starts = [each.windows[0].start if each.windows else each.cutter.start for each in channels]
        made["settled"] = round(min(starts, default=0) * BLOCK_S, 3)
        made["interims"] = [
            segment(channel.interim, options.words, options.details) | label(number)
            for number, channel in enumerate(channels)
            if channel.interim and channel.interim.words
        ]
    if options.details:
        made["seconds"] = round(state.seconds, 3)
        made["channels"] = len(channels)
        made["events"] = [
            {"type": _EVENTS[turn.started], "time": round(turn.block * BLOCK_S, 3)} | label(number)
            for number, turn in sorted(turns, key=lambda pair: pair[1].block)
        ]
    return made
