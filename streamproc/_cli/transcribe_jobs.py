"""Sending several sources through `speech` at once, and writing down what comes back."""

from __future__ import annotations

import collections
import contextlib
import secrets
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from streamproc._cli.captions import Captions
from streamproc.errors import BadOptions, Error, SetupError, Unauthorized, UnknownHandler
from streamproc.media import _subtitles
from streamproc.media._audio import AudioSource, shown

# A window of long chunks holds minutes of a file, so the handler always has several windows to batch.
_FILE_CHUNK_S, _LIVE_CHUNK_S = 4.0, 0.1
_LAST_WORDS_S = 3.0


@dataclass(eq=False)
class Job:
    source: str
    stem: str
    seconds: float | None = None
    #: None is standard output.
    path: Path | None = None
    failed: bool = False


class Transcriber:
    def __init__(self, client: Any, options: dict[str, Any], format: str, live: bool, labelled: bool) -> None:
        self._client = client
        self._options = options
        self._format = format
        self._live = live
        self._labelled = labelled
        self._chunk_s = _LIVE_CHUNK_S if live else _FILE_CHUNK_S
        self._captions = Captions()
        self._stop = threading.Event()
        self._fatal: Exception | None = None

    def run(self, jobs: list[Job], at_once: int) -> None:
        """A source that fails gets a line and `failed`, and the others go on."""
        from tqdm import tqdm

        total = None if any(job.seconds is None for job in jobs) else sum(job.seconds or 0 for job in jobs)
        layout = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
        self._bar = tqdm(
            total=total,
            bar_format=layout if total else "{n:.0f} s of audio [{elapsed}]",
            disable=self._live or None,
            leave=False,
        )
        queue = collections.deque(jobs)
        # Daemons, because a read from a stalled pipe cannot be interrupted.
        threads = [threading.Thread(target=self._work, args=(queue,), daemon=True) for _ in jobs[:at_once]]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt:
            self._stop.set()
            deadline = time.monotonic() + _LAST_WORDS_S
            for thread in threads:
                thread.join(max(0.0, deadline - time.monotonic()))
            raise
        finally:
            self._bar.close()
            self._captions.close()
        if self._fatal:
            raise self._fatal

    def _work(self, queue: collections.deque[Job]) -> None:
        while not self._stop.is_set():
            try:
                job = queue.popleft()
            except IndexError:
                return
            try:
                self._transcribe(job)
            except (BadOptions, Unauthorized, UnknownHandler, BrokenPipeError) as error:
                self._give_up(error)
            except SetupError as error:
                self._fail(job, str(error))
            except Error as error:
                self._fail(job, f"{shown(job.source)}: {error}")
            except OSError as error:
                self._fail(job, f"cannot write {shown(str(job.path or 'the output'))}: {error.strerror}")
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Every other source would end the same way."""
        self._fatal = self._fatal or error
        self._stop.set()

    def _fail(self, job: Job, line: str) -> None:
        job.failed = True
        self._write(f"streamproc: {line}\n", sys.stderr)

    def _transcribe(self, job: Job) -> None:
        problems: list[Exception] = []
        label = f"{job.stem}: " if self._labelled else ""
        stream_id = f"{job.stem[:40]}-{secrets.token_hex(4)}"
        with (
            self._client.session("speech", stream_id, options=self._options) as session,
            contextlib.ExitStack() as stack,
        ):
            threading.Thread(target=self._send, args=(job, session, problems), daemon=True).start()
            count, file = 0, None
            for result in session.results():
                self._captions.update(job, result["interim"], label)
                for segment in result["final"]:
                    count, file = count + 1, file or self._output(job, stack)
                    self._emit(job, file, count, segment, label)
                room = self._bar.total - self._bar.n if self._bar.total else self._chunk_s
                self._bar.update(min(self._chunk_s, room))
            if not count and not problems:
                self._output(job, stack)
        if problems:
            raise problems[0]
        if job.path or not count:
            found = f"{count} segment{'s' * (count > 1)}" if count else "no speech"
            self._write(f"{shown(job.source)}: {found}{f' -> {job.path}' if job.path else ''}\n", sys.stderr)

    def _send(self, job: Job, session: Any, problems: list[Exception]) -> None:
        """However the source ends, the session ends in order, so what was read is still transcribed."""
        try:
            with AudioSource(job.source) as source:
                for chunk in source.chunks(self._chunk_s, realtime=self._live):
                    if self._stop.is_set():
                        break
                    session.send(chunk)
        except Exception as error:
            problems.append(error)
        with contextlib.suppress(Error):
            session.end()

    def _emit(self, job: Job, file: TextIO, number: int, segment: dict[str, Any], label: str) -> None:
        if self._labelled and not job.path:
            segment = {"source": shown(job.source)} | segment
        text = _subtitles.entry(self._format, number, segment)
        self._write(label + text if self._format == "txt" and not job.path else text, file)
        if self._live and job.path:
            self._write(label + _subtitles.entry("txt", number, segment), sys.stdout)

    def _write(self, text: str, file: TextIO) -> None:
        with self._bar.external_write_mode(file):
            self._captions.write(text, file)

    def _output(self, job: Job, stack: contextlib.ExitStack) -> TextIO:
        """Opened late, so that a source that cannot be read does not wipe an earlier transcript."""
        file = stack.enter_context(job.path.open("w", encoding="utf-8")) if job.path else sys.stdout
        self._write(_subtitles.header(self._format), file)
        return file
