"""Opens a source with the reader that suits what it turns out to hold."""

from streamproc.media._input.address import SourceAddress
from streamproc.media._input.demuxer import VideoDemuxer
from streamproc.media._input.image_files import count_pictures
from streamproc.media._input.snapshots import SnapshotPoller, fetch_image, is_snapshot_url

Connection = VideoDemuxer | SnapshotPoller


def connect(address: SourceAddress, was_live: bool = False) -> Connection:
    """Open a video or a camera. A URL of one image is polled. Raises `SetupError`."""
    container = address.open()
    is_avif = container.metadata.get("major_brand") == "avis"
    demuxer = VideoDemuxer(address, container, was_live)
    if not address.is_http:
        return demuxer
    if (demuxer.format in ("image2", "gif") or demuxer.format.endswith("_pipe")) and demuxer.peek(1) is None:
        return SnapshotPoller(address, demuxer.track, fetch_image(address))
    if "mp4" in demuxer.format and not demuxer.live and (is_avif or demuxer.peek() is None):
        # FFmpeg has read past the pictures, to an index at the end or to an AVIF's cover, and cannot go back.
        return VideoDemuxer(address, address.open_copy())
    return demuxer


def open_source(address: SourceAddress) -> Connection | bytes:
    """Like `connect`, but a URL of an image file gives that file's bytes."""
    opened = connect(address)
    if isinstance(opened, SnapshotPoller) and (
        count_pictures(opened.first) > 1 or not is_snapshot_url(address, opened.first)
    ):
        return opened.first
    return opened
