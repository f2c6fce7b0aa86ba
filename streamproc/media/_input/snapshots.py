"""Cameras that offer only a URL of their latest picture."""

from __future__ import annotations

import io
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streamproc.errors import SetupError
from streamproc.media._input.address import SourceAddress
from streamproc.media._input.image_files import SUFFIXES
from streamproc.media._input.track import VideoTrack

if TYPE_CHECKING:
    from av import Packet

#: Enough to track people, and little enough for a camera's web server.
_DEFAULT_FPS = 5.0
# How long an image's URL is watched for a change, before it is taken for a file.
_WATCH_SECONDS = 2.0
# A picture that has not changed is sent again this often, so that time goes on in a still scene.
_REPEAT_SECONDS = 1.0
_MAX_BYTES = 2**28


def fetch_image(address: SourceAddress) -> bytes:
    address.download(file := io.BytesIO(), _MAX_BYTES)
    return file.getvalue()


def is_snapshot_url(address: SourceAddress, image: bytes) -> bool:
    """Whether the URL that has just given this image is a camera's, and not a file's."""
    path = re.split("[?#]", address.source)[0].lower()
    if address.fps or not path.endswith(tuple(SUFFIXES)) or "snap" in path.rpartition("/")[2]:
        return True
    for _ in range(4):
        time.sleep(_WATCH_SECONDS / 4)
        if fetch_image(address) != image:
            return True
    return False


class SnapshotPoller:
    """Gives the pictures of a snapshot URL as the packets of a live track, as a `VideoDemuxer` would."""

    live, segmented, pace, head_start = True, False, None, 0.0

    def __init__(self, address: SourceAddress, track: VideoTrack, first: bytes) -> None:
        self._address, self.first, self.track = address, first, track
        track.fps = address.fps or _DEFAULT_FPS

    def packets(self) -> Iterator[Packet[Any]]:
        """Raises `SetupError` if a request fails."""
        import av

        image, sent = self.first, b""
        asked_at = sent_at = time.monotonic()
        while True:
            # Many cameras renew the picture less often than they are asked. Repeats would pass for a scene
            # that stands still and then jumps.
            if image != sent or time.monotonic() - sent_at >= _REPEAT_SECONDS:
                packet = av.Packet(len(image))
                packet.update(image)
                packet.is_keyframe, sent, sent_at = True, image, time.monotonic()
                yield packet
            asked_at = max(asked_at + 1 / self.track.fps, now := time.monotonic())
            time.sleep(asked_at - now)
            image = fetch_image(self._address)
            # A busy camera may answer with nothing or a web page. The first bytes tell a file's format.
            if image[:2] != self.first[:2]:
                raise SetupError(f"{self._address.name} has answered with something other than its picture")
