"""The `speech` handler: audio bytes in, final segments and an interim guess out."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import streamproc
from streamproc import BadFrame, SetupError, Stream
from streamproc.media._audio.reader import AudioGap
from streamproc_speech._audio.containers.raw import ENCODINGS
from streamproc_speech._audio.intake import AudioIntake
from streamproc_speech._audio.pcm import Samples
from streamproc_speech._audio.vad import SileroVad, VadInput, VadOutput
from streamproc_speech._scheduling.load import WhisperLoad
from streamproc_speech._scheduling.rows import CacheRows
from streamproc_speech._scheduling.threads import FreeCores, ThreadBudget
from streamproc_speech._segmenting.windows import BLOCK_S, GAP_S, THRESHOLD, default_pause_s
from streamproc_speech._stream.options import SpeechOptions, among, fitting_prompt, language_code, within
from streamproc_speech._stream.results import Final, result
from streamproc_speech._stream.snapshot import from_plain_data, to_plain_data
from streamproc_speech._stream.state import AudioChannel, SpeechState
from streamproc_speech._transcriber import WindowTranscriber
from streamproc_speech._whisper.model import Whisper
from streamproc_speech._whisper.probe import LanguageProbe
from streamproc_speech._whisper.search import BeamSearch
from streamproc_speech._whisper.step import CHOICES, DecoderStep, Predictions

_WINDOWS_AT_ONCE = 8
# A new talker is given this many times the mean, since some have many more words, or speech to hear again.
_FAST_TALKER = 1.35
# A larger frame is parsed on a thread, so that it does not hold up the other streams.
_LARGE_FRAME = 2**18
# Each await may wait for a whole model call. So a stream that is behind gathers this much audio before it
# awaits the voice detector, or it would never catch up.
_CATCH_UP_S = 0.5
# The voice detector gets only one thread for fewer samples than this, which take a few milliseconds.
_SMALL_LISTEN = 2**16
# How long a stream sleeps between looks for a free row, when Whisper runs in the background.
_ROW_POLL_S = 0.005


class Speech(streamproc.Handler):
    """Transcribes or translates speech with a Whisper checkpoint, given by hub name or folder.

    `rows` is the number of windows decoded at once; 0 picks it by the memory that they take.
    `reuse_padding=False` encodes every window as a full 30 s. `graphs` runs the decoder in the fixed shapes
    that CUDA graphs need, and is by default on for CUDA alone.
    """

    lossless = True
    # The state holds somebody's voice, and is of no use once the talker has gone.
    keep_seconds = 300.0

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
        self._vad = SileroVad()
        self._whisper = Whisper(str(model), device, rows, reuse_padding, graphs)
        self._vocabulary = self._whisper.vocabulary
        self.expected_load = _FAST_TALKER * self._whisper.talker_load
        self._rows = CacheRows(self._whisper.rows)
        self._load = WhisperLoad()
        self._threads = ThreadBudget(FreeCores())
        #: Held for each of Whisper's calls, which share its cache and torch's choice of attention.
        self._device = threading.Lock()
        # While a GPU or the voice detector works, the loop can serve other streams. With Whisper on the CPU,
        # they would only compete for cores.
        for method in (self.listen, self.encode, self.step, self.wait_for_row):
            method.background = device != "cpu"

    def open(
        self,
        sample_rate: int = 16000,
        channels: int = 1,
        encoding: str = "s16le",
        language: str | None = None,
        task: str | None = None,
        prompt: str = "",
        latency: float = 6.0,
        interim: bool = True,
        words: bool = False,
        beams: int = CHOICES,
        split_channels: bool = False,
        endpointing: float | None = None,
        vad_threshold: float = THRESHOLD,
        details: bool = False,
        trim_prompt: bool = False,
    ) -> SpeechState:
        within("sample_rate", sample_rate, 8000, 192000)
        within("channels", channels, 1, 8)
        within("latency", latency, 1, 30)
        within("beams", beams, 1, CHOICES)
        within("endpointing", endpointing or 0, 0, 3600)
        within("vad_threshold", vad_threshold, 0, 1)
        among("encoding", encoding, list(ENCODINGS))
        among("task", task := task or self._vocabulary.default_task, ["transcribe", "translate"])
        # Whisper ends its text more surely where some padding follows the speech.
        latency = min(latency, self._whisper.longest_s - 1)
        options = SpeechOptions(
            language=language_code(language, self._vocabulary),
            task=task,
            prompt=fitting_prompt(prompt, trim_prompt, self._vocabulary),
            latency=latency,
            pause_s=default_pause_s(latency) if endpointing is None else max(GAP_S, endpointing),
            vad_threshold=vad_threshold,
            interim=interim,
            words=words,
            beams=beams,
            split_channels=split_channels,
            details=details,
        )
        return SpeechState(options, AudioIntake(encoding, sample_rate, channels, split_channels))

    async def process(self, stream: Stream, frame: Any) -> dict[str, Any]:
        if isinstance(frame, dict) and frame == {"flush": True}:
            return await self._take(stream, b"", flush=True)
        if not isinstance(frame, bytes):
            raise BadFrame(f'a frame is audio bytes or {{"flush": true}}, not {type(frame).__name__}')
        return await self._take(stream, frame, flush=False)

    async def close(self, stream: Stream) -> dict[str, Any]:
        return await self._take(stream, b"", flush=True)

    def is_real_time(self, stream: Stream) -> bool:
        return not (stream.state.options.standalone or stream.state.is_recording)

    def snapshot(self, state: SpeechState) -> dict[str, Any]:
        return to_plain_data(state)

    def restore(self, snapshot: dict[str, Any]) -> SpeechState:
        return from_plain_data(snapshot)

    @streamproc.batched(max_size=256)
    def listen(self, items: list[VadInput]) -> list[VadOutput]:
        small = sum(len(item.samples) for item in items) < _SMALL_LISTEN
        with self._load.working(), self._threads.lent(small):
            return self._vad(items)

    @streamproc.batched(max_size=16)
    def encode(self, items: list[tuple[Samples, int]]) -> list[None]:
        with self._device, self._load.working(), self._threads.lent():
            self._whisper.encode([samples for samples, _ in items], [row for _, row in items])
        return [None] * len(items)

    @streamproc.batched(max_size=256)
    def step(self, items: list[DecoderStep]) -> list[Predictions]:
        with self._device, self._load.working(), self._threads.lent():
            return self._whisper.step(items)

    @streamproc.batched(max_size=4096)
    def wait_for_row(self, items: list[None]) -> list[None]:
        """Does nothing but give the other streams their turn."""
        if self.step.background:
            time.sleep(_ROW_POLL_S)
        return items

    async def _take(self, stream: Stream, data: bytes, flush: bool) -> dict[str, Any]:
        state: SpeechState = stream.state
        options, after_refusal = state.options, stream.seq > state.frames
        if len(data) > _LARGE_FRAME:
            pieces = await stream.run_in_thread(state.intake.unpack, data, flush, after_refusal)
        else:
            pieces = state.intake.unpack(data, flush, after_refusal)
        state.frames += 1
        if not options.standalone:
            self._load.hear_live_stream()

        finals: list[Final] = []
        lost: list[tuple[float, float]] = []
        for count, samples in enumerate(state.intake.decode(pieces)):
            if isinstance(samples, AudioGap):
                lost.append((state.seconds, state.seconds + samples.seconds))
                continue
            if count > 1:
                # Silent slices would otherwise never await, and a large frame may hold any number of them.
                await self.wait_for_row(None)
            state.add(samples)
            if not (unheard := state.listen(0.0 if flush else self._may_wait_s(stream))):
                continue
            for channel, heard in zip(state.channels, await self.listen.map(unheard), strict=True):
                channel.cut(heard)
            if sum(len(channel.windows) for channel in state.channels) >= _WINDOWS_AT_ONCE:
                finals += await self._finalise(stream, flush=False)
        for channel in state.channels if flush else []:
            channel.windows += channel.cutter.flush(channel.tail)
        # While more of a file is on its way, its windows are held back to be decoded in one batch.
        held_back = options.standalone and stream.backlog and not flush
        if not held_back and any(channel.windows for channel in state.channels):
            finals += await self._finalise(stream, flush)
        for channel in state.channels:
            channel.trim_interim()
        state.note_pace(stream.backlog * state.seconds / state.frames)
        if options.interim and not (flush or stream.backlog or finals):
            with stream.optional():
                for channel in state.channels:
                    await self._guess(options, channel)
        return result(state, finals, lost)

    def _may_wait_s(self, stream: Stream) -> float:
        """A call to the voice detector costs far more than a block does, so it is put off while it can be."""
        if stream.backlog:
            return _CATCH_UP_S
        state: SpeechState = stream.state
        interval_s = self._load.interim_interval_s() if state.options.interim else math.inf
        return min((channel.may_wait_s(interval_s) for channel in state.channels), default=0.0)

    async def _finalise(self, stream: Stream, flush: bool) -> list[Final]:
        """Decodes all finished windows: a file's side by side, and a live channel's one after another."""
        state: SpeechState = stream.state
        options, finals = state.options, []
        transcriber = WindowTranscriber(self._whisper, options, partial(self._decode, options))
        ready = [
            (number, channel)
            for number, channel in enumerate(state.channels)
            if not options.standalone or await transcriber.may_start(channel, flush)
        ]
        count = _WINDOWS_AT_ONCE if options.standalone else 1
        while batch := [
            (number, each, window) for number, each in ready for window in each.next_windows(count)
        ]:
            # Text before a forced cut is not urgent, since the speaker is still talking.
            with self._load.finalising(not options.standalone and any(window.paused for *_, window in batch)):
                transcripts = await transcriber.finals([(channel, window) for _, channel, window in batch])
            for (number, *_), parts in zip(batch, transcripts, strict=True):
                finals += [(number, part) for part in parts]
            # A replay could round differently, and these words must not change.
            stream.checkpoint()
        return finals

    async def _guess(self, options: SpeechOptions, channel: AudioChannel) -> None:
        cutter = channel.cutter
        due = channel.new_speech and channel.since_interim * BLOCK_S >= self._load.interim_interval_s()
        if not due or self._rows.contended or self._load.urgent:
            return
        if window := cutter.peek(channel.tail):
            transcriber = WindowTranscriber(
                self._whisper, options, partial(self._decode, options, interim=True)
            )
            if guess := await transcriber.interim(channel, replace(window, paused=False)):
                channel.interim, channel.interim_at = guess, cutter.end

    async def _decode(
        self, options: SpeechOptions, jobs: Sequence[BeamSearch | LanguageProbe], interim: bool = False
    ) -> None:
        """Run the jobs to their ends. An interim is given up as soon as somebody waits for a final.

        A row is held only in here, so no state or snapshot has one.
        """
        rows, waiting = self._rows.held, list(jobs)
        running: list[BeamSearch | LanguageProbe] = []
        self._rows.share(self._load.live)
        self._rows.request(jobs, file=options.standalone)
        try:
            while (waiting or running) and not (interim and self._load.urgent):
                if admitted := [job for job in waiting if job in rows]:
                    await self.encode.map((job.samples, rows[job]) for job in admitted)
                    waiting = [job for job in waiting if job not in admitted]
                    running += admitted
                elif running:
                    outputs = await self.step.map(job.next_step(rows[job]) for job in running)
                    for job, predictions in zip(running, outputs, strict=True):
                        job.apply(predictions)
                    self._rows.share(self._load.live)
                    if done := [job for job in running if job.done]:
                        self._rows.release(done)
                        running = [job for job in running if not job.done]
                else:
                    await self.wait_for_row(None)
        finally:
            self._rows.release(jobs)
