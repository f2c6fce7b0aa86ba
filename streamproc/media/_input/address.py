"""What a user names as a source of video, and how FFmpeg is asked to open it."""

from __future__ import annotations

import errno
import math
import os
import sys
import tempfile
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, Self
from urllib.request import url2pathname

from streamproc._extras import needs_extra
from streamproc._source_names import URL, is_url, split_name, without_secrets
from streamproc.errors import SetupError
from streamproc.media._containers import open_input

if TYPE_CHECKING:
    from av.container import InputContainer

DEFAULT_FPS = 30.0
#: A camera's encoder can hang while its sound or metadata go on, so pictures have a time limit of their own.
NO_PICTURE_SECONDS = 30.0
_SILENCE_SECONDS = 10.0
_NETWORK_OPTIONS = {"analyzeduration": "1000000"}
_RTSP_OPTIONS = _NETWORK_OPTIONS | {
    "rtsp_flags": "prefer_tcp",
    # To align two streams, FFmpeg would take their timestamps from the camera's wall clock, which gets set.
    "allowed_media_types": "video",
}
_HTTP_OPTIONS = _NETWORK_OPTIONS | {
    # The limit on silence is the socket's, because a read of HLS waits for a whole segment to be filmed.
    "rw_timeout": f"{_SILENCE_SECONDS * 1e6:.0f}",
    # Without this, FFmpeg 8.1 asks for the connection to be closed, and still sends its next seek on it.
    "multiple_requests": "1",
}
# A playlist that has not grown in so many reloads is opened anew, since its numbers may have restarted.
_HLS_OPTIONS = _HTTP_OPTIONS | {"m3u8_hold_counters": "8"}
_MISTYPED = (
    "it is neither a file nor a URL such as rtsp://user:password@host:554/path. "
    "In a password, write / ? # as %2F %3F %23"
)


class SourceUnreachable(SetupError):
    """A camera did not answer, and may do so later."""


@dataclass(frozen=True)
class SourceAddress:
    """What to open. `fps` and `track` are None unless the user gave them."""

    source: str = field(repr=False)
    #: The source without a URL's secrets, for messages.
    name: str
    fps: float | None
    track: int | str | None

    @classmethod
    def of(cls, source: str | int | os.PathLike[str], fps: float | None, track: int | str | None) -> Self:
        text = str(source) if isinstance(source, int) else os.fspath(source)
        name = without_secrets(text)
        if text.startswith("file://"):
            text = url2pathname(text.removeprefix("file://"))
        elif is_url(text):
            # FFmpeg knows schemes in lower case only, and a pasted URL often has a space or a line end.
            scheme, separator, rest = split_name(text)[0].strip().partition("://")
            text = scheme.lower() + separator + rest
        return cls(text, name, fps, track)

    @property
    def is_webcam(self) -> bool:
        return _webcam(self.source) is not None

    @property
    def is_remote(self) -> bool:
        return "://" in self.source

    @property
    def is_http(self) -> bool:
        return self.source.startswith(("http://", "https://"))

    def open(self, kind: str | None = None) -> InputContainer:
        """`kind` is an FFmpeg input format. By default, FFmpeg detects it."""
        with needs_extra("media"):
            import av

        # The prefix keeps FFmpeg from reading "12:30.mp4" as a protocol.
        target, options = f"file:{self.source}", {}
        timeout: float | None = None
        if webcam := _webcam(self.source):
            target, kind = webcam
            if kind == "avfoundation":
                # A Mac's camera refuses FFmpeg's default of 29.97.
                options = {"framerate": f"{self.fps or DEFAULT_FPS:g}"}
        elif is_url(self.source):
            # FFmpeg would take a mistyped URL for a file, or a part of its login for a host.
            if not URL.fullmatch(self.source):
                raise SetupError(f"cannot read {self.name}: {_MISTYPED}")
            target, timeout = self.source, _SILENCE_SECONDS
            options = _RTSP_OPTIONS if target.startswith("rtsp") else _NETWORK_OPTIONS
            if self.is_http:
                options, timeout = _HLS_OPTIONS if ".m3u8" in target else _HTTP_OPTIONS, NO_PICTURE_SECONDS
        try:
            return open_input(target, kind, container_options=dict(options), timeout=timeout)
        except (av.FFmpegError, ValueError) as error:
            if self.is_http and kind is None and error.args[:1] == (errno.ENOSYS,):
                return self.open_copy()  # FFmpeg reads an animated PNG only if it can seek.
            temporary = webcam or (self.is_remote and _is_temporary(self.source, error))
            failure = SourceUnreachable if temporary else SetupError
            raise failure(f"cannot read {self.name}: {reason_for(error)}") from None

    def open_copy(self) -> InputContainer:
        """Download the URL and open that, for a format that needs to seek on a server that cannot."""
        import av

        file = tempfile.TemporaryFile()  # noqa: SIM115 (the container keeps it open)
        self.download(file, math.inf)
        try:
            return open_input(file)
        except av.FFmpegError as error:
            raise SetupError(f"cannot read {self.name}: {reason_for(error)}") from None

    def download(self, file: BinaryIO, max_bytes: float) -> None:
        """Write the URL's bytes to the file. FFmpeg fetches them, so logins work as they do for video."""
        import av

        with self.open("data") as container:
            try:
                for packet in container.demux():
                    file.write(bytes(packet))
                    if file.tell() > max_bytes:
                        raise SetupError(f"cannot read {self.name}: it is over {max_bytes:,} bytes long")
            except (av.FFmpegError, OSError) as error:
                if not (is_end_of_response(error) and (container.size or 0) <= 0):
                    raise SetupError(f"cannot read {self.name} to its end: {reason_for(error)}") from None
        file.seek(0)


def is_end_of_response(error: Exception) -> bool:
    """Whether this is the error that FFmpeg gives when a server ends an HTTP response by closing it."""
    return getattr(error, "errno", None) == errno.EIO


def _is_temporary(source: str, error: Exception) -> bool:
    """Whether a URL's failure is one that a camera has while it is off or starting."""
    from av import error as errors

    if isinstance(error, errors.HTTPNotFoundError | errors.InvalidDataError):
        # An RTSP relay has no such path until its camera is back. Over HTTP it is a wrong address.
        return not source.startswith("http")
    final = errors.HTTPUnauthorizedError | errors.HTTPForbiddenError | errors.ProtocolNotFoundError
    return not isinstance(error, final | ValueError | NotImplementedError)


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
