"""What a user names as a source of video, and how FFmpeg is asked to open it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from streamproc._extras import needs_extra
from streamproc._source_names import without_secrets
from streamproc.errors import SetupError
from streamproc.media._containers import open_input

if TYPE_CHECKING:
    from av.container import InputContainer

DEFAULT_FPS = 30.0
_SILENCE_SECONDS = 10.0


class SourceUnreachable(SetupError):
    """A camera did not answer, and may do so later."""


@dataclass(frozen=True)
class SourceAddress:
    """What to open. `fps` and `track` are None unless the user gave them."""

    source: str = field(repr=False)
    fps: float | None
    track: int | str | None

    @classmethod
    def of(cls, source: str | int | os.PathLike[str], fps: float | None, track: int | str | None) -> Self:
        return cls(str(source) if isinstance(source, int) else os.fspath(source), fps, track)

    @property
    def name(self) -> str:
        """The source without its password and query, for messages."""
        return without_secrets(self.source)

    @property
    def is_webcam(self) -> bool:
        return _webcam(self.source) is not None

    def open(self) -> InputContainer:
        with needs_extra("media"):
            import av

        # The prefix keeps FFmpeg from reading "12:30.mp4" as a protocol.
        target, kind, options, timeout = f"file:{self.source}", None, {}, None
        if webcam := _webcam(self.source):
            target, kind = webcam
            if kind == "avfoundation":
                # A Mac's camera refuses FFmpeg's default of 29.97.
                options = {"framerate": f"{self.fps or DEFAULT_FPS:g}"}
        elif "://" in self.source:
            target, timeout = self.source, _SILENCE_SECONDS
            options = {"analyzeduration": "1000000"}
            if target.startswith("rtsp"):
                options["rtsp_flags"] = "prefer_tcp"
        try:
            return open_input(target, kind, container_options=options, timeout=timeout)
        except (av.FFmpegError, ValueError) as error:
            failure = SourceUnreachable if webcam or _is_temporary(self.source, error) else SetupError
            raise failure(f"cannot read {self.name}: {reason_for(error)}") from None


def _is_temporary(source: str, error: Exception) -> bool:
    """Whether a URL's failure is one that a camera has while it is off or starting."""
    from av import error as errors

    if "://" not in source or source.startswith("file:"):
        return False
    if isinstance(error, errors.HTTPNotFoundError | errors.InvalidDataError):
        # An RTSP relay has no such path until its camera is back. Over HTTP it is a wrong address.
        return not source.startswith("http")
    final = errors.HTTPUnauthorizedError | errors.HTTPForbiddenError | errors.ProtocolNotFoundError
    return not isinstance(error, final | ValueError)


def _webcam(source: str) -> tuple[str, str] | None:
    """The device name and FFmpeg input format, if the source names a webcam."""
    if source.startswith(("/dev/video", "/dev/v4l/")):
        return source, "v4l2"
    if source.startswith("video=") and sys.platform == "win32":
        return source, "dshow"
    if not source.isdecimal() or os.path.exists(source):
        return None
    if sys.platform == "win32":
        raise SetupError('on Windows a webcam is given by name, such as "video=Integrated Camera"')
    return (source, "avfoundation") if sys.platform == "darwin" else (f"/dev/video{source}", "v4l2")


def reason_for(error: Exception) -> str:
    # str(error) would repeat the URL, with its password.
    reason = str(getattr(error, "strerror", None) or error)
    return "timed out" if reason.startswith("Immediate exit") else reason
