"""The framing on a worker process's socket, here or on a Ray node. A message is a length and msgpack."""

import struct
from collections.abc import Iterator

from streamproc._protocol import link

LENGTH = struct.Struct("<Q")
#: An empty message asks the worker to stop.
STOP = LENGTH.pack(0)
BUFFER_BYTES = 4 * 2**20


def framed(message: link.Spec | list[link.Command] | link.WorkerReport) -> bytes:
    data = link.encode(message)
    return LENGTH.pack(len(data)) + data


class ReportReader:
    """Splits the bytes from a worker into reports."""

    def __init__(self) -> None:
        self._received = bytearray()

    def feed(self, data: bytes) -> Iterator[link.WorkerReport]:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            with memoryview(received) as view:
                report = link.decode_report(view[LENGTH.size : end])
            del received[:end]
            yield report
