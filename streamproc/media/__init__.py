"""Sources that yield frames ready to send."""

from streamproc.media._audio import audio
from streamproc.media._video import video

__all__ = ["audio", "video"]
