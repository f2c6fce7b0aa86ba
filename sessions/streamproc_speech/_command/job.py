"""One source of `streamproc transcribe`: sends its sound, and writes down what comes back."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamproc import Client, Error, Session, SetupError
from streamproc.commands import Job, Screen, shown
from streamproc.media.sound import AudioSource
from streamproc_speech._subtitles import formats

# With long chunks, the frames in flight hold minutes of a file, so the handler has several windows to batch.
_FILE_CHUNK_S, _LIVE_CHUNK_S = 4.0, 0.1


class AudioProgress:
    """One bar for the sound of all the sources."""

    def __init__(self, screen: Screen, total_s: float | None) -> None:
        self._screen = screen
        self._total_s = total_s
        self._done_s = 0.0

    def advance(self, seconds: float) -> None:
        self._done_s += seconds
        total = round(self._total_s or 0) or None
        done = round(self._done_s)
        self._screen.progress(self, min(done, total or done), total, "s of audio")


@dataclass(frozen=True)
class TranscribePlan:
    """What the sources of one command share."""

    client: Client
    screen: Screen
    progress: AudioProgress
    open_source: Callable[[str], AudioSource]
    options: dict[str, Any]
    format: str
    live: bool
    #: Whether there are several sources, so that a line must say which it is from.
    labelled: bool


class TranscribeJob(Job):
    def __init__(self, plan: TranscribePlan, source: str, stem: str, path: Path | None) -> None:
        """Without a `path`, the text goes to standard output."""
        super().__init__(shown(source))
        self._plan = plan
        self._source = source
        self._stem = stem
        self._path = path
        self._label = f"{shown(stem)}: " if plan.labelled else ""
        self._problem: Exception | None = None

    def run(self) -> None:
        plan, stream_id = self._plan, f"{self._stem[:40]}-{secrets.token_hex(4)}"
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(plan.open_source(self._source))
            options = plan.options | {"channels": source.channels}
            session = plan.client.session("speech", stream_id, options=options)
            # The sending thread closes the source, since it may be stuck in a read when this job ends.
            stack.pop_all()
        with session:
            threading.Thread(target=self._send, args=(source, session), daemon=True).start()
            try:
                count = self._receive(session)
            except OSError as error:
                if self._path is None:
                    raise
                raise SetupError(f"cannot write {self._path}: {error.strerror}") from None
        for warning in source.warnings:
            plan.screen.say(f"{self.name}: {warning}")
        if self._problem:
            raise self._problem
        if self._path or not count:
            found = f"{count} segment{'s' * (count > 1)}" if count else "no speech"
            plan.screen.say(f"{self.name}: {found}{f' -> {self._path}' if self._path else ''}")

    def _send(self, source: AudioSource, session: Session) -> None:
        """Sends the audio, and closes the session even after an error, so what was read is transcribed."""
        live = self._plan.live
        try:
            with source:
                for chunk in source.chunks(_LIVE_CHUNK_S if live else _FILE_CHUNK_S, realtime=live):
                    if self.stopping.is_set():
                        break
                    session.send(chunk)
        except Exception as error:
            self._problem = self._problem or error
        with contextlib.suppress(Error):
            session.end()

    def _receive(self, session: Session) -> int:
        """Writes the results, and returns the number of segments or cues."""
        count, write = 0, None
        with contextlib.ExitStack() as stack:
            for count, segment in enumerate(self._segments(session), 1):
                write = write or self._open_output(stack)
                write(self._entry(count, segment))
            if not count and not self._problem:
                self._open_output(stack)
        return count

    def _segments(self, session: Session) -> Iterator[dict[str, Any]]:
        plan = self._plan
        timeline = formats.SegmentTimeline(cues=plan.format in formats.SUBTITLES)
        try:
            for result in session.results():
                plan.screen.status(self, result["interim"], self._label)
                for segment in result["final"] if plan.live and self._path else []:
                    plan.screen.write(self._label + formats.entry("txt", 0, segment))
                if not plan.live:
                    plan.progress.advance(_FILE_CHUNK_S)
                yield from timeline.add(result)
        except Error as error:
            # What was final before the session failed is still written.
            self._problem = error
        yield from timeline.finish()

    def _entry(self, number: int, segment: dict[str, Any]) -> str:
        format = self._plan.format
        if self._path or not self._plan.labelled:
            return formats.entry(format, number, segment)
        text = formats.entry(format, number, {"source": self.name} | segment)
        return self._label + text if format == "txt" else text

    def _open_output(self, stack: contextlib.ExitStack) -> Callable[[str], object]:
        """Opened late, so that a source that cannot be read does not wipe an earlier transcript."""
        write: Callable[[str], object] = self._plan.screen.write
        if self._path:
            write = stack.enter_context(self._path.open("w", buffering=1, encoding="utf-8")).write
        write(formats.header(self._plan.format))
        return write
