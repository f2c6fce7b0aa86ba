"""Sending several sources through `tracking` at once, and writing down what comes back."""

from __future__ import annotations

import contextlib
import json
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

from streamproc import Client, Session
from streamproc.errors import Cancelled, Error, SetupError, StreamBusy
from streamproc.media._mot import mot_lines

_ERRORS_SHOWN = 5
_FAILURES_TO_GIVE_UP = 100


@dataclass
class Source:
    name: str
    frames: Iterable[dict[str, Any]]
    fps: float
    length: int | None = None
    mode: Literal["live", "lossless"] = "lossless"
    close: Callable[[], None] = lambda: None


@dataclass
class Job:
    """One source, where its results go, and how it went."""

    source: Source
    stem: str
    mot: bool = False
    #: None is standard output.
    text_path: Path | None = None
    video_path: Path | None = None
    #: Called with each frame's number, from 1, and its result, or None if it has none.
    on_result: Callable[[int, Any], None] | None = None
    answered: int = 0
    dropped: int = 0
    failed: int = 0
    last_id: int = 0
    seconds: float = 0.0
    problem: str = ""

    def summary(self) -> str:
        dropped = f", {self.dropped} dropped" if self.dropped else ""
        paths = ", ".join(str(path) for path in (self.text_path, self.video_path) if path)
        rate = self.answered / self.seconds if self.seconds else 0.0
        counts = f"{self.answered} frames{dropped}, {self.last_id} IDs, {rate:.1f} frames/s"
        return f"{self.source.name}: {counts}{f' -> {paths}' if paths else ''}"


def run_jobs(client: Client, jobs: list[Job], options: dict[str, Any]) -> None:
    """Run the jobs to their ends. One that fails says why in `problem`, and the others go on."""
    from tqdm import tqdm

    stop = threading.Event()
    broken: list[BaseException] = []

    def work(job: Job, session: Session, bar: Any, done: threading.Event) -> None:
        began = time.monotonic()
        try:
            # Leaving by an exception gives up the frames still on their way.
            with session:
                _follow(job, session, bar, stop)
        except Error as error:
            job.problem = str(error) if isinstance(error, SetupError) else f"{job.source.name}: {error}"
        except BrokenPipeError as error:
            broken.append(error)
            stop.set()
        except OSError as error:
            job.problem = f"cannot write {error.filename or job.text_path or 'the results'}: {error.strerror}"
        except BaseException as error:
            broken.append(error)
        job.seconds = time.monotonic() - began
        job.source.close()
        done.set()

    with contextlib.ExitStack() as stack:
        # All are opened before any file is, so that a refused option overwrites nothing.
        sessions = [_open(client, job, options) for job in jobs]
        # Bars would be torn by results on the same terminal.
        hidden = not sys.stderr.isatty() or (sys.stdout.isatty() and not jobs[0].text_path)
        finished = [threading.Event() for _ in jobs]
        for job, session, done in zip(jobs, sessions, finished, strict=True):
            bar = tqdm(desc=job.stem, total=job.source.length, unit=" frames", leave=False, disable=hidden)
            stack.enter_context(bar)
            threading.Thread(target=work, args=(job, session, bar, done), daemon=True).start()
        try:
            for event in finished:
                event.wait()
        finally:
            stop.set()
            for job in jobs:
                job.source.close()
            # After Ctrl-C too: a video that is not finished cannot be played.
            for event in finished:
                event.wait(5)
    if broken:
        raise broken[0]


def _open(client: Client, job: Job, options: dict[str, Any]) -> Session:
    def session(name: str) -> Session:
        return client.session("tracking", name, mode=job.source.mode, options=options)

    try:
        return session(job.stem)
    except StreamBusy:
        # Somebody else has a file of the same name on this server.
        return session(f"{job.stem}-{secrets.token_hex(3)}")


def _follow(job: Job, session: Session, bar: Any, stop: threading.Event) -> None:
    unreadable: list[SetupError] = []
    failures: list[str] = []

    def frames() -> Iterator[dict[str, Any]]:
        # Kept for later, so that the frames already sent still get their results.
        try:
            yield from job.source.frames
        except SetupError as error:
            unreadable.append(error)

    with contextlib.ExitStack() as stack:
        text: TextIO = sys.stdout
        if job.text_path:
            text = stack.enter_context(job.text_path.open("w", encoding="utf-8"))
        renderer = None
        if job.video_path:
            from streamproc.media._rendering import Renderer

            renderer = stack.enter_context(contextlib.closing(Renderer(job.video_path, job.source.fps)))
        for number, outcome in enumerate(session.outcomes(frames()), start=1):
            bar.update()
            if outcome.dropped:
                job.dropped += 1
            elif outcome.error:
                job.failed += 1
                if job.failed <= _ERRORS_SHOWN:
                    failures.append(f"frame {number}: {outcome.error}")
            else:
                job.answered += 1
                job.last_id = max([job.last_id, *(track["id"] for track in outcome.result["tracks"])])
                text.write(_lines(job, number, outcome.frame["time"], outcome.result))
                text.flush()
                if renderer:
                    renderer.add(outcome.frame, outcome.result)
            if job.on_result:
                job.on_result(number, outcome.result)
            # While every frame fails, the reason is the whole story, and is told once at the end.
            while job.answered and failures:
                bar.write(f"{job.source.name}, {failures.pop(0)}", file=sys.stderr)
            if stop.is_set():
                raise Cancelled("stopped")
            if job.failed >= _FAILURES_TO_GIVE_UP and not job.answered:
                break
    if unreadable:
        raise unreadable[0]
    if failures:
        raise SetupError(f"{job.source.name}: no frame could be tracked; {failures[0]}")
    if job.failed:
        raise SetupError(f"{job.source.name}: {job.failed} of {job.failed + job.answered} frames failed")


def _lines(job: Job, number: int, seconds: float, result: dict[str, Any]) -> str:
    if job.mot:
        return mot_lines(number, result)
    return json.dumps({"source": job.stem, "frame": number, "time": round(seconds, 6), **result}) + "\n"
