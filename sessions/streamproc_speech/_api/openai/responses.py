"""A finished recording in each of OpenAI's response formats."""

import zlib
from collections.abc import Sequence

import msgspec

from streamproc_speech._api import result_types
from streamproc_speech._api.openai import shapes
from streamproc_speech._api.openai.form import UploadForm
from streamproc_speech._api.openai.languages import NAMES
from streamproc_speech._api.openai.shapes import Message
from streamproc_speech._api.result_types import ResultSegment
from streamproc_speech._api.uploads.recording import Recording
from streamproc_speech._subtitles import formats


def render(recording: Recording, asked: UploadForm) -> tuple[bytes, str]:
    """The body, and its content type."""
    if asked.format == "text":
        return (_text(recording.segments) + "\n").encode(), "text/plain"
    if asked.format in formats.SUBTITLES:
        content_type = "text/vtt" if asked.format == "vtt" else "text/plain"
        return _cues(recording.segments, asked.format).encode(), content_type
    answer = brief(recording, asked) if asked.format == "json" else _verbose(recording, asked)
    return msgspec.json.encode(answer | {"usage": shapes.usage(recording.seconds)}), "application/json"


def brief(recording: Recording, asked: UploadForm) -> Message:
    found = shapes.findings(recording.segments, asked.logprobs)
    return {"text": _text(recording.segments)} | found | _warnings(recording)


def _warnings(recording: Recording) -> Message:
    return {"warnings": recording.warnings} if recording.warnings else {}


def addition(previous: ResultSegment | None, segment: ResultSegment) -> str:
    """What a segment adds to the text. Where channels are split, each turn is a line with a label."""
    if previous is not None and previous.channel == segment.channel:
        return result_types.following(previous, segment)
    line = formats.entry("txt", 0, {"text": segment.text} | _channel(segment)).rstrip("\n")
    return line if previous is None else "\n" + line


def _text(segments: Sequence[ResultSegment]) -> str:
    return "".join(map(addition, [None, *segments], segments))


def _cues(segments: Sequence[ResultSegment], format: str) -> str:
    timeline = formats.SegmentTimeline(cues=True)
    cues = []
    for segment in segments:
        cues += timeline.add({"final": [msgspec.to_builtins(segment)], "settled": segment.start})
    entries = (formats.entry(format, *numbered) for numbered in enumerate(cues + timeline.finish(), 1))
    return formats.header(format) + "".join(entries)


def _verbose(recording: Recording, asked: UploadForm) -> Message:
    task, segments = asked.options.get("task", "transcribe"), recording.segments
    # A translation's language is that of its text.
    code = "en" if task == "translate" else [*result_types.languages(segments), asked.options["language"]][0]
    answer = {
        "task": task,
        "language": NAMES.get(code, "unknown"),
        "duration": recording.seconds,
        "text": _text(segments),
        "segments": [_segment(*numbered) for numbered in enumerate(segments)],
    }
    if asked.word_times:
        words = [
            {"word": word.text, "start": word.start, "end": word.end} | _channel(segment)
            for segment in segments
            for word in segment.words
        ]
        answer["words"] = sorted(words, key=lambda word: word["start"])
    return answer | _warnings(recording)


def _segment(number: int, segment: ResultSegment) -> Message:
    encoded = segment.text.encode()
    return {
        "id": number,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        # With Whisper's leading space, since applications join segments as they are.
        "text": result_types.following(segment, segment),
        "tokens": [],
        "temperature": 0.0,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": round(len(encoded) / len(zlib.compress(encoded)), 3),
        "no_speech_prob": segment.no_speech_prob,
    } | _channel(segment)


def _channel(segment: ResultSegment) -> Message:
    return {} if segment.channel is None else {"channel": segment.channel}
