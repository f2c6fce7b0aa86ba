"""What a handler or a command for audio needs beyond `streamproc.media.audio`. See docs/speech.md."""

from streamproc.media._audio.source import AudioSource
from streamproc.media._mixer import Mixer

__all__ = ["AudioSource", "Mixer"]
