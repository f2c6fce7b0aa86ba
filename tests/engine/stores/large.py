import zlib

import numpy as np

import streamproc

MIB = 2**20


class Pages(streamproc.Handler):
    """A frame adds so many pages of 1 MiB, and changes the first in place. It gives a checksum of all."""

    def open(self):
        return []

    async def process(self, stream, frame):
        stream.checkpoint()
        checksum = advance(stream.state, frame)
        if frame < 0:
            raise ValueError("rolled back")
        return checksum


def advance(pages, count):
    pages += [np.random.default_rng(len(pages) + each).random(MIB // 8) for each in range(count)]
    pages[0][9] += 1
    return zlib.crc32(b"".join(pages))


class Talker(streamproc.Handler):
    """It talks until it is stopped, and remembers what it said."""

    def open(self):
        return []

    async def process(self, stream, frame):
        while frame == "talk" and not stream.stopping:
            stream.state.append(await self.word(len(stream.state)))
            stream.emit(stream.state[-1])
        return len(stream.state)

    @streamproc.batched(max_wait=0.001)
    def word(self, counts):
        return counts


class Relay(streamproc.Handler):
    async def process(self, stream, frame):
        return frame
