"""Runs an export again in this process, and compares each outcome with the server's."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from streamproc._protocol import codec, export, link, manifest
from streamproc._worker import loading
from streamproc.errors import SetupError
from streamproc.handler import Handler
from streamproc.testing import _export_file
from streamproc.testing._check import CheckFailed
from streamproc.testing._compare import difference
from streamproc.testing._inline import InlineWorker

_KEY = 1


@dataclass(frozen=True)
class Rerun:
    """One step of a stream, as the server answered it and as it has run here."""

    #: Such as "frame 7" or "close".
    name: str
    seq: int
    recorded_result: bytes | None
    recorded_fault: export.Fault | None
    #: Encoded. None after a fault, and for a step that has no result.
    result: bytes | None
    fault: export.Fault | None
    error: BaseException | None

    @property
    def is_broken(self) -> bool:
        """Whether it fails here. Refusing a frame is no failure, unless the server had a result for it."""
        if self.fault is None:
            return False
        return self.fault.code != "bad_frame" or self.recorded_result is not None

    def difference(self, tolerance: float) -> str | None:
        if self.recorded_result is None or self.result is None or self.result == self.recorded_result:
            return None
        return difference(codec.decode(self.recorded_result), codec.decode(self.result), tolerance)


class Replayer:
    """It stands in for the router: it keeps a snapshot and the frames since, and rolls failures back."""

    def __init__(
        self, file: export.Export, target: type[Handler] | str, settings: Mapping[str, Any], device: str
    ) -> None:
        target = loading.split_target(target)[1] if isinstance(target, str) else target
        # The server has applied its own limits to these frames.
        spec = link.Spec(file.handler, target, file.settings | dict(settings), device, None, 1024, 2**31)
        self.handler = loading.load(spec)
        self._file, self._worker = file, InlineWorker(self.handler, spec)
        self._log: list[export.ExportedFrame] = []
        self._pieces: list[bytes] = []
        self._is_open = False

    def run(
        self,
        start: int | None = None,
        reopen: bool = False,
        before: Callable[[export.ExportedFrame], None] | None = None,
    ) -> Iterator[Rerun]:
        """`before` is called with each frame that is about to run for the first time."""
        previous = None
        for segment in self._segments(start, reopen):
            # A frame cannot be stopped at the same point again, so the server's state after it is used.
            if (
                previous is None
                or not segment.follows(previous)
                or any(each.stopped for each in previous.frames)
            ):
                self._release()
                self._base = replace(segment, snapshot=manifest.pieces(segment.snapshot, self._file.parts))
                self._log = []
            previous = segment
            for frame in segment.frames:
                if lost := self._restore(segment, frame) or self._open(segment):
                    yield lost
                    return
                if before is not None and not frame.left_out:
                    before(frame)
                yield from self._run_frame(frame)
            if segment.end is not None or not segment.frames:
                yield self._open(segment) or self._finish(segment)
        self._release()

    def _segments(self, start: int | None, reopen: bool) -> list[export.ExportedSegment]:
        segments = self._file.segments
        if start is not None:
            holding = (
                at for at, each in enumerate(segments) if any(frame.seq == start for frame in each.frames)
            )
            if (index := next(holding, None)) is None:
                raise SetupError(
                    f"there is no frame {start} in the export: {_export_file.summary(self._file)}"
                )
            segments = segments[index:]
        if reopen and segments[0].position:
            raise SetupError(
                f"`open` cannot be run again, since the export begins at frame {segments[0].position}"
            )
        return [replace(each, snapshot=[]) if reopen and not each.position else each for each in segments]

    def _open(self, segment: export.ExportedSegment) -> Rerun | None:
        """Bring the state up to date, unless it is. Returns the failure, if that cannot be done."""
        if self._is_open:
            return None
        base, self._is_open = self._base, True
        command = link.OpenStream(
            key=_KEY,
            stream_id=self._file.stream_id,
            uid=base.uid,
            options=base.options,
            options_are_text=base.options_are_text,
            live=base.live,
            snapshot=base.snapshot,
            position=base.position,
            skipped=base.skipped,
            save_at=base.position + len(self._log),
            crashes=0,
            answer_replays=True,
        )
        _, fault = self._send(command, *map(_command, self._log))
        name = "restoring the snapshot" if base.snapshot else "open"
        return (
            Rerun(name, base.position, None, segment.end, None, fault, self._worker.error) if fault else None
        )

    def _restore(self, segment: export.ExportedSegment, frame: export.ExportedFrame) -> Rerun | None:
        """Where the server restored the state, save ours and let it go, since the bug may be in that."""
        if not (frame.restored and self._is_open):
            return None
        _, fault = self._send(link.SaveAndRelease(_KEY, frame.seq))
        return (
            Rerun("saving the state", frame.seq, None, None, None, fault, self._worker.error)
            if fault
            else None
        )

    def _run_frame(self, frame: export.ExportedFrame) -> Iterator[Rerun]:
        self._log.append(frame)
        base = self._base
        log = self._log.copy() if frame.fault else []
        stop = [link.StopFrame(_KEY, frame.seq)] if frame.stopped else []
        result, fault = self._send(_command(frame), *stop)
        if frame.fault and not fault:
            # The server went on without this frame, so only then can the later ones be compared.
            self._release()
            self._base, self._log = base, log
        if self._log and (frame.fault or fault):
            self._log[-1] = replace(frame, left_out="cancelled")
        if not frame.left_out:
            name = f"frame {frame.seq}"
            yield Rerun(
                name,
                frame.seq,
                None if frame.stopped else frame.result,
                frame.fault,
                result,
                fault,
                self._worker.error,
            )

    def _finish(self, segment: export.ExportedSegment) -> Rerun:
        seq = segment.position + len(segment.frames)
        if segment.closing:
            name, (result, fault) = "close", self._send(link.CloseStream(_KEY, seq, 0))
        else:
            name, (result, fault) = "saving the state", self._send(link.SaveAndRelease(_KEY, seq))
        # If the session was ended for its frames' faults, those have been run again already.
        recorded = None if segment.end and segment.end.code == "worker_crashed" else segment.end
        return Rerun(name, seq, None, recorded, result, fault, self._worker.error)

    def _release(self) -> None:
        if self._is_open:
            self._send(link.Release(_KEY))

    def _send(self, *commands: link.Command) -> tuple[bytes | None, export.Fault | None]:
        """The last result, and the first fault."""
        result, faults, self._worker.error = None, [], None
        for event in self._worker.run(*commands):
            match event:
                case link.FrameDone() | link.StreamClosed():
                    result = event.data
                case link.FrameFailed() | link.StreamLost() if event.message:
                    faults.append(export.Fault(event.code, event.message))
                case link.SaveFailed():
                    faults.append(export.Fault(event.cause.code, event.cause.message))
                case link.SnapshotPiece():
                    self._pieces.append(event.data)
                case link.SnapshotTaken():
                    self._log = self._log[event.position - self._base.position :]
                    saved = {"snapshot": self._pieces, "position": event.position, "skipped": event.skipped}
                    self._base, self._pieces = replace(self._base, **saved), []
                case link.Released():
                    self._is_open, self._pieces = False, []
        if faults:
            self._worker.prepare_post_mortem()
        return result, next(iter(faults), None)


def _command(frame: export.ExportedFrame) -> link.RunFrame:
    data = memoryview(frame.data)
    return link.RunFrame(_KEY, frame.seq, data, frame.skipped, True, frame.left_out, frame.backlog, 0)


def replay(
    file: str | os.PathLike[str],
    handler: type[Handler] | str,
    *,
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
    tolerance: float = 1e-4,
    compare: bool = True,
    reopen: bool = False,
) -> dict[int, Any]:
    """Run a file of `streamproc export` through the handler, and return the results by `seq`.

    Raises `CheckFailed` if the handler fails, or with `compare` if a result is not the server's. A frame that
    failed on the server must now work, or be refused with `BadFrame`. `reopen` calls `open` in place of
    restoring the first snapshot. The file's pickles can run any code.
    """
    results, read = {}, _export_file.read(file)
    if read.omissions and not any(frame.fault for each in read.segments for frame in each.frames):
        raise CheckFailed(f"the export is not whole, and has no failure: {'; '.join(read.omissions)}")
    withheld = ", ".join(name for name in read.withheld_settings if name not in (settings or {}))
    hint = f" (the export leaves out these settings, which look secret: {withheld})" if withheld else ""
    for step in Replayer(read, handler, settings or {}, device).run(reopen=reopen):
        if step.is_broken and step.fault is not None:
            raise CheckFailed(f"{step.name} failed: {step.fault.message}{hint}") from step.error
        if compare and (found := step.difference(tolerance)):
            raise CheckFailed(f"{step.name}'s {found} as on the server{hint}")
        if step.result is not None:
            results[step.seq] = codec.decode(step.result)
    return results
