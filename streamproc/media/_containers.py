"""Opening a file or URL with FFmpeg, the same way on each release of PyAV, and choosing its track."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from streamproc._extras import needs_extra

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream


def open_input(target: str | BinaryIO, format: str | None = None, **arguments: Any) -> InputContainer:
    with needs_extra("media"):
        import av

    # PyAV 18 refuses a file whose tags are not UTF-8 unless told otherwise.
    # PyAV 19 has no such argument.
    if av.__version__.startswith("18."):
        arguments["metadata_errors"] = "replace"
    container: InputContainer = av.open(target, "r", format, **arguments)
    return container


def choose_track(
    container: InputContainer, kind: Literal["video", "audio"], track: int | str | None = None
) -> Stream:
    """The track that a player would play, or the one asked for by language or by number (from 0).

    Raises LookupError with the reason.
    """
    from av.stream import Disposition

    def marked(stream: Stream, flags: int) -> bool:
        return bool(stream.disposition & flags)

    artwork = Disposition.attached_pic | Disposition.timed_thumbnails
    tracks = [each for each in container.streams if each.type == kind and not marked(each, artwork)]
    if not tracks:
        raise LookupError(f"it has no {kind}")
    if track is None:
        fitting = tracks
    elif str(track).isdecimal():
        fitting = tracks[int(track) : int(track) + 1]
    else:
        fitting = [each for each in tracks if (each.language or "").casefold() == str(track).casefold()]
    if not fitting:
        names = [f"{n} ({each.language})" if each.language else str(n) for n, each in enumerate(tracks)]
        raise LookupError(f"it has no {kind} track {track!r}, only {', '.join(names)}")

    def rank(stream: Stream) -> tuple[bool, ...]:
        still = kind == "video" and (stream.frames == 1 or marked(stream, Disposition.still_image))
        aside = marked(stream, Disposition.comment | Disposition.visual_impaired)
        return stream.codec_context is None, still, not marked(stream, Disposition.default), aside

    return min(fitting, key=rank)
