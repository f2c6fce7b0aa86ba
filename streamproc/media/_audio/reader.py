"""The base of the readers that split an audio container into packets, without FFmpeg."""

import re

import msgspec

#: The header of an ID3v2 tag of up to 32 MiB.
ID3 = re.compile(rb"ID3[\2-\4]\0.[\0-\x0f][\0-\x7f]{3}", re.DOTALL)
#: A longer jump in a container's timestamps is taken for a clock that was reset.
LONGEST_GAP_S = 600.0


class AudioFormat(msgspec.Struct, frozen=True):
    """How to decode the packets that follow."""

    #: FFmpeg's name for the decoder. Never a client's text.
    codec: str
    sample_rate: int
    channels: int
    extradata: bytes = b""
    #: Samples that the encoder put before the sound.
    delay: int = 0


class AudioGap(msgspec.Struct, frozen=True):
    """Sound that is missing. Silence takes its place, so that later sound keeps its time."""

    #: 0 where the container does not tell.
    seconds: float


Piece = AudioFormat | AudioGap | bytes


class ContainerReader(msgspec.Struct, kw_only=True):
    """Takes a stream in chunks of any size.

    Snapshots hold a reader's fields, and its class's `tag`. Fields are immutable, so a shallow copy is whole.
    """

    #: The start of a part whose end has not come. Each reader limits the size of the parts that it waits for.
    held: bytes = b""
    #: Bytes still to come of a part that is of no interest.
    skip: int = 0
    #: The bytes since the last packet that could not be parsed.
    lost: int = 0

    @property
    def missing_s(self) -> float:
        """How much more sound a header has promised."""
        return 0.0

    def feed(self, data: bytes) -> list[Piece]:
        data, at = self.held + data, self.skip
        pieces: list[Piece] = []
        while at < len(data):
            before = len(pieces)
            if (after := self.read(data, at, pieces)) is None or after == at:
                break
            at, self.lost = after, self.lost if len(pieces) == before else 0
        self.held, self.skip = data[at:], max(0, at - len(data))
        return pieces

    def flush(self) -> list[Piece]:
        """At a stream's end, the packet that was waiting for the next one's header."""
        return []

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        """Add what the part at `at` holds, and return where the next starts. None waits for more."""
        raise NotImplementedError

    def search(self, marker: re.Pattern[bytes], data: bytes, at: int) -> int:
        """After damage, move on to the next marker. The last bytes stay, since one may start in them."""
        found = marker.search(data, at + 1)
        after = found.start() if found else max(at, len(data) - 8)
        self.lost += after - at
        return after


def id3_end(data: bytes, at: int) -> int:
    """Where the ID3v2 tag that starts at `at` ends."""
    return at + 10 + sum(byte << 7 * place for place, byte in enumerate(data[at + 6 : at + 10][::-1]))
