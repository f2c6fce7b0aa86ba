"""What Ogg and WebM both need to know of Opus (RFC 6716 and RFC 7845)."""

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioFormat

RATE = 48000
#: A packet lasts 120 ms at most.
MOST_SAMPLES = 5760
#: The limit on a packet, since snapshots hold packets. 120 ms at Opus's highest rate is less.
LARGEST_PACKET = 8192
#: The samples in a frame, by the first five bits of a packet.
_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4


def audio_format(head: bytes) -> AudioFormat:
    if not head.startswith(b"OpusHead") or not 19 <= len(head) < 300:
        raise BadFrame("the Opus header is damaged")
    return AudioFormat("libopus", RATE, head[9], head)


def samples(packet: bytes) -> int:
    frames = (1, 2, 2, int.from_bytes(packet[1:2]) & 63)[packet[0] & 3]
    return frames * _FRAME_SAMPLES[packet[0] >> 3]
