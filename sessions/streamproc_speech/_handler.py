"""The `speech` handler: audio bytes in, final segments and an interim guess out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import streamproc
from streamproc import BadFrame, BadOptions, SetupError, Stream
from streamproc_speech import _state
from streamproc_speech._cutter import BLOCK_S, Cutter, Window
from streamproc_speech._load import Load
from streamproc_speech._pcm import ENCODINGS, Converter, Samples
from streamproc_speech._rows import Rows
from streamproc_speech._search import Lead, Request, Search
from streamproc_speech._segments import segments
from streamproc_speech._state import Options, State
from streamproc_speech._step import CHOICES, Predictions, Step
from streamproc_speech._vad import BLOCK, CONTEXT, Heard, Listen, Vad
from streamproc_speech._whisper import Whisper

_WINDOWS_AT_ONCE = 8
# A large frame is taken in slices, so that it holds up other streams only briefly.
_SLICE_S = 10
# These leave a window's own text over a third of the decoder's 448 positions.
_PROMPT_TOKENS, _LEAD_TOKENS = 160, 112


class Speech(streamproc.Handler):
    """Transcribes or translates speech with a Whisper checkpoint, given by hub name or folder.

    `rows` is the number of windows decoded at once; 0 picks it by the memory that they take.
    `reuse_padding=False` encodes every window as a full 30 s. `graphs` runs the decoder in the fixed shapes
    that CUDA graphs need, and is by default on for CUDA alone.
    """

    lossless = True

    def __init__(
        self,
        device: str = "cpu",
        model: str = "openai/whisper-base",
        rows: int = 0,
        reuse_padding: bool = True,
        graphs: bool | None = None,
    ) -> None:
        if rows < 0:
            raise SetupError(f"rows must be 1 or more, or 0 to choose by memory, not {rows}")
        self._vad = Vad()
        self._whisper = Whisper(str(model), device, rows, reuse_padding, graphs)
        self._vocabulary = self._whisper.vocabulary
        self._rows = Rows(self._whisper.rows)
        self._load = Load()

    def open(
        self,
        sample_rate: int = 16000,
        channels: int = 1,
        encoding: str = "s16le",
        language: str | None = None,
        task: str = "transcribe",
        prompt: str = "",
        latency: float = 6.0,
        interim: bool = True,
        words: bool = False,
        beams: int = CHOICES,
    ) -> State:
        _within("sample_rate", sample_rate, 8000, 192000)
        _within("channels", channels, 1, 8)
        _within("latency", latency, 1, 30)
        _within("beams", beams, 1, CHOICES)
        _among("encoding", encoding, list(ENCODINGS))
        _among("task", task, ["transcribe", "translate"])
        if len(prompt) > 32 * _PROMPT_TOKENS or len(self._vocabulary.encode(prompt)) > _PROMPT_TOKENS:
            raise BadOptions(f"prompt is over the limit of {_PROMPT_TOKENS} tokens (about 100 English words)")
        known = sorted(self._vocabulary.languages) if self._vocabulary.multilingual else ["en"]
        if language and language != "auto":
            language = language.lower().replace("_", "-").partition("-")[0]
            _among("language", language, known)
        else:
            language = None if self._vocabulary.multilingual else "en"
        # Whisper ends its text more surely where some padding follows the speech.
        cutter = Cutter(min(latency, self._whisper.longest_s - 1))
        converter = Converter(sample_rate, channels, encoding)
        return State(Options(task, prompt, interim, words, beams), converter, cutter, language)

    async def process(self, stream: Stream, frame: Any) -> dict[str, Any]:
        state: State = stream.state
        if isinstance(frame, dict) and frame == {"flush": True}:
            return await self.close(stream)
        if not isinstance(frame, bytes):
            found = type(frame).__name__
            raise BadFrame(
                f'a frame is {state.converter.encoding} audio bytes or {{"flush": true}}, not {found}'
            )
        state.converter.check(frame)

        final = []
        size = _SLICE_S * state.converter.sample_rate * state.converter.stride
        for first in range(0, len(frame), size):
            await self._hear(state, state.converter.convert(frame[first : first + size]))
            if len(state.windows) >= _WINDOWS_AT_ONCE:
                final += await self._finalise(stream)
        if not stream.backlog or not state.standalone:
            final += await self._finalise(stream)
        if state.options.interim and not stream.backlog and not final:
            await self._guess(state)
        return {"final": final, "interim": state.interim_text}

    async def close(self, stream: Stream) -> dict[str, Any]:
        state: State = stream.state
        state.windows += state.cutter.flush(state.tail)
        return {"final": await self._finalise(stream), "interim": state.interim_text}

    def snapshot(self, state: State) -> dict[str, Any]:
        return _state.snapshot(state)

    def restore(self, snapshot: dict[str, Any]) -> State:
        return _state.restore(snapshot)

    @streamproc.batched(max_size=256)
    def listen(self, items: list[Listen]) -> list[Heard]:
        with self._load.working():
            return self._vad(items)

    @streamproc.batched(max_size=16)
    def encode(self, items: list[tuple[Samples, int]]) -> list[None]:
        with self._load.working():
            self._whisper.encode([samples for samples, _ in items], [row for _, row in items])
        return [None] * len(items)

    @streamproc.batched(max_size=256)
    def step(self, items: list[Step]) -> list[Predictions]:
        with self._load.working():
            return self._whisper.step(items)

    @streamproc.batched(max_size=4096)
    def wait_for_row(self, items: list[None]) -> list[None]:
        """Does nothing but give the streams that hold rows their turn."""
        return items

    async def _hear(self, state: State, samples: Samples) -> None:
        state.unheard += samples.tobytes()
        size = len(state.tail) - len(state.tail) % (2 * BLOCK)
        if size:
            audio, state.unheard = state.unheard[: 2 * CONTEXT + size], state.unheard[size:]
            heard = await self.listen(Listen(np.frombuffer(audio, "<i2"), state.memory))
            state.memory = heard.memory
            state.windows += state.cutter.push(audio[2 * CONTEXT :], heard.probabilities)

    async def _finalise(self, stream: Stream) -> list[dict[str, Any]]:
        state: State = stream.state
        final = []
        while state.windows:
            count = _WINDOWS_AT_ONCE if state.standalone else 1
            searches = [self._search(state, window, state.lead) for window in state.windows[:count]]
            del state.windows[:count]
            await self._decode(searches)
            for search in searches:
                window, words = search.request.window, search.words()
                # An earlier window of the group may have settled the language since. And after a lead,
                # no words may mean that Whisper took the text for complete, not that there were none.
                if state.language not in (None, search.language) or (search.request.lead.text and not words):
                    search = self._search(state, window, Lead())
                    await self._decode([search])
                    words = search.words()
                assert search.language is not None
                state.remember(search, words)
                final += segments(words, window.paused, search.language, state.options.words)
            # A replay could round differently, and these words must not change.
            stream.checkpoint()
        cut_s = state.cutter.start * BLOCK_S
        state.interim = [word for word in state.interim if word.start + word.end > 2 * cut_s]
        return final

    async def _guess(self, state: State) -> None:
        cutter = state.cutter
        since = max(state.interim_at, cutter.start)
        if (cutter.end - since) * BLOCK_S < self._load.interim_interval_s() or self._rows.contended:
            return
        window = cutter.peek(state.tail)
        if window is not None and 1 in window.voiced[since - cutter.start :]:
            # A lead or more beams would multiply the cost of text that is soon replaced.
            search = self._search(state, replace(window, paused=False), Lead(), beams=1)
            await self._decode([search])
            state.interim, state.interim_at = search.words(), cutter.end

    def _search(self, state: State, window: Window, lead: Lead, beams: int | None = None) -> Search:
        if len(self._vocabulary.encode(lead.text)) > _LEAD_TOKENS:
            lead = Lead()
        draft = state.interim_text if window.start < state.interim_at else ""
        options = state.options
        request = Request(
            window, state.language, options.task, options.prompt, lead, beams or options.beams, draft
        )
        return Search(self._vocabulary, self._whisper.positions, self._whisper.slots, request)

    async def _decode(self, searches: Sequence[Search]) -> None:
        """Run the searches to their ends. A row is held only in here, so no state or snapshot has one."""
        rows, waiting = self._rows.held, list(searches)
        running: list[Search] = []
        self._rows.request(searches)
        try:
            while waiting or running:
                if admitted := [search for search in waiting if search in rows]:
                    await self.encode.map((search.samples, rows[search]) for search in admitted)
                    waiting = [search for search in waiting if search not in admitted]
                    running += admitted
                if not running:
                    await self.wait_for_row(None)
                    continue
                outputs = await self.step.map(search.next_step(rows[search]) for search in running)
                for search, predictions in zip(running, outputs, strict=True):
                    search.apply(predictions)
                self._rows.release(search for search in running if search.done)
                running = [search for search in running if not search.done]
        finally:
            self._rows.release(searches)


def _within(name: str, value: float, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise BadOptions(f"{name} must be from {lowest} to {highest}, not {value}")


def _among(name: str, value: str, allowed: list[str]) -> None:
    if value not in allowed:
        raise BadOptions(f"{name} {value[:40]!r} is not supported; use one of: {', '.join(allowed)}")
