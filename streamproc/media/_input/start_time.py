"""When a recording began, by its own metadata."""

from __future__ import annotations

import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from streamproc._extras import needs_extra
from streamproc.media._decoding.image import open_image

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

# Apple's tag comes first, because an export rewrites `creation_time` and leaves that one.
_TAGS = ("com.apple.quicktime.creationdate", "creation_time", "creationdate", "date")
# A recorder with no clock writes its format's epoch: 1904, 1970, 1980, or one of these two.
_LATE_EPOCHS = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2001, 1, 1, tzinfo=UTC))
_EARLIEST_YEAR = 1990
_DAY_SECONDS = 86400


def of_video(container: InputContainer, stream: Stream) -> float | None:
    # FFmpeg 9 joins the values of a tag that is stored twice with a semicolon.
    tags = {
        name.lower(): value.partition(";")[0]
        for name, value in (stream.metadata | container.metadata).items()
    }
    start = next(filter(None, (_unix_seconds(tags.get(name, "")) for name in _TAGS)), None)
    if start is not None and "com.android.version" in tags:
        # Android writes the time at which the recording stopped.
        return start - (container.duration or 0) / 1e6
    return start


def of_image(file: Path | bytes) -> float | None:
    """When a photograph was taken, by its Exif data."""
    with needs_extra("media"):
        from PIL import ExifTags

    # A damaged file is reported when its turn comes.
    with contextlib.suppress(Exception), open_image(file) as image:
        exif = image.getexif().get_ifd(ExifTags.IFD.Exif)
        taken = exif[ExifTags.Base.DateTimeOriginal].replace(":", "-", 2)
        return _unix_seconds(taken + exif.get(ExifTags.Base.OffsetTimeOriginal, "").strip(" :\0"))
    return None


def _unix_seconds(text: str) -> float | None:
    """None for a placeholder, or a date without a time of day. A time without a zone is local."""
    if ":" not in text:
        return None
    for parse in datetime.fromisoformat, _from_ctime:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            moment = parse(text.strip())
            seconds = moment.timestamp()
            unset = any(abs(seconds - epoch.timestamp()) < _DAY_SECONDS for epoch in _LATE_EPOCHS)
            return None if unset or moment.year < _EARLIEST_YEAR else seconds
    return None


def _from_ctime(text: str) -> datetime:
    """The form that FLV recorders write, as in "Mon Mar 15 09:30:00 2021"."""
    return datetime.strptime(text, "%a %b %d %H:%M:%S %Y")
