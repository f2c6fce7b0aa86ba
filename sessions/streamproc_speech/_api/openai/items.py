"""A Realtime stream's results as OpenAI's events. Each turn or commit makes one item."""

import secrets
from collections.abc import Iterator

from streamproc_speech._api import result_types
from streamproc_speech._api.openai import shapes
from streamproc_speech._api.openai.session import SessionConfig, TurnDetection
from streamproc_speech._api.openai.shapes import Message
from streamproc_speech._api.result_types import ResultSegment, SpeechEvent, SpeechResult

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class RealtimeItems:
    """Holds the text of the audio buffer, which is transcribed as it fills so that a commit is quick."""

    def __init__(self, beta: bool) -> None:
        self._added = "conversation.item.created" if beta else "conversation.item.added"
        self._previous_id: str | None = None
        #: A change of settings starts a new stream, whose times start at 0 again. These two are on the
        #: session's clock: the current stream's start, and the end of the audio so far.
        self._origin_s = self._heard_s = 0.0
        self._begin(0.0)

    def _begin(self, start_s: float) -> None:
        self._id, self._start_s = new_id("item"), start_s
        self._segments: list[ResultSegment] = []
        #: How many of the segments have gone out as deltas.
        self._sent = 0

    def next_stream(self) -> None:
        self._origin_s = self._heard_s

    def hear(self, result: SpeechResult, config: SessionConfig, commit: bool = False) -> Iterator[Message]:
        self._heard_s = self._origin_s + result.seconds
        for item in result.in_order():
            if isinstance(item, ResultSegment):
                self._segments.append(item)
                if config.streaming:
                    yield from self._deltas(config)
            elif turns := config.turns:
                yield from self._turn(item, turns, config)
                # A commit in the middle of a turn ends it, and makes no second item.
                commit &= item.type == "speech_started"
        if commit:
            yield from self._commit(self._heard_s, config)

    def clear(self, result: SpeechResult) -> Message:
        self._heard_s = self._origin_s + result.seconds
        self._begin(self._heard_s)
        return {"type": "input_audio_buffer.cleared"}

    def _turn(self, event: SpeechEvent, turns: TurnDetection, config: SessionConfig) -> Iterator[Message]:
        at_s, about = self._origin_s + event.time, {"item_id": self._id}
        if event.type == "speech_started":
            self._start_s = max(0.0, at_s - turns.prefix_padding_ms / 1000)
            start_ms = round(1000 * self._start_s)
            yield {"type": "input_audio_buffer.speech_started", "audio_start_ms": start_ms} | about
        else:
            end_s = min(self._heard_s, at_s + turns.silence_duration_ms / 1000)
            yield {"type": "input_audio_buffer.speech_stopped", "audio_end_ms": round(1000 * end_s)} | about
            yield from self._commit(end_s, config)

    def _commit(self, end_s: float, config: SessionConfig) -> Iterator[Message]:
        after = {"previous_item_id": self._previous_id}
        yield {"type": "input_audio_buffer.committed", "item_id": self._id} | after
        item = {"id": self._id, "object": "realtime.item", "type": "message", "status": "completed"}
        content = {"role": "user", "content": [{"type": "input_audio", "transcript": None}]}
        yield {"type": self._added, "item": item | content} | after
        yield from self._deltas(config)
        yield {
            "type": f"{_TRANSCRIPTION}.completed",
            "item_id": self._id,
            "content_index": 0,
            "transcript": result_types.text(self._segments),
            "usage": shapes.usage(end_s - self._start_s),
        } | shapes.findings(self._segments, config.logprobs)
        self._previous_id = self._id
        self._begin(end_s)

    def _deltas(self, config: SessionConfig) -> Iterator[Message]:
        for at in range(self._sent, len(self._segments)):
            segment = self._segments[at]
            yield {
                "type": f"{_TRANSCRIPTION}.delta",
                "item_id": self._id,
                "content_index": 0,
                "delta": result_types.following(self._segments[at - 1] if at else None, segment),
            } | ({"logprobs": shapes.logprobs([segment])} if config.logprobs else {})
        self._sent = len(self._segments)
