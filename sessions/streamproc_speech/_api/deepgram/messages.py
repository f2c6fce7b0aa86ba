"""A live stream's results as Deepgram's messages."""

from streamproc_speech._api.deepgram.query import LiveQuery
from streamproc_speech._api.deepgram.shapes import Message, RequestInfo, alternative
from streamproc_speech._api.result_types import ResultSegment, SpeechEvent, SpeechResult


class ChannelMessages:
    """One channel's messages. `index` is its number, and how many channels there are."""

    def __init__(self, receipt: RequestInfo, live: LiveQuery, index: tuple[int, int]) -> None:
        self._receipt, self._live, self._index = receipt, live, index
        self._final_until = 0.0
        self._interim = ""
        self._speaking = False
        #: Whether speech has been reported since the last `speech_final`, and since the last `UtteranceEnd`.
        self._owes_speech_final = self._owes_utterance_end = False

    def messages(self, result: SpeechResult, finalize: bool) -> list[Message]:
        messages: list[Message] = []
        for item in result.in_order(self._index[0]):
            if isinstance(item, ResultSegment):
                messages.append(self._final(item))
            elif item.type == "speech_started":
                messages += self._utterance_end(item.time) + self._start(item)
            else:
                self._speaking = False
                if self._live.endpointing and self._owes_speech_final:
                    self._mark(messages, item.time)
        if finalize:
            self._mark(messages, result.seconds)["from_finalize"] = True
        messages += self._guess(result)
        if not self._interim:
            # Interims thin out under load, so within a turn only `settled` shows that nothing was said.
            messages += self._utterance_end(result.settled if self._speaking else result.seconds)
        return messages

    def _start(self, event: SpeechEvent) -> list[Message]:
        self._speaking = True
        if not self._live.vad_events:
            return []
        self._owes_speech_final = True
        return [{"type": "SpeechStarted", "channel": self._index, "timestamp": event.time}]

    def _final(self, segment: ResultSegment) -> Message:
        self._final_until, self._interim = segment.end, ""
        self._owes_speech_final = self._owes_utterance_end = True
        return self._results([segment], segment.start, segment.end, True)

    def _mark(self, messages: list[Message], seconds: float) -> Message:
        """End the turn on its last final, or on an empty one if that has been sent."""
        if not messages or not messages[-1].get("is_final"):
            messages.append(self._results([], self._final_until, seconds, True))
        messages[-1]["speech_final"] = True
        self._owes_speech_final, self._interim = False, ""
        return messages[-1]

    def _guess(self, result: SpeechResult) -> list[Message]:
        guesses = [each for each in result.interims if (each.channel or 0) == self._index[0]]
        before, self._interim = self._interim, guesses[0].text if guesses else ""
        if self._interim == before or not self._live.options["interim"]:
            return []
        self._owes_speech_final = True
        return [self._results(guesses, self._final_until, result.seconds, False)]

    def _utterance_end(self, quiet_until: float) -> list[Message]:
        gap = self._live.utterance_end_seconds
        if not (gap and self._owes_utterance_end and quiet_until - self._final_until >= gap):
            return []
        self._owes_utterance_end = False
        return [{"type": "UtteranceEnd", "channel": self._index, "last_word_end": self._final_until}]

    def _results(self, segments: list[ResultSegment], start: float, end: float, final: bool) -> Message:
        return {
            "type": "Results",
            "channel_index": self._index,
            "start": start,
            "duration": round(max(0.0, end - start), 3),
            "is_final": final,
            "speech_final": False,
            "from_finalize": False,
            "channel": {"alternatives": [alternative(segments, self._live.options["language"] == "auto")]},
            "metadata": self._receipt.brief(),
        }
