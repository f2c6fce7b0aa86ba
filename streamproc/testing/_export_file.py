"""Reads an export, and sums it up. Nothing here unpickles it."""

import os
from pathlib import Path

import msgspec

from streamproc._protocol import export
from streamproc._text import escaped
from streamproc.errors import SetupError


def read(path: str | os.PathLike[str]) -> export.Export:
    try:
        return parse(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def parse(data: bytes, name: str) -> export.Export:
    try:
        header = msgspec.msgpack.decode(data, type=export.ExportHeader)
        if header.format == export.FORMAT and header.version <= export.VERSION:
            return msgspec.msgpack.decode(data, type=export.Export)
    except (msgspec.MsgspecError, UnicodeError) as error:
        if export.FORMAT.encode() in data[:64]:
            raise SetupError(f"{name} is an export that is damaged or cut short: {error}") from None
    else:
        if header.format == export.FORMAT:
            raise SetupError(f"{name} has format {header.version}, which needs a newer streamproc")
    raise SetupError(f"{name} is not a file of `streamproc export`")


def summary(file: export.Export) -> str:
    frames = [frame for segment in file.segments for frame in segment.frames]
    parts = [f"{file.handler}/{escaped(file.stream_id)}"]
    if not frames:
        parts.append(f"its state before frame {file.segments[-1].position}, and no frames")
    else:
        parts.append(f"{_count(len(frames), 'frame')}, from {frames[0].seq} to {frames[-1].seq}")
    if (sessions := len({segment.uid for segment in file.segments})) > 1:
        parts.append(f"in {sessions} sessions")
    if failed := [str(frame.seq) for frame in frames if frame.fault]:
        parts.append(f"{len(failed)} failed ({', '.join(failed[:5])}{', ...' * (len(failed) > 5)})")
    if left_out := sum(bool(frame.left_out) for frame in frames):
        parts.append(f"{left_out} dropped or given up")
    if unanswered := sum(frame.unanswered for frame in frames):
        parts.append(f"{unanswered} unanswered")
    parts += [f"ended by {segment.end.code}" for segment in file.segments if segment.end]
    return "; ".join([", ".join(parts), *map(escaped, file.omissions)])


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
