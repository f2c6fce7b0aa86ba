"""Sources that yield frames ready to send, and the decoder that turns video frames back into pictures."""

from streamproc.media._audio.source import audio
from streamproc.media._decoding.decoder import Decoder
from streamproc.media._decoding.image import read_image
from streamproc.media._decoding.picture import Picture, YuvPlanes
from streamproc.media._video import packets, video

__all__ = ["Decoder", "Picture", "YuvPlanes", "audio", "packets", "read_image", "video"]
