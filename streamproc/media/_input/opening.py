"""Opens a source with the reader that suits what it turns out to hold."""

import math
import tempfile

from streamproc.media._containers import open_input
from streamproc.media._input.address import SourceAddress
from streamproc.media._input.demuxer import VideoDemuxer
from streamproc.media._input.image_files import count_pictures
from streamproc.media._input.snapshots import SnapshotPoller, fetch_image, is_snapshot_url

Connection = VideoDemuxer | SnapshotPoller


def connect(address: SourceAddress, was_live: bool = False) -> Connection:
    """Open a video or a camera. A URL of one image is polled. Raises `SetupError`."""
    demuxer = VideoDemuxer(address, address.open(), was_live)
    if not address.is_http:
        return demuxer
    if (demuxer.format == "image2" or demuxer.format.endswith("_pipe")) and demuxer.peek(1) is None:
        return SnapshotPoller(address, demuxer.track, fetch_image(address))
    if "mp4" in demuxer.format and not demuxer.live and demuxer.peek() is None:
        # The index is at the end of the file, and the server cannot go back to the pictures.
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the container keeps it open)
        address.download(file, math.inf)
        return VideoDemuxer(address, open_input(file))
    return demuxer


def open_source(address: SourceAddress) -> Connection | bytes:
    """Like `connect`, but a URL of an image file gives that file's bytes."""
    opened = connect(address)
    if isinstance(opened, SnapshotPoller) and (
        count_pictures(opened.first) > 1 or not is_snapshot_url(address, opened.first)
    ):
        return opened.first
    return opened
